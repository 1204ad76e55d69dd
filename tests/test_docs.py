import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import analysis

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_code_that_the_equations_name_exists():
    names = re.findall(
        r"`((?:analysis|tasks|tff_wide)\.[\w.]+)`", (ROOT / "docs/equations.md").read_text("utf-8")
    )
    assert len(names) > 15 and all(map(pkgutil.resolve_name, names))


def test_the_api_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(python_blocks("api.md")), names)
    assert names["local_kernel"].shape == (100, 100)
    linear = names["experiment"].linear_outputs(names["theta"], names["x"])
    np.testing.assert_allclose(linear, names["outputs"], atol=1e-5)


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in analysis.__all__ if f"`{name}" not in page] == []
    assert all(getattr(analysis, name).__doc__ for name in analysis.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

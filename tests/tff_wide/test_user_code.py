import importlib
import os
import subprocess
import sys

import pytest

from tff_wide.errors import UserError
from tff_wide.user_code import load_function


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def write(path, text):
    """An edit that a .pyc cannot see: the file keeps its time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    before = path.stat() if path.exists() else None
    path.write_text(text, encoding="utf-8")
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("reference", "place", "statement"),
    [
        ("nets:f", ".", "from sizes import N"),
        ("nets.py:f", ".", "from sizes import N"),
        ("lab/nets.py:f", "lab", "from sizes import N"),
        ("lab.nets:f", "lab", "from lab.sizes import N"),
        ("kit.nets:f", "kit", "from .sizes import N"),
    ],
)
@pytest.mark.parametrize("form", ["{}\ndef f(): return N, {}", "def f():\n {}\n return N, {}"])
def test_edits_are_seen(tmp_path, reference, place, statement, form):
    write(tmp_path / "kit" / "__init__.py", "")
    for sibling, own in [(1, 1), (1, 2), (3, 2)]:
        write(tmp_path / place / "sizes.py", f"N = {sibling}")
        write(tmp_path / place / "nets.py", form.format(statement, own))
        assert load_function(reference, "model")() == (sibling, own)


def test_a_package_that_the_user_imported_is_loaded_afresh_only_if_edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    write(tmp_path / "elsewhere/own_kit/__init__.py", "")
    write(tmp_path / "elsewhere/own_kit/nets.py", "def f(): return 1")
    importlib.invalidate_caches()
    assert importlib.import_module("own_kit.nets").f() == 1
    write(tmp_path / "elsewhere/own_kit/nets.py", "def f(): return 2")
    function = load_function("own_kit.nets:f", "model")
    assert function() == 2
    assert load_function("own_kit.nets:f", "model") is function


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("nets", "package.module:function"),
        ("nets:absent", "absent"),
        ("nets:number", "not a function"),
        ("nowhere.nets:f", "nowhere"),
        ("nowhere.py:f", "nowhere.py"),
        ("broken:f", "SyntaxError"),
        ("script:f", "SystemExit"),
        ("email.nets:f", "installed package hides your 'email'.*email/nets.py:function"),
        ("bundle.nets:f", "No module named 'absent'"),
    ],
)
def test_failures_name_the_flag(tmp_path, reference, message):
    for name, text in {"nets": "number = 3", "broken": "def", "script": "exit(2)"}.items():
        write(tmp_path / f"{name}.py", text)
    for package in ("email", "bundle"):
        write(tmp_path / package / "__init__.py", "")
        write(tmp_path / package / "nets.py", "import absent")
    with pytest.raises(UserError, match=f"--dataset.*{message}"):
        load_function(reference, "dataset")


def test_tensorflow_is_not_imported():
    code = "import sys, tff_wide.user_code; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

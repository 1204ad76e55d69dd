"""What programs written against a release rely on. Never regenerate the fixtures."""

import importlib
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import analysis
from tests.release import surface

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE = FIXTURES / "release_1"
SURFACES = {
    path.parent.name: json.loads(path.read_text("utf-8"))
    for path in sorted(FIXTURES.glob("release_*/surface.json"))
}

# From Python, a study was silent for minutes. `progress=False` still is.
CORRECTED = {("study", "progress"): "None"}
# Left out, it is a study's own and otherwise the aggregate, as it always was.
CORRECTED |= {("report", "gap_of"): "None", ("recommend_width", "gap_of"): "None"}
# These follow the data now. The changelog has the upgrade steps.
OPEN = ("partition", "input_scaling", "standardize_targets")
CORRECTED |= {("Settings", name): "None" for name in OPEN}


def positional(parameters):
    return [parameter for parameter in parameters if parameter[1] != "KEYWORD_ONLY"]


def released(part):
    return [(release, name) for release, found in SURFACES.items() for name in found[part]]


@pytest.mark.parametrize(("release", "name"), released("names"))
def test_a_name_keeps_its_signature_and_gains_only_options(release, name):
    then, now = SURFACES[release]["names"][name], surface.parameters(name)
    then = [[*p[:2], CORRECTED[name, p[0]]] if (name, p[0]) in CORRECTED else p for p in then]
    assert name.partition(".")[0] in analysis.__all__
    assert [parameter for parameter in then if parameter not in now] == []
    assert positional(now) == positional(then)
    for _, kind, default in (parameter for parameter in now if parameter not in then):
        assert kind == "KEYWORD_ONLY" and "empty" not in default


@pytest.mark.parametrize(("release", "command"), released("commands"))
def test_a_command_keeps_its_flags_and_their_defaults(release, command, capsys):
    importlib.import_module(f"binaries.{command}").main(["--help"])
    now = surface.flags(capsys.readouterr().out)
    then = SURFACES[release]["commands"][command]
    assert (then | dict.fromkeys(then.keys() & OPEN, "")).items() <= now.items()


def test_the_second_releases_guide_runs(tmp_path):
    """Its study gets a tenth of the minute, as it only has to return an answer."""
    script = (FIXTURES / "release_2" / "own_data.py").read_text("utf-8")
    (tmp_path / "guide.py").write_text(script.replace("minutes=1", "minutes=0.1"), "utf-8")
    result = subprocess.run(
        [sys.executable, "guide.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "5 points of accuracy" in result.stdout and "['Adelie' 'Adelie'" in result.stdout


@pytest.mark.slow
def test_the_released_guide_runs_with_no_main_guard(tmp_path):
    rng, lines = np.random.default_rng(0), ["age,marker_a,marker_b,hospital,outcome"]
    for i in range(300):
        ill = rng.uniform() < (0.1, 0.5, 0.9)[i % 3]
        row = (
            rng.integers(20, 80),
            rng.normal(3 * ill),
            rng.normal(),
            ("north", "coast", "city")[i % 3],
        )
        lines.append(",".join(map(str, row)) + (",readmitted" if ill else ",recovered"))
    (tmp_path / "patients.csv").write_text("\n".join(lines))
    for name in ("my_model.py", "own_data.py"):
        shutil.copy(RELEASE / name, tmp_path)
    result = subprocess.run(
        [sys.executable, "own_data.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "2 points" in result.stdout
    table = analysis.load_sweep(tmp_path / "runs/patients")
    assert (table["run"].nunique(), set(table["state"]), set(table["clients"])) == (
        18,
        {"finished"},
        {3},
    )
    assert table.loc[table["round"] == 40, "test_accuracy"].min() > 0.75


def test_the_released_api_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(RELEASE / "api.py")
    assert names["local_kernel"].shape == (100, 100)
    linear = names["experiment"].linear_outputs(names["theta"], names["x"])
    np.testing.assert_allclose(linear, names["outputs"], atol=1e-5)

"""What a sweep takes for the same run, what it adds, what it refuses and what it mends."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from analysis.settings import effective
from tests.helpers import results_of, snapshot
from tff_wide.storage.manifest import read_manifest
from tff_wide.storage.run_folder import RunFolder

MODEL = """
from tff_wide.backend import tf

def build(k, shape, outputs):
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Dense(4 * k, "{}"), layers.Dense(outputs)])
"""
BASE = Settings(dataset="d.npz", rounds=2, threads=1, partition="dirichlet", alpha=0.5, clients=2)
OWN = BASE.replace(model="own:build")
ONE, CELL, ROOT = {"width_factor": [1]}, "width_factor=1,seed=0", Path("sweep")


@pytest.fixture(scope="module")
def stored(borrowing, blobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.copy(blobs, folder / "d.npz")
    (folder / "own.py").write_text(MODEL.format("tanh"))
    with pytest.MonkeyPatch.context() as patch, borrowing():
        patch.chdir(folder)
        for root, settings in ((ROOT, BASE), (Path("own_sweep"), OWN)):
            analysis.sweep(settings, root, grid=ONE)
    return folder


@pytest.fixture
def sweep(warm_pool, one_worker, stored, tmp_path, monkeypatch):
    """`analysis.sweep` in a copy of the stored sweeps, on the shared worker."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))

    def run(settings, grid=ONE, root=ROOT, stopped=False):
        pool = warm_pool()
        with monkeypatch.context() as patch:
            if stopped:  # before any cell begins
                patch.setattr(
                    pool, "as_completed", lambda jobs, _, go=pool.as_completed: go(jobs, 0)
                )
            return analysis.sweep(settings, root, grid=grid)

    return run


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_finished_sweep_is_left_alone_however_its_files_are_spelled(sweep):
    shutil.copy("d.npz", "moved.npz")
    shutil.copy("own.py", "moved.py")
    before = stamps(Path())
    for dataset in ("d.npz", "./d.npz", Path("d.npz").absolute(), "moved.npz"):
        assert sweep(BASE.replace(dataset=dataset)) == {CELL: "finished"}
    for model in ("own:build", "./own.py:build", "moved:build"):
        assert sweep(OWN.replace(model=model), root=Path("own_sweep")) == {CELL: "finished"}
    assert stamps(Path()) == before


def test_a_sweep_widened_under_other_spellings_stays_one(sweep):
    root = Path("own_sweep")
    respelled = OWN.replace(dataset=Path("d.npz").absolute(), model="./own.py:build", blocks=3)
    states = sweep(respelled, {"width_factor": [1, 2]}, root)
    assert list(states.values()) == ["finished"] * 2
    narrow, wide = (effective(RunFolder(root / name).config()) for name in states)
    assert {name for name in narrow if narrow[name] != wide[name]} == {"width_factor"}


@pytest.mark.parametrize(
    ("changes", "grid"),
    [({}, ONE), ({"rounds": 4}, ONE), ({}, {"width_factor": [2]}), ({"seed": 1}, ONE)],
    ids=["again", "extended", "widened", "another seed"],
)
@pytest.mark.parametrize("edited", ["model", "dataset"])
def test_an_edited_model_or_data_set_is_refused(sweep, edited, changes, grid):
    if edited == "model":
        Path("own.py").write_text(MODEL.format("relu"))
    else:
        arrays = dict(np.load("d.npz"))
        np.savez("d.npz", **arrays | {"x_train": arrays["x_train"] + 1})
    before = snapshot(Path("own_sweep"))
    with pytest.raises(UserError, match=f"--{edited}=.* has changed since"):
        sweep(OWN.replace(**changes), grid, Path("own_sweep"))
    assert snapshot(Path("own_sweep")) == before


def test_two_models_of_one_grid_keep_their_own_cells(sweep):
    Path("other.py").write_text(MODEL.format("relu"))
    grid = {"model": ["other:build", "own:build"], **ONE}
    states = sweep(OWN, grid, Path("own_sweep"))
    assert states == {f"model=other%3Abuild,{CELL}": "finished", CELL: "finished"}


def test_another_split_adds_cells_and_an_unused_setting_makes_none(sweep, caplog):
    control = {f"partition=iid,{CELL}": "finished"}
    assert sweep(BASE.replace(partition="iid")) == control
    before = stamps(ROOT)
    assert sweep(BASE.replace(partition="iid", alpha=7)) == control
    both = sweep(BASE, {"partition": ["iid", "dirichlet"], **ONE})
    assert both == control | {CELL: "finished"} and stamps(ROOT) == before
    assert sum("--alpha has no effect" in message for message in caplog.messages) == 2


def test_a_cell_leaves_the_sweep_with_its_folder_or_if_it_never_began(sweep):
    typo = "width_factor=160,seed=0"
    for remove in (lambda: shutil.rmtree(ROOT / typo), lambda: sweep(BASE)):
        assert sweep(BASE, {"width_factor": [1, 160]}, stopped=True)[typo] == "pending"
        assert set(analysis.load_sweep(ROOT)["run"]) == {CELL, typo}
        remove()
        assert set(analysis.load_sweep(ROOT)["run"]) == {CELL}


@pytest.mark.parametrize(
    "names",
    [
        ["sweep.json"],
        [f"{CELL}/client_metrics.csv"],
        [f"{CELL}/partition.npz"],
        [f"{CELL}/config.json"],
        [f"{CELL}/config.json", f"{CELL}/checkpoint.npz"],
    ],
    ids="+".join,
)
def test_the_same_command_mends_a_truncated_file(sweep, names):
    expected = results_of(ROOT / CELL)
    for path in (ROOT / name for name in names):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    if names == ["sweep.json"]:
        assert set(analysis.load_sweep(ROOT)["state"]) == {"finished"}
    assert sweep(BASE) == {CELL: "finished"}
    assert RunFolder(ROOT / CELL).is_whole() and results_of(ROOT / CELL) == expected
    assert list(read_manifest(ROOT)) == [CELL]


def test_a_users_own_sweep_json_is_not_replaced(sweep):
    (ROOT / "sweep.json").write_text(mine := json.dumps({"mine": 1}))
    with pytest.raises(UserError, match="not from tff-wide"):
        sweep(BASE)
    assert (ROOT / "sweep.json").read_text() == mine


def test_an_extension_that_fails_is_not_called_finished(sweep):
    expected = results_of(ROOT / CELL)
    assert sweep(BASE.replace(rounds=4), stopped=True) == {CELL: "running"}
    (ROOT / CELL / ".extension" / "config.json").mkdir(parents=True)  # so that it cannot be written
    shutil.copy(ROOT / CELL / "checkpoint.npz", ROOT / CELL / ".extension")
    assert sweep(BASE.replace(rounds=4)) == {CELL: "crashed"}
    assert sweep(BASE) == {CELL: "finished"} and results_of(ROOT / CELL) == expected


def test_a_diverged_cell_whose_settings_are_lost_is_run_again(sweep):
    unstable, root = BASE.replace(loss="mse", learning_rate=1e9), Path("unstable")
    assert sweep(unstable, root=root) == {CELL: "diverged"}
    (root / CELL / "config.json").write_text("{")
    assert sweep(unstable, root=root) == {CELL: "diverged"}
    assert RunFolder(root / CELL).config().settings["learning_rate"] == 1e9


def test_a_cell_of_the_first_release_keeps_its_data_and_its_model(sweep):
    released = Path(__file__).parents[2] / "fixtures" / "format_1"
    shutil.copytree(released / "clinic", "old/clinic")
    for name in ("clinic.csv", "clinic_model.py"):
        shutil.copy(released / name, name)
    case = json.loads((released / "cases.json").read_text("utf-8"))["clinic"]["settings"]
    before = stamps(Path("old/clinic"))
    assert sweep(Settings(**case), {"width_factor": [1]}, Path("old")) == {"clinic": "finished"}
    with pytest.raises(UserError, match="another version of tff-wide"):  # it would split the curve
        sweep(Settings(**case), {"width_factor": [1, 2]}, Path("old"))
    assert stamps(Path("old/clinic")) == before


def test_an_edit_that_only_new_runs_would_show_is_refused_for_them(sweep):
    edited = MODEL.format("tanh").replace('"tanh"', '"tanh", kernel_initializer="zeros"')
    Path("own.py").write_text(edited)
    assert sweep(OWN, root=Path("own_sweep")) == {CELL: "finished"}
    with pytest.raises(UserError, match="code of --model=own:build has changed"):
        sweep(OWN, ONE | {"seed": [0, 1]}, Path("own_sweep"))

import dataclasses
import decimal
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from analysis import Settings, UserError
from analysis.settings import effective
from analysis.sweeps.from_flags import make_sweep, preset_sweeps
from analysis.sweeps.grid import expand, idle_flags
from analysis.sweeps.presets import PRESETS
from tff_wide import fields
from tff_wide.storage.config import RunConfig

NUMBERS = [f.name for f in dataclasses.fields(Settings) if fields.value_type(f) in (int, float)]
NUMBERS.remove("probe_client")  # an id
MAY_BE_ZERO = {
    "sigma_b",
    "test_fraction",
    "noise_seed",
    "seed",
    "prox_mu",
    "server_momentum",
    "batch_size",
    "weight_decay",
    "momentum",
    "test_seed",
    "fold",
    "new_clients",
    "validation_fraction",
}


@pytest.mark.parametrize("name", NUMBERS)
def test_every_number_is_checked_and_the_message_names_its_flag(name):
    for value in (
        ["-1", "nan", "many", ""]
        + ["inf"] * (name != "width_factor")
        + ["0"] * (name not in MAY_BE_ZERO)
    ):
        with pytest.raises(UserError, match=f"--{name} must be"):
            Settings(**{name: value})


@pytest.mark.parametrize(
    "values",
    [
        {"learning_rate": 0.1, "eta0": 1},
        {"prox_mu": 0.1},
        {"server_momentum": 0.5, "algorithm": "scaffold"},
        {"clients_per_round": 2, "algorithm": "centralized"},
        {"clients_per_round": 5, "clients": 4},
        {"probe_client": 4, "clients": 4, "partition": "iid"},
        {"loss": "cross_entropy", "task": "regression"},
        {"label_column": "y"},
        {"classes": "1"},
        {"probes": "ntk,hessian"},
        {"model": "vit"},
        {"rounds": 2.5},
    ],
    ids=str,
)
def test_contradictions_are_refused(values):
    with pytest.raises(UserError, match=f"--{next(iter(values))}"):
        Settings(**values)


@pytest.mark.parametrize(
    ("values", "idle"),
    [
        ({"model": "resnet", "blocks": 2, "activation": "erf", "sigma_w": 2}, []),
        ({"model": "cnn", "blocks": 2, "normalization": "none"}, ["--normalization", "--blocks"]),
        ({"init": "uniform", "sigma_b": 0}, ["--sigma_b"]),
        ({"model": "own:build", "activation": "erf", "sigma_w": 2}, ["--activation", "--sigma_w"]),
        ({"model": "own:build", "init": "fan_in", "sigma_w": 2}, []),
    ],
)
def test_flags_that_the_model_ignores_are_named(values, idle):
    assert [sentence.split()[0] for sentence in Settings(**values).idle_flags()] == idle


def test_a_value_that_a_cell_cannot_use_makes_no_new_cell(tmp_path):
    grid = {
        "algorithm": ["fedavg", "fedprox"],
        "partition": ["iid", "dirichlet"],
        "alpha": ["0.1", "1"],
    }
    sweep = make_sweep({"prox_mu": "0.5"}, tmp_path, grid, 2)
    cells = expand(sweep.settings, sweep.grid, sweep.seeds).values()
    assert len(cells) == 2 * 3 * 2
    assert {(cell.algorithm, cell.prox_mu) for cell in cells} == {
        ("fedavg", None),
        ("fedprox", 0.5),
    }


def test_users_text_stays_inside_a_cells_folder_name():
    names = expand(
        Settings(), {"dataset": ["../../x.npz", "a" * 300 + ".npz", "a" * 301 + ".npz"]}, 1
    )
    assert len(names) == 3
    assert all("/" not in name and len(name) < 255 for name in names)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (
            {"width_factor": range(1, 1001), "local_steps": range(1, 1001)},
            "1,000,000 cells.*10,000",
        ),
        ({"widht": [1]}, "'widht'"),
        ({"width_factor": [1, 0]}, "--width_factor must be"),
        ({"prox_mu": [0.1, 1]}, "--prox_mu belongs"),
    ],
)
def test_bad_grids_are_refused(grid, message):
    with pytest.raises(UserError, match=message):
        expand(Settings(), grid, 1)


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_valid_and_yield_to_flags(name, tmp_path):
    for preset in PRESETS[name]:
        changes = {"width_factor": "3", "learning_rate": "0.2"}
        for sweep in preset_sweeps(name, preset, tmp_path, changes, {}, 2):
            cells = expand(sweep.settings, sweep.grid, sweep.seeds).values()
            assert {(cell.width_factor, cell.rate(99), cell.seed) for cell in cells} == {
                (3, 0.2, 0),
                (3, 0.2, 1),
            }
            assert (sweep.settings.dataset == "mnist5k") == (preset == "quick")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": "fnn"}, {(1, 60), (32, 60), (math.inf, None)}),
        ({"model": "fnn", "algorithm": "fedadam"}, {(1, 60), (32, 60)}),
        ({"model": "fnn", "width_factor": "2"}, {(2, 60)}),
        ({"model": "cnn"}, {(1, 60), (32, 60)}),
    ],
)
def test_fig_2_adds_infinite_width_to_its_fnn_without_clipping(changes, expected, tmp_path):
    sweeps = preset_sweeps("scaled_learning_rate", "paper", tmp_path, changes, {}, None)
    cells = [cell for s in sweeps for cell in expand(s.settings, s.grid, s.seeds).values()]
    assert {(cell.width_factor, cell.clip_norm) for cell in cells} == expected
    assert len({sweep.folder for sweep in sweeps}) == 1


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("rounds", np.int32(3), 3),
        ("rounds", 3.0, 3),
        ("rounds", " 3", 3),
        ("alpha", decimal.Decimal("0.1"), 0.1),
        ("weight_decay", False, 0.0),
        ("augment", np.True_, True),
        ("classes", range(2), ("0", "1")),
        ("classes", np.array([8, 1]), ("8", "1")),
        ("classes", {"owl", "cat", "elk", "bee"}, ("bee", "cat", "elk", "owl")),
        ("dataset", Path("d.csv"), "d.csv"),
        ("width_factor", np.float32("inf"), math.inf),
    ],
)
def test_values_from_python_are_converted(name, value, expected):
    converted = getattr(Settings(eta0=1, **{name: value}), name)
    assert (converted, type(converted)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rounds", decimal.Decimal("2.5")),
        ("rounds", [1, 2]),
        ("rounds", None),
        ("width_factor", np.array([1, 2])),
        ("clip_norm", True),
        ("alpha", np.complex128(1 + 1j)),
        ("classes", 3),
        ("classes", b"01"),
        ("missing_values", {"age": 0}),
        ("data_dir", "a\0b"),
        ("partition", ["iid"]),
    ],
    ids=repr,
)
def test_a_value_that_cannot_be_converted_is_refused(name, value):
    with pytest.raises(UserError, match=f"--{name} must be"):
        Settings(**{name: value})


@pytest.mark.parametrize(
    "values", ["16", 16, ["16"], np.array([16]), {16}, iter([16])], ids=lambda v: type(v).__name__
)
def test_one_value_in_a_grid_is_one_cell(values):
    assert list(expand(Settings(), {"width_factor": values}, 1)) == ["width_factor=16,seed=0"]


def test_tables_in_a_grid_get_a_cell_each():
    tables = [pd.DataFrame({"x": [i], "y": [0]}) for i in range(2)]
    cells = expand(Settings(), {"dataset": tables}, 1)
    assert list(cells) == ["dataset=DataFrame-1,seed=0", "dataset=DataFrame-2,seed=0"]
    assert len(expand(Settings(), {"dataset": tables[0]}, 1)) == 1


def test_the_limits_options_go_only_to_its_cells(tmp_path):
    grid = {"width_factor": ["2", "inf"], "kernel_rank": ["8", "16"], "eta0": ["1"]}
    sweep = make_sweep({"model": "cnn", "kernel_width_factor": "3"}, tmp_path, grid, 1)
    cells = expand(sweep.settings, sweep.grid, 1)
    assert {name: (c.kernel_rank, c.kernel_width_factor) for name, c in cells.items()} == {
        "width_factor=2,eta0=1.0,seed=0": (Settings.kernel_rank, Settings.kernel_width_factor),
        "width_factor=inf,kernel_rank=8,eta0=1.0,seed=0": (8, 3),
        "width_factor=inf,kernel_rank=16,eta0=1.0,seed=0": (16, 3),
    }
    assert idle_flags(cells.values(), grid) == []


@pytest.mark.parametrize(
    ("alpha", "grid", "given", "warns"),
    [
        (0.5, {}, [], True),
        (0.1, {}, ["alpha"], True),
        (0.1, {"alpha": [0.1, 1]}, ["alpha"], True),
        (0.1, {}, [], False),
        (0.5, {"partition": ["iid", "dirichlet"]}, ["alpha"], False),
    ],
)
def test_a_setting_that_no_cell_reads_is_named(alpha, grid, given, warns):
    sentences = idle_flags(expand(Settings(alpha=alpha), grid, 1).values(), given)
    assert [sentence.split()[0] for sentence in sentences] == ["--alpha"] * warns


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert fields.folder("~/x") == Path("/home/someone/x")
    with pytest.raises(UserError, match="--output_dir must name a folder"):
        fields.folder(None)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({}, {"folds": 1}, True),
        ({"folds": 5, "seed": 2}, {"folds": 5, "seed": 2, "test_seed": 0}, True),
        ({"folds": 5, "seed": 2}, {"folds": 5, "seed": 2, "test_seed": 2}, False),
        ({"folds": 5}, {"folds": 5, "test_fraction": 0.5}, True),
        ({"folds": 5}, {"folds": 5, "fold": 1}, False),
        ({"folds": 5}, {"folds": 1}, False),
        ({}, {"test_fraction": 0.5}, False),
        ({"class_weight": "b:1, a:5.0"}, {"class_weight": {"a": 5, "b": 1}}, True),
        ({}, {"class_weight": "balanced"}, False),
    ],
)
def test_which_held_out_rows_and_weights_make_the_same_run(first, second, same):
    decided = {"task": "classification", "loss": "mse", "clients": 10}
    runs = [Settings(**decided, **values) for values in (first, second)]
    configs = [
        RunConfig(settings=run.resolved(), width=None, parameters=None, data_hash="")
        for run in runs
    ]
    assert (effective(configs[0]) == effective(configs[1])) == same
    assert (not runs[0].changes(configs[1])) == (not runs[1].changes(configs[0])) == same


def test_a_preset_draws_a_users_model_anew_only_if_asked(tmp_path):
    def starts(changes, **grid):
        sweeps = preset_sweeps("width_vs_heterogeneity", "quick", tmp_path, changes, grid, 1)
        cells = [cell for s in sweeps for cell in expand(s.settings, s.grid, s.seeds).values()]
        return {(cell.model, cell.initialization) for cell in cells}

    assert starts({"model": "my:net"}) == {("my:net", None)}
    assert starts({}, model=["cnn", "my:net"]) == {("cnn", "uniform"), ("my:net", None)}
    assert starts({"model": "my:net", "init": "fan_in"}) == {("my:net", "fan_in")}

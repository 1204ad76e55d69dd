import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from binaries.main import COMMANDS
from tests.helpers import run_binary

TINY = ["--rounds=4", "--eval_every=2", "--threads=1", "--workers=1"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_needs_neither_tensorflow_nor_pandas(name):
    result = run_binary(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert ("--output " if name in ("apply", "export") else "--output_dir") in result.stdout
    assert "numpy" in result.stderr
    assert "tensorflow" not in result.stderr and "pandas" not in result.stderr


def test_help_may_be_cut_short_by_its_reader():
    command = [sys.executable, "-u", "-m", "binaries.main", "train", "--help"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"usage:")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_the_installed_command_works_on_an_ascii_terminal(tmp_path):
    script = Path(sys.executable).with_name("tff-wide")
    options = {
        "capture_output": True,
        "text": True,
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONIOENCODING": "ascii"},
    }
    assert all(name in subprocess.run([script], check=True, **options).stdout for name in COMMANDS)
    assert "'trian' is not a command" in subprocess.run([script, "trian"], **options).stderr


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("train", "--rounds=0", "--rounds must be at least 1"),
        ("train", "--round=3", "Did you mean: rounds"),
        ("train", "rounds=3", "is not a flag"),
        ("train", "--flagfile=absent.txt", "absent.txt"),
        ("sweep", "--grid=width_factor", "--grid must look like"),
        ("sweep", "--workers=0", "--workers"),
        ("sweep", "--clients=5000", "--clients=5000 is more than"),
        ("report", "--max_gap=nan", "--max_gap"),
        ("report", "--gap_of=local", "holds no runs"),
        ("lazy_training", "--preset=slow", "--preset"),
    ],
)
def test_a_bad_flag_is_named_before_any_work(name, flag, message, tmp_path, here):
    result = here(name, flag, status=2)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_train_learns_the_digits_quietly(tmp_path):
    (tmp_path / "flags.txt").write_text("--rounds=30\n--partition=dirichlet\n")
    result = run_binary("train", "--flagfile=flags.txt", "--output_dir=run", cwd=tmp_path)
    assert "Finished round 30" in result.stdout
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["mnist5k:", "Training"]
    last = pd.read_csv(tmp_path / "run/metrics.csv").iloc[-1]
    assert last["test_accuracy"] > 0.85 > last["local_test_accuracy"]


def test_divergence_gives_a_failing_status(blobs, here):
    result = here("train", f"--dataset={blobs}", "--loss=mse", "--eta0=1e6", status=1)
    assert "diverged at round 1" in result.stderr and "--eta0" in result.stderr


def test_a_dry_run_lists_cells_and_writes_nothing(tmp_path, here):
    result = here("sweep", "--grid=width_factor=1,1000000", "--seeds=2", "--dry_run")
    assert "6,442" in result.stdout and "4 of 4 to run" in result.stdout
    assert "2 would be refused" in result.stdout
    assert not list(tmp_path.iterdir())


def test_kernel(tmp_path, here):
    result = here("kernel", f"--output_dir={tmp_path}")
    assert "Assumption 3 holds" in result.stdout and "Assumption 2 holds" in result.stdout
    stored = np.load(tmp_path / "kernel.npz")
    assert np.linalg.norm(stored["empirical"] - stored["analytic"]) < 0.4 * np.linalg.norm(
        stored["analytic"]
    )


def test_predict(tmp_path, here):
    result = here("predict", "--kernel=analytic", "--rounds=20", f"--output_dir={tmp_path}")
    assert all(text in result.stdout for text in ("At round 20", "at this width", "at any width"))
    assert list(pd.read_csv(tmp_path / "prediction.csv")["round"]) == [0, 10, 20]


@pytest.mark.parametrize(
    ("name", "flags", "outputs"),
    [
        (
            "demo",
            ["--seeds=1", "--width_factor=2"],
            ["digits_gap.png", "theory_fedavg_vs_centralized.pdf"],
        ),
        ("width_vs_heterogeneity", ["--seeds=1", "--width_factor=1"], ["gaps.csv", "curves.png"]),
        ("scaled_learning_rate", ["--seeds=1", "--train_per_class=30"], ["gaps.csv", "curves.pdf"]),
        (
            "width_vs_bytes",
            ["--width_factor=1", "--anchors=noise", "--message_size=40"],
            ["traffic.png"],
        ),
        ("lazy_training", ["--width_factor=2"], ["lazy_training.png"]),
        ("linearization", ["--width_factor=2"], ["linearization.png"]),
        ("fedavg_vs_centralized", ["--width_factor=2", "--local_steps=2"], ["centralized.csv"]),
        (
            "scaling_laws",
            ["--seeds=1", "--grid=width_factor=1,2,4", "--partition=iid"],
            ["slopes.csv", "scaling_laws.png"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_presets_end_with_their_figures_and_a_report(
    name, flags, outputs, tmp_path, here, one_worker
):
    result = here(name, *TINY, *flags, f"--output_dir={tmp_path}")
    assert "warning" not in result.stderr.lower()
    assert set(pd.read_csv(tmp_path / "results.csv")["state"]) == {"finished"}
    assert all((tmp_path / output).stat().st_size for output in [*outputs, "report.html"])
    if name == "scaled_learning_rate":
        assert "without clipping" in " ".join(result.stdout.split())
    if name == "fedavg_vs_centralized":
        row = pd.read_csv(tmp_path / "centralized.csv").iloc[0]
        assert 0 < row["parameter_distance"] < row["parameter_drift"]
        assert row["predicted_train_loss"] == pytest.approx(row["fedavg_train_loss"], rel=0.2)
        assert here("report", f"--output_dir={tmp_path}").stdout == result.stdout


def test_a_data_function_may_import_and_use_tensorflow(tmp_path):
    (tmp_path / "loader.py").write_text(
        "import tensorflow as tf\n"
        "def rows():\n"
        "    x = tf.random.stateless_normal((40, 2), (0, 0))\n"
        "    return tf.data.Dataset.from_tensor_slices((x, x[:, 0] + x[:, 1]))\n"
    )
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("TF")}
    flags = "--dataset=loader:rows", "--rounds=1", "--threads=1", "--clients=3"
    assert ", 1 threads." in run_binary("train", *flags, cwd=tmp_path, env=fresh).stderr

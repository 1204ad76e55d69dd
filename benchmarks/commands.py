"""Wall time and peak memory of whole commands, as a user meets them. Needs MNIST and CIFAR-10."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

from analysis.sweeps.presets import MINI_MNIST
from benchmarks.timing import table_row
from tff_wide.storage.run_folder import RunFolder

_CIFAR = flags.DEFINE_string("cifar", "cifar10", "CIFAR-10, as a TFDS name or a .npz.")
_ONLY = flags.DEFINE_list("cases", None, "Time only the cases whose names contain one of these.")
_FIG1 = "train --partition=dirichlet --init=uniform --weight_decay=5e-4 --clip_norm=60"
_SWEEP = (
    "sweep --grid=width_factor=1,4 --grid=partition=iid,dirichlet --seeds=3 --workers=2 "
    "--grid=learning_rate=0.01,0.03,0.1 --batch_size=32 --rounds=500"
)


def write_table(path: Path) -> None:
    """2,500 rows of 20 inputs, with two classes."""
    x = np.random.default_rng(0).normal(size=(2500, 20))
    np.savez(path, x_train=x, y_train=(x[:, :5].sum(axis=1) > 0).astype(int))


def cases(table: Path) -> dict[str, str]:
    infinite = "train --width_factor=inf --eta0=100 --partition=dirichlet"
    cifar = f"{_FIG1} --dataset={_CIFAR.value} --augment"
    mini = "kernel --width_factor=512 " + " ".join(f"--{k}={v}" for k, v in MINI_MNIST.items())
    whole = "--rounds=2000 --eval_every=100 --final_eval_every=10"
    first = "--rounds=1000 --checkpoint_every=1"
    # Few examples, so that evaluation does not hide the round. Batches stay at 64.
    large = f"{cifar} --partition=iid --train_per_class=64 --test_per_class=1 --rounds=1"
    return {
        "--help": "train --help",
        "a sweep of 36 runs on a table": f"{_SWEEP} --dataset={table}",
        "infinite width, embedded digits": f"{infinite} --dataset=mnist5k",
        "infinite width, MNIST": f"{infinite} --dataset=mnist",
        "FNN16 of Fig. 1, 2,000 rounds": f"{_FIG1} --dataset=mnist --width_factor=16 {whole}",
        "to the first round: FNN16, MNIST": f"{_FIG1} --dataset=mnist --width_factor=16 {first}",
        "to the first round: CNN1, CIFAR-10": f"{cifar} --model=cnn --width_factor=1 {first}",
        "to the first round: CNN8, CIFAR-10": f"{cifar} --model=cnn --width_factor=8 {first}",
        "to the first round: ResNet1, CIFAR-10": f"{cifar} --model=resnet --width_factor=1 {first}",
        "one round of CNN32": f"{large} --model=cnn --width_factor=32",
        "one round of ResNet16": f"{large} --model=resnet --width_factor=16",
        "kernel of FNN512, mini-MNIST": f"{mini} --dataset=mnist",
        "kernel of FNN512, mini-CIFAR": f"{mini} --dataset={_CIFAR.value} --train_per_class=250",
    }


def measure(name: str, arguments: str, folder: Path) -> None:
    run, started = RunFolder(folder), time.perf_counter()
    command = [sys.executable, "-m", "binaries.main", *arguments.split(), f"--output_dir={folder}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    cut = False
    while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
        if not cut and name.startswith("to the first round") and run.status().round >= 1:
            os.kill(process.pid, 9)
            cut = True
        time.sleep(0.02)
    if ended[1] and not cut:
        sys.exit(f"This failed: {' '.join(command)}")
    rows = run.rows()
    training = rows[-1]["train_seconds"] if rows and not cut else "-"
    table_row(name, time.perf_counter() - started, training, ended[2].ru_maxrss * 1024 / 1e9)


def main(_: Sequence[str]) -> None:
    table_row("command", "wall time, s", "of which training, s", "peak memory, GB")
    table_row(*["---"] * 4)
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder, "table.npz"))
        for i, (name, arguments) in enumerate(cases(table).items()):
            if not _ONLY.value or any(part in name for part in _ONLY.value):
                measure(name, arguments, Path(folder, str(i)))


if __name__ == "__main__":
    app.run(main)

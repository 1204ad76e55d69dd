"""The time to a complete answer: default studies of two real tables and of the embedded digits.

python -m benchmarks.studies --heart=heart_disease.csv --exam=exam.csv --other=ANOTHER/CHECKOUT
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
from absl import app, flags

from benchmarks.timing import table_row

_HEART = flags.DEFINE_string("heart", None, "The UCI heart disease table of four hospitals.")
_EXAM = flags.DEFINE_string("exam", None, "The Exam table of R's mlmRev.")
_DIGITS = flags.DEFINE_bool("digits", True, "Whether to study the embedded digits.")
_OTHER = flags.DEFINE_string("other", None, "A checkout to run at the same time, and compare with.")
_KEEP = flags.DEFINE_string("output_dir", None, "Where to keep the studies. Default: nowhere.")


def cases() -> dict[str, list[str]]:
    heart = "--label_column=heart_disease_status --client_column=dataset_location"
    exam = "--label_column=normexam --client_column=school --metric=r2"
    named = {
        "heart": (
            _HEART.value,
            f"{heart} --ignore_columns=id --missing_values=cholesterol:0 --max_gap=0.025",
        ),
        "exam": (_EXAM.value, f"{exam} --ignore_columns=rownames,student"),
        "digits": (_DIGITS.value and "mnist5k", ""),
    }
    return {k: [f"--dataset={data}", *rest.split()] for k, (data, rest) in named.items() if data}


def start(checkout: Path, arguments: list[str], folder: Path) -> psutil.Popen:
    """With one worker, so that each checkout takes one core."""
    own = ["--workers=1", "--minutes=600", f"--output_dir={folder}"]
    command = [sys.executable, "-P", "-m", "binaries.main", "study", *arguments, *own]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    return psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout)}, **quiet)


def finish(process: psutil.Popen, folder: Path) -> list[object]:
    """Its CPU seconds, its runs and its answer."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The study in {folder} failed.")
    (answer,) = json.loads((folder / "answer.json").read_text())["answers"]
    verdict = answer["reason"] or f"{answer['kind']}, width factor {answer['width_factor']}"
    runs = len(list(folder.glob("*/*/config.json")))
    return [usage.ru_utime + usage.ru_stime, runs, verdict, answer["recommendation"]["name"]]


def main(_: Sequence[str]) -> None:
    checkouts = [Path(__file__).parents[1], *map(Path, filter(None, [_OTHER.value]))]
    table_row("study", "checkout", "CPU seconds", "runs", "verdict", "recommendation")
    table_row(*["---"] * 6)
    with tempfile.TemporaryDirectory() as scratch:
        root = _KEEP.value or scratch
        for name, arguments in cases().items():
            folders = {c: Path(root, f"{name}_{c.name}") for c in checkouts}
            running = {c: start(c, arguments, folder) for c, folder in folders.items()}
            for checkout, process in running.items():
                table_row(name, checkout.name, *finish(process, folders[checkout]))


if __name__ == "__main__":
    app.run(main)

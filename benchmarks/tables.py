"""Time and peak memory of loading a large CSV, each time in a fresh process.

python -m benchmarks.tables --other=PATH/TO/ANOTHER/CHECKOUT
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

# Run in the checkout that is measured. Imports are timed too, as a user waits for them.
_LOAD = """
import json, resource, sys, time
start = time.perf_counter()
from tasks.settings import TaskSettings
from tasks.task import load_task
task = load_task(TaskSettings(dataset=sys.argv[1], partition="natural"))
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print(json.dumps([time.perf_counter() - start, time.process_time(), peak, task.data_hash]))
"""


def write_table(path: Path, rows: int) -> None:
    """20 columns: 18 inputs with four decimals, one of 20 clients, and one of 5 classes."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, 50_000):  # in blocks, as a child inherits this process's peak
        count = min(50_000, rows - start)
        frame = pd.DataFrame(rng.normal(size=(count, 18)).round(4)).add_prefix("x")
        frame["client"] = np.char.add("site", rng.integers(20, size=count).astype(str))
        frame["label"] = rng.integers(5, size=count)
        frame.to_csv(path, mode="a", header=start == 0, index=False)


def load(checkout: Path, table: Path) -> tuple[float, float, int, str]:
    """Wall seconds, CPU seconds, peak bytes and the data's hash."""
    command = [sys.executable, "-c", _LOAD, str(table)]
    result = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, text=True, check=True)
    return tuple(json.loads(result.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--other", type=Path, help="A checkout to compare with, taking turns.")
    flags = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *([flags.other] if flags.other else [])]
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.csv"
        write_table(table, flags.rows)
        print(f"{flags.rows:,} rows, 20 columns, {table.stat().st_size / 1e6:.0f} MB")
        turns = [[load(checkout, table) for checkout in checkouts] for _ in range(flags.repeats)]
    print("| Checkout | Wall, s | CPU, s | Peak memory, MB | Data hash |\n" + "| --- " * 5 + "|")
    for checkout, results in zip(checkouts, zip(*turns, strict=True), strict=True):
        wall, cpu, peak = (statistics.median(result[i] for result in results) for i in range(3))
        print(f"| {checkout} | {wall:.1f} | {cpu:.1f} | {peak / 1e6:.0f} | {results[0][3][:12]} |")


if __name__ == "__main__":
    main()

"""Time and peak memory of loading data in each form and at two sizes, in a fresh process each.

python -m benchmarks.tables --forms=csv --other=PATH/TO/ANOTHER/CHECKOUT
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
from PIL import Image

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


def write_files(folder: Path, files: int) -> None:
    """A table of 200 rows for each client: 8 numbers, 2 columns of text, and the label."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for client in range(files):
        frame = pd.DataFrame(rng.normal(size=(200, 8)).round(4)).add_prefix("x")
        for name in ("ward", "kind", "label"):
            frame[name] = rng.choice(["north", "south", "east", "west"], 200)
        frame.to_csv(folder / f"site{client}.csv", index=False)


def write_images(folder: Path, images: int) -> None:
    """Grey PNGs of 28 × 28 pixels, at 20 clients and in 10 classes."""
    rng = np.random.default_rng(0)
    for image in range(images):
        own = folder / f"site{image % 20}" / str(image // 20 % 10)
        own.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(28, 28), dtype=np.uint8)
        Image.fromarray(pixels).save(own / f"{image}.png", compress_level=1)


def write_text(path: Path, columns: int) -> None:
    """20,000 rows, with 8 categories in each column."""
    rng, levels = np.random.default_rng(0), np.array([f"level {c}" for c in "abcdefgh"], object)
    frame = pd.DataFrame(rng.choice(levels, (20_000, columns + 2)))
    frame.set_axis([*map("q{}".format, range(columns)), "client", "label"], axis=1).to_csv(path)


# What each form's size counts, its file's name, its writer and its sizes.
FORMS = {
    "csv": ("rows", "table.csv", write_table, (100_000, 1_000_000)),
    "files": ("files", "sites", write_files, (100, 1000)),
    "images": ("images", "images", write_images, (5000, 50_000)),
    "text": ("columns of text", "text.csv", write_text, (20, 200)),
}


def load(checkout: Path, table: Path) -> tuple[float, float, int, str]:
    """Wall seconds, CPU seconds, peak bytes and the data's hash."""
    command = [sys.executable, "-c", _LOAD, str(table)]
    result = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, text=True, check=True)
    return tuple(json.loads(result.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", default=",".join(FORMS))
    parser.add_argument("--rows", type=int, help="Only a CSV, of this many rows.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--other", type=Path, help="A checkout to compare with, taking turns.")
    flags = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *([flags.other] if flags.other else [])]
    sizes = [(form, size) for form in flags.forms.split(",") for size in FORMS[form][3]]
    print("| Data | Checkout | Wall, s | CPU, s | Peak memory, MB | Hash |\n" + "| --- " * 6 + "|")
    for form, size in [("csv", flags.rows)] if flags.rows else sizes:
        unit, name, write, _ = FORMS[form]
        with tempfile.TemporaryDirectory() as folder:
            write(data := Path(folder) / name, size)
            turns = [[load(checkout, data) for checkout in checkouts] for _ in range(flags.repeats)]
        for checkout, results in zip(checkouts, zip(*turns, strict=True), strict=True):
            wall, cpu, peak = (statistics.median(result[i] for result in results) for i in range(3))
            figures = f"{wall:.1f} | {cpu:.1f} | {peak / 1e6:.0f} | {results[0][3][:12]}"
            print(f"| {size:,} {unit} | {checkout.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

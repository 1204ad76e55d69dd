"""The folder into which `kernel` and `predict` write, where they replace only their own files."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from analysis.runs.identity import check_same_run, require_unchanged
from analysis.settings import effective
from tff_wide import fields
from tff_wide.errors import DamagedError, UserError
from tff_wide.storage import files
from tff_wide.storage.run_folder import INITIAL_WEIGHTS, RunFolder

if TYPE_CHECKING:
    from analysis.experiment import Experiment


class Output(NamedTuple):
    """A command's files. Its JSON record, which opens with `first_key`, vouches for the others."""

    record: str
    first_key: str
    others: tuple[str, ...]

    def is_in(self, folder: Path) -> bool:
        """Whether the command has written its record there, whole or since cut short."""
        path = folder / self.record
        try:
            return {self.first_key, "settings"} <= files.read_json(path).keys()
        except FileNotFoundError:
            return False
        except DamagedError:
            opening = f'{{\n  "{self.first_key}": '.encode()
            return opening.startswith(path.read_bytes()[: len(opening)])


KERNEL = Output("kernel.json", "width", ("kernel.npz", "spectrum.png", "spectrum.pdf"))
PREDICTION = Output(
    "prediction.json", "kernel", ("prediction.csv", "prediction.png", "prediction.pdf")
)


def check(output: Output, experiment: "Experiment", output_dir: str | Path) -> Path:
    """The folder, unless writing there would replace a file that is not this command's."""
    folder = RunFolder(fields.folder(output_dir))
    stored = check_same_run(experiment.settings, folder)
    require_unchanged(folder, stored, experiment.settings, **experiment.hashes())
    path = folder.path
    if path.is_file():
        raise UserError(f"--output_dir={path} is a file.")
    own = output.is_in(path)
    taken = [] if own else [n for n in (output.record, *output.others) if (path / n).exists()]
    only_own = own and not any(o.is_in(path) for o in {KERNEL, PREDICTION} - {output})
    if not (stored or only_own or _weights_agree(experiment, path / INITIAL_WEIGHTS)):
        taken.append(INITIAL_WEIGHTS)
    if taken:
        raise UserError(
            f"{path / taken[0]} would be replaced, and it is not this command's to replace. "
            "Choose another --output_dir."
        )
    return path


@contextlib.contextmanager
def writing(
    output: Output, experiment: "Experiment", folder: Path, record: files.Json
) -> Iterator[None]:
    """Locks the folder and writes the record and θ⁰. The caller then writes the other files."""
    with files.exclusive(folder):
        check(output, experiment, folder)
        for name in output.others:
            (folder / name).unlink(missing_ok=True)
        identity = {"settings": experiment.settings.resolved(), **experiment.hashes()}
        files.write_json(folder / output.record, record | identity)
        if RunFolder(folder).config() is None:  # a run has its own
            files.write_arrays(folder / INITIAL_WEIGHTS, *_initial(experiment))
        yield


def has_prediction(folder: Path) -> bool:
    """Whether a finished run's folder has a whole prediction of all its rounds."""
    config = RunFolder(folder).config()
    try:
        record = files.read_json(folder / PREDICTION.record)
        last = (folder / "prediction.csv").read_bytes().splitlines(keepends=True)[-1]
    except (FileNotFoundError, DamagedError, IndexError):
        return False
    return (
        config is not None
        and record.get("data_hash") == config.data_hash
        and effective(dataclasses.replace(config, settings=record["settings"])) == effective(config)
        and last.startswith(b"%d," % config.rounds)
        and last.endswith(b"\n")
    )


def _initial(experiment: "Experiment") -> list[np.ndarray]:
    return list(experiment.network.to_keras(experiment.initial_weights))


def _weights_agree(experiment: "Experiment", path: Path) -> bool:
    try:
        there, here = list(files.read_arrays(path).values()), _initial(experiment)
    except FileNotFoundError:
        return True
    except DamagedError:
        return False
    return len(there) == len(here) and all(map(np.array_equal, there, here))

"""Prepares a run at infinite width: its kernel, and its features, which a sweep's runs share."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import numpy as np
import threadpoolctl
import tqdm

from analysis.settings import Settings
from analysis.theory import limit
from tasks.task import Task
from tff_wide.data import FederatedData
from tff_wide.errors import DamagedError, UserError
from tff_wide.machine import CrowdedError
from tff_wide.storage import files
from tff_wide.storage.config import RunConfig
from tff_wide.storage.manifest import MANIFEST

if TYPE_CHECKING:
    from tff_wide.models.assembly import Assembled
    from tff_wide.models.network import Network

CACHE = ".features"
_LOG = logging.getLogger(__name__)
_SETS = ("x_train", "x_test", "x_validation")
_KERNEL_SETTINGS = ("activation", "initialization", "sigma_w", "sigma_b", "dtype", "kernel_rank")
_ROWS_PER_BLOCK = 2048

Arrays = dict[str, np.ndarray]
Begun = tuple[RunConfig, list[np.ndarray]]  # a config with the stand-in's n, and its θ⁰


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Gives the code `no_limit` to every failure that no retry can change."""
    try:
        yield
    except CrowdedError:
        raise
    except (UserError, np.linalg.LinAlgError) as error:
        raise UserError(f"--width_factor=inf cannot be trained: {error}", "no_limit") from error


def estimated_kernel(network: "Network") -> limit.Kernel:
    """The tape's kernel at θ⁰, averaged over the outputs."""
    from analysis.theory.ntk import EmpiricalNTK

    for layer in network.modal_layers:
        raise UserError(
            f"the {type(layer).__name__} layer {layer.name!r} acts differently in training, and "
            "has no infinite-width limit."
        )
    if network.penalized:
        raise UserError("the model has a regularizer or add_loss, which the limit leaves out.")
    ntk, weights = EmpiricalNTK(network, averaged=True), network.initial_weights()

    def between(x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return ntk(weights, x, None if z is x else z)

    return limit.Kernel(between, noise=max(1e-11, 10 * float(np.finfo(network.dtype).eps)))


def stand_in_of(config: RunConfig | None, features: Arrays) -> Begun | None:
    """The network whose kernel a stored run took, from its config and its features.npz."""
    if config is None or "width" not in features:
        return None
    theta = [array for name, array in features.items() if name.startswith("arr_")]
    return dataclasses.replace(config, width=int(features["width"])), theta


class Limit:
    """A task at infinite width.

    Args:
        task: The data, with its settings.
        begun: A stored run's stand-in, whose n and θ⁰ are kept.

    Attributes:
        stand_in: The network whose kernel is used, or None where the kernel is analytic.
        description: Which kernel is used, in words.
    """

    @_refusing()
    def __init__(self, task: Task[Settings], begun: Begun | None = None) -> None:
        self._settings, self._data = settings, data = task.settings, task.data
        if reason := limit.obstacle(settings):
            raise UserError(f"{reason}.")
        self.stand_in: Assembled | None = None
        if settings.has_analytic_kernel:
            self._kernel = limit.analytic_kernel(settings)
            self.description = "the analytic limit kernel"
        else:
            from tff_wide.models import assembly

            self.stand_in = assembly.assemble(settings.at_finite_width(), data, *begun or ())
            self._kernel = estimated_kernel(self.stand_in.network)
            self.description = f"an estimate from width factor {settings.kernel_width_factor}"
        if len(data.x_train) > settings.kernel_rank:
            self.description += (
                f", with Nyström features on {settings.kernel_rank:,} of the "
                f"{len(data.x_train):,} training rows"
            )

    def features(
        self, cache: Path | None, rows: np.ndarray | None = None, progress: bool = False
    ) -> tuple[FederatedData, np.ndarray]:
        """The data with features for inputs, and the training rows that are the landmarks.

        Args:
            cache: A folder in which runs share their features.
            rows: The landmarks that a stored run began with. Rounding on another machine could
                choose others, under which its weights would mean something else.
            progress: Whether to show a progress bar.
        """
        candidates = limit.candidates(len(self._data.x_train), self._settings.kernel_rank)
        if rows is not None and not np.isin(rows, candidates).all():
            candidates = np.sort(rows)

        def compute() -> Arrays:
            # On one thread, so that the last digits do not depend on who computes them.
            with threadpoolctl.threadpool_limits(1, "blas"):
                return self._compute(candidates, rows, progress)

        arrays = _cached(cache / self._key(candidates), compute) if cache else compute()
        if rows is not None and not np.array_equal(rows, arrays["rows"]):
            arrays = compute()
        inputs = {name: arrays.get(name) for name in _SETS}
        return dataclasses.replace(self._data, **inputs), arrays["rows"]  # type: ignore[arg-type]

    @_refusing()
    def _compute(self, candidates: np.ndarray, rows: np.ndarray | None, progress: bool) -> Arrays:
        _LOG.info("Computing the features of the infinitely wide network: %s.", self.description)
        x = self._data.x_train
        chosen = x[candidates]
        gram = self._kernel.between(chosen, chosen)
        if not np.isfinite(gram).all():
            raise UserError("the kernel is not finite. Scale the inputs.")
        if not gram.diagonal().max() > 0:
            raise UserError("the kernel is zero, so this model cannot learn.")
        if rows is None:
            rows = candidates[limit.independent_rows(gram, self._kernel.noise)]
        columns = np.searchsorted(candidates, rows)
        basis = limit.Basis(self._kernel, x[rows], gram[np.ix_(columns, columns)])
        arrays, todo = {"rows": rows}, []
        for name in _SETS:
            if (inputs := getattr(self._data, name)) is not None:
                arrays[name] = np.empty((len(inputs), len(rows)), self._settings.dtype)
                left = np.setdiff1d(np.arange(len(inputs)), candidates if inputs is x else [])
                todo += [
                    (name, left[i : i + _ROWS_PER_BLOCK])
                    for i in range(0, len(left), _ROWS_PER_BLOCK)
                ]
        arrays["x_train"][candidates] = basis.from_kernel(gram[:, columns])
        del gram
        for name, block in tqdm.tqdm(
            todo, "features", leave=False, disable=None if progress else True
        ):
            arrays[name][block] = basis.features(getattr(self._data, name)[block])
        return arrays

    def _key(self, candidates: np.ndarray) -> str:
        settings, data = self._settings, self._data
        facts = [getattr(settings, name) for name in _KERNEL_SETTINGS]
        arrays = [getattr(data, name) for name in _SETS if getattr(data, name) is not None]
        arrays.append(candidates)
        if self.stand_in:
            facts += [self.stand_in.model_hash or settings.model, self.stand_in.network.width]
            facts.append(self.stand_in.fingerprint)
            arrays += self.stand_in.network.model.get_weights()
        digest = hashlib.sha256(repr([facts, [array.shape for array in arrays]]).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:24]


def _cached(stem: Path, compute: Callable[[], Arrays]) -> Arrays:
    """Returns the stored arrays, or computes and stores them while other runs wait."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(stem.with_suffix(".lock")):
        with contextlib.suppress(FileNotFoundError, DamagedError):
            return files.read_arrays(stem.with_suffix(".npz"))
        arrays = compute()
        with contextlib.suppress(OSError):  # a full disk only costs time
            files.write_arrays(stem.with_suffix(".npz"), **arrays)
        return arrays


def cache_for(run: Path) -> Path | None:
    """Where a run shares its features: with its study or its sweep. A single run shares none."""
    above = run.resolve().parents[:2]
    begun = [folder for folder in above if (folder / CACHE).is_dir()]
    sweeps = [folder for folder in above if (folder / MANIFEST).exists()]
    return next((folder / CACHE for folder in begun + sweeps), None)

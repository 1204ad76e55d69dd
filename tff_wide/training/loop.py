"""The training loop: rounds, rows and checkpoints in a run folder."""

import logging
import math
import time
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import tqdm

from tff_wide.errors import DivergedError
from tff_wide.settings import TrainingSettings
from tff_wide.storage import files, run_folder
from tff_wide.storage.events import EventFile
from tff_wide.storage.run_folder import RunFolder, State, Status
from tff_wide.training.measurements import Meter
from tff_wide.training.trainer import Trainer

_LOG = logging.getLogger(__name__)
_CHECKPOINT_SECONDS = 15
_MUST_BE_FINITE = ("train_loss", "test_loss", "parameter_drift")
_FARTHEST_STOP = 100


def train_in_folder(
    trainer: Trainer,
    folder: RunFolder,
    meter: Meter,
    client_names: Sequence[str],
    *,
    progress: bool = False,
    until: float = math.inf,
) -> bool:
    """Trains to `settings.rounds`, from the folder's checkpoint if it has one.

    The caller holds the folder's lock and has checked that its settings are the trainer's.

    Returns:
        True after the last round, with the final weights written. False if the `time.time()` of
        `until` came first, with a checkpoint saved.
    """
    settings = trainer.settings
    _resume(trainer, folder)
    if settings.has_secret and trainer.round < settings.rounds:
        folder.keep_secret(trainer.problem.secret)
    events = EventFile(folder.path, folder.rows())

    def record() -> None:
        row, clients = meter.rows()
        if not all(math.isfinite(row[name] or 0) for name in _MUST_BE_FINITE):
            _diverge(trainer, folder, _not_finite(trainer, client_names))
        folder.append(run_folder.CLIENT_METRICS, clients)
        folder.append(run_folder.METRICS, [row])
        events.add(row)
        shown = "train_loss" if row["test_loss"] is None else "test_loss"
        bar.set_postfix({shown: f"{row[shown]:.4g}"}, refresh=False)

    with (
        tqdm.tqdm(
            initial=trainer.round,
            total=settings.rounds,
            unit="round",
            disable=None if progress else True,
        ) as bar,
        trainer.running() as advance,
    ):
        if trainer.round == 0:
            record()
        saved = time.monotonic()
        while trainer.round < settings.rounds:
            before = trainer.round
            if not advance(_next_stop(settings, before) - before):
                _diverge(trainer, folder, _not_finite(trainer, client_names))
            bar.update(trainer.round - before)
            if settings.evaluates(trainer.round):
                record()
            late = time.time() >= until and trainer.round < settings.rounds
            overdue = (
                time.monotonic() - saved > _CHECKPOINT_SECONDS and not settings.checkpoint_every
            )
            if late or overdue or _must_save(settings, trainer.round):
                folder.save(trainer.checkpoint())
                saved = time.monotonic()
            if late:
                return False
    folder.forget_secret()  # the last checkpoint is saved, so no step will be taken again
    holders = meter.in_groups(np.flatnonzero(trainer.data.sizes))
    alone = ((clients, trainer.alone(clients)) for clients in holders)
    if meter.has_collapsed(alone if settings.method.isolates else None):
        _diverge(trainer, folder, "the outputs have collapsed to a constant.")
    _write_final_weights(trainer, folder)
    return True


def _must_save(settings: TrainingSettings, round_: int) -> bool:
    return round_ == settings.rounds or round_ % (settings.checkpoint_every or math.inf) == 0


def _next_stop(settings: TrainingSettings, done: int) -> int:
    """The next round after which there is something to write."""
    ahead = range(done + 1, done + _FARTHEST_STOP)
    return next((r for r in ahead if settings.evaluates(r) or _must_save(settings, r)), ahead.stop)


def _resume(trainer: Trainer, folder: RunFolder) -> None:
    initial = trainer.network.to_keras(trainer.initial)
    files.write_arrays(folder.path / run_folder.INITIAL_WEIGHTS, *initial)
    if checkpoint := folder.load():
        trainer.restore(checkpoint)
        _LOG.info("Resuming from round %d.", trainer.round)
    folder.rewind(checkpoint, trainer.settings.evaluates)


def _write_final_weights(trainer: Trainer, folder: RunFolder) -> None:
    data, to_keras = trainer.data, trainer.network.to_keras
    if trainer.settings.method.isolates:
        models = [to_keras(trainer.weights_of(client)) for client in range(data.clients)]
        arrays = [np.stack(parts) for parts in zip(*models, strict=True)]
    else:
        arrays = to_keras(trainer.state.weights)
    files.write_arrays(folder.path / run_folder.FINAL_WEIGHTS, *arrays)


def _not_finite(trainer: Trainer, client_names: Sequence[str]) -> str:
    client = trainer.wildest_client()
    origin = "" if client is None else f" It began at client {client_names[client]!r}."
    return f"a loss or a weight is not finite.{origin}"


def _diverge(trainer: Trainer, folder: RunFolder, cause: str) -> NoReturn:
    settings = trainer.settings
    remedy = "lower --eta0" if settings.eta0 else "lower --learning_rate"
    remedy += "" if settings.infinite else ", set --clip_norm"
    message = (
        f"Training diverged at round {trainer.round}: {cause} "
        f"In a new --output_dir, {remedy}, or scale the inputs and targets."
    )
    if parts := [f"--{flag}={name}" for flag, name in set(trainer.problem.parts.sources.values())]:
        message += f" The cause may also lie in {' or '.join(sorted(parts))}."
    folder.forget_secret()
    folder.write_status(Status(State.DIVERGED, trainer.round, message))
    raise DivergedError(message)

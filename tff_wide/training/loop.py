"""The training loop: rounds, rows and checkpoints in a run folder."""

import logging
import math
import time
from collections.abc import Sequence
from typing import NoReturn

import tqdm

from tff_wide.errors import DivergedError
from tff_wide.storage import files
from tff_wide.storage.events import EventFile
from tff_wide.storage.run_folder import CLIENT_METRICS, METRICS, RunFolder
from tff_wide.storage.status import State, Status
from tff_wide.training.trainer import Probe, Trainer

_LOG = logging.getLogger(__name__)
_CHECKPOINT_SECONDS = 15
_MUST_BE_FINITE = ("train_loss", "test_loss", "parameter_drift")


def train_in_folder(
    trainer: Trainer, folder: RunFolder, *, probes: Sequence[Probe] = (), progress: bool = False
) -> None:
    """Trains to `settings.rounds`, from the folder's checkpoint if it has one.

    The caller holds the folder's lock and has checked that its settings are the trainer's.
    """
    settings, network = trainer.settings, trainer.network
    _resume(trainer, folder)
    events = EventFile(folder.path, folder.rows())

    def record() -> None:
        row, clients = trainer.measure(probes)
        if not all(math.isfinite(row[name] or 0) for name in _MUST_BE_FINITE):
            _diverge(trainer, folder)
        folder.append(CLIENT_METRICS, clients)
        folder.append(METRICS, [row])
        events.add(row)
        bar.set_postfix(test_loss=f"{row['test_loss']:.4g}", refresh=False)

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
            if not advance():
                _diverge(trainer, folder)
            bar.update()
            if settings.evaluates(trainer.round):
                record()
            if settings.checkpoint_every:
                due = trainer.round % settings.checkpoint_every == 0
            else:
                due = time.monotonic() - saved > _CHECKPOINT_SECONDS
            if due or trainer.round == settings.rounds:
                folder.save(trainer.checkpoint())
                saved = time.monotonic()
    files.write_arrays(folder.path / "final_weights.npz", *network.to_keras(trainer.state.weights))
    folder.finish(trainer.round)


def _resume(trainer: Trainer, folder: RunFolder) -> None:
    settings, checkpoint = trainer.settings, folder.load()
    initial = trainer.network.to_keras(trainer.state.weights)
    if checkpoint:
        trainer.restore(checkpoint)
        _LOG.info("Resuming %s from round %d.", folder.path, trainer.round)
    else:
        files.write_arrays(folder.path / "initial_weights.npz", *initial)
    folder.rewind(checkpoint, settings.evaluates)


def _diverge(trainer: Trainer, folder: RunFolder) -> NoReturn:
    flag = "--eta0" if trainer.settings.eta0 else "--learning_rate"
    message = (
        f"Training diverged at round {trainer.round}: a loss or a weight is not finite. In a new "
        f"--output_dir, lower {flag}, set --clip_norm, or scale the inputs and targets."
    )
    folder.write_status(Status(State.DIVERGED, trainer.round, message))
    raise DivergedError(message)

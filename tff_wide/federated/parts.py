"""Loads the algorithm, the aggregator and the loss that a run's settings name."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tff_wide import user_code
from tff_wide.algorithms import MEAN, Aggregator, Algorithm, Client, Vector
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.federated import robust
from tff_wide.fields import is_own
from tff_wide.losses import Loss
from tff_wide.settings import TrainingSettings

ExampleLoss = Callable[[tf.Tensor, tf.Tensor, Client], tf.Tensor]  # (targets, outputs) → [batch]


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a round is made of.

    Attributes:
        algorithm: Its aggregator is an `Aggregator`, or a factory of `tff.aggregators`.
        loss: Each example's loss.
        sources: For each of `algorithm`, `aggregator` and `loss` that is the user's, the flag and
            the value that gave it.
        private_gradient: (weights, batch, client, data) → what replaces the gradient of the batch's
            mean loss. The batch is then a Poisson sample, and its weights are not divided.
    """

    algorithm: Algorithm
    loss: ExampleLoss
    sources: Mapping[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    private_gradient: Callable[..., Vector] | None = None

    def blaming(self, part: str) -> contextlib.AbstractContextManager[None]:
        """In this scope, an error becomes a message that names the part, if it is the user's."""
        if part not in self.sources:
            return contextlib.nullcontext()
        flag, reference = self.sources[part]
        return user_code.calling(reference, flag)


def load_parts(settings: TrainingSettings, message: Aggregator | None = None) -> Parts:
    """Returns the parts of a run. `message` is the aggregator of a compressed `--message`."""
    method, own = settings.method, settings.own_parts
    sources = {
        flag: (flag, own[flag][0]) for flag in own.keys() & {"algorithm", "aggregator", "loss"}
    }
    if "algorithm" in own:
        algorithm = _load(settings.algorithm, "algorithm")
        if not isinstance(algorithm, Algorithm):
            raise _wrong_kind("algorithm", settings.algorithm, "an analysis.Algorithm", algorithm)
    else:
        algorithm = Algorithm(method.title, **method.parts(**settings.options))
    aggregator = algorithm.aggregator
    if message or (settings.aggregator != "mean" and method.federates):
        if aggregator is not MEAN:
            flag = "message" if message else "aggregator"
            raise UserError(
                f"--{flag}={getattr(settings, flag)} does not go with --algorithm="
                f"{settings.algorithm}, which has an aggregator of its own.",
                "unsuited_message" if message else "refused",
            )
        built_in = message or robust.AGGREGATORS.get(settings.aggregator)
        aggregator = built_in or _load(settings.aggregator, "aggregator")
    elif "algorithm" in own:
        sources["aggregator"] = sources["algorithm"]
    if not (isinstance(aggregator, Aggregator) or hasattr(aggregator, "create")):
        if not callable(aggregator):
            kinds = (
                "a function (changes, shares), an analysis.Aggregator or a tff.aggregators factory"
            )
            raise _wrong_kind(*sources["aggregator"], f"or have {kinds}", aggregator)
        aggregator = _of_function(aggregator)
    return Parts(dataclasses.replace(algorithm, aggregator=aggregator), loss_of(settings), sources)


def loss_of(settings: TrainingSettings) -> ExampleLoss:
    """Returns `--loss` as a function of the targets, the outputs and the client."""
    criterion, reference = settings.criterion, str(settings.loss)
    if not is_own(settings.loss):
        return lambda targets, outputs, _: criterion.of_examples(tf, outputs, targets)
    function = _loss_function(_load(settings.loss or "", "loss"), reference, criterion)
    takes_client = "client" in inspect.signature(function).parameters
    if takes_client and settings.protects == "example":
        raise UserError(
            f"--epsilon does not go with --loss={reference}, whose `client` counts the rows with "
            "no noise. Use fixed numbers in its place.",
            "voids_privacy",
        )

    def loss(targets: tf.Tensor, outputs: tf.Tensor, client: Client) -> tf.Tensor:
        with user_code.calling(reference, "loss"):
            losses = function(targets, outputs, **{"client": client} if takes_client else {})
            if not (tf.is_tensor(losses) and losses.shape.is_compatible_with([None])):
                raise ValueError(
                    "it must return a tensor [batch] with each example's loss, not "
                    f"{getattr(losses, 'shape', losses)}."
                )
            return tf.cast(losses, outputs.dtype)

    return loss


def mixes_examples(loss: ExampleLoss, targets: np.ndarray, client: Client) -> bool:
    """Whether an example's loss depends on the rest of its batch. Refuses a loss with no gradient.

    Args:
        loss: A user's loss.
        targets: Those of a few examples.
        client: Any client.
    """
    outputs = tf.constant(np.random.default_rng(0).normal(size=targets.shape), targets.dtype)

    def slopes(rows: list[int]) -> np.ndarray:
        with tf.GradientTape() as tape:
            tape.watch(given := tf.gather(outputs, rows))
            losses = loss(tf.constant(targets[rows]), given, client)
        if (gradient := tape.gradient(losses, given)) is None:
            raise UserError("--loss has no gradient by the outputs, so it would train nothing.")
        return tf.convert_to_tensor(gradient).numpy()[: len(targets)]

    rows = list(range(len(targets)))
    return not np.allclose(slopes(rows), slopes(rows + [0] * 5), rtol=1e-4, atol=1e-6)


def require_free_of_origin(loss: ExampleLoss, targets: np.ndarray, client: Client) -> None:
    """Refuses for standardized targets a loss that reads more than the error, as a ratio does."""
    outputs = np.random.default_rng(0).normal(size=targets.shape).astype(targets.dtype)
    here, there = (loss(tf.constant(targets + c), tf.constant(outputs + c), client) for c in (0, 3))
    if not np.allclose(here, there, rtol=1e-3, atol=1e-4):
        raise UserError(
            "The loss depends on the targets' size and not on the errors alone, and standardized "
            "targets have another. Give --standardize_targets=false, or another --loss.",
            "raw_targets",
            "--standardize_targets=false",
        )


def _loss_function(loss: Any, reference: str, criterion: Loss) -> Callable[..., tf.Tensor]:
    """The function itself or, of a Keras loss, the one that it has not yet averaged."""
    if not callable(loss):
        raise _wrong_kind("loss", reference, "a function (targets, outputs) or a Keras loss", loss)
    if "sparse_categorical" in str(getattr(loss, "name", getattr(loss, "__name__", ""))):
        raise UserError(f"--loss={reference} takes class numbers, and the targets are one-hot.")
    if hasattr(loss, "get_config"):
        loss, options = loss.call, loss.get_config()
    else:
        options = {name: p.default for name, p in inspect.signature(loss).parameters.items()}
    if criterion.logits and options.get("from_logits") is False:
        raise UserError(f"--loss={reference} is given logits, so it needs from_logits=True.")
    return loss


def _load(reference: str, flag: str) -> Any:
    """The user's part. A function or a class that needs no argument is called to make it."""
    part = user_code.load(reference, flag)
    try:
        inspect.signature(part).bind()
    except (TypeError, ValueError):
        return part
    with user_code.calling(reference, flag):
        return part()


def _of_function(function: Callable[..., Any]) -> Aggregator:
    return Aggregator(combine=lambda changes, shares: function(list(changes), shares))


def _wrong_kind(flag: str, reference: str, expected: str, part: object) -> UserError:
    return UserError(f"--{flag}={reference} must be {expected}, not a {type(part).__name__}.")

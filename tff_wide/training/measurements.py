"""A run's scores: the rows of its metrics files."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tff_wide import metrics
from tff_wide.backend import tf
from tff_wide.data import FederatedData
from tff_wide.losses import Loss
from tff_wide.models.network import Weights
from tff_wide.storage.csv_files import Row
from tff_wide.training.evaluation import Evaluation, Evaluator
from tff_wide.training.trainer import Trainer

_NUMBERS_PER_CALL = 2**22  # in the models that are scored together, and in their outputs

# (round, the aggregate, each of the round's clients just before aggregation) → columns
Probe = Callable[[int, Weights, dict[int, Weights]], Row]


def metrics_of(data: FederatedData) -> list[metrics.Metric]:
    return metrics.for_task("classification" if data.classification else "regression")


def constant_scores(data: FederatedData, loss: Loss) -> dict[str, float]:
    """The test scores of the best guess that ignores the inputs: the training targets' mean."""
    guess = loss.constant(data.y_train.mean(axis=0, dtype=float))
    outputs = np.broadcast_to(guess, data.y_test.shape)
    scores = {metric.name: metric.score(outputs, data.y_test, loss) for metric in metrics_of(data)}
    return {name: score for name, score in scores.items() if math.isfinite(score)}


class Meter:
    """Measures a trainer as it stands. `progress` shows a bar during a long measurement."""

    def __init__(
        self, trainer: Trainer, probes: Sequence[Probe] = (), progress: bool = False
    ) -> None:
        self._trainer, self._probes, data = trainer, probes, trainer.data
        self._loss, self.metrics = trainer.settings.criterion, metrics_of(data)
        self._evaluate = Evaluator(trainer.problem, trainer.size, progress, trainer.compiled)
        self._initial = [tensor.numpy() for tensor in trainer.initial.trainable]
        self._sets = {
            part: (tf.constant(held.x), tf.constant(held.y)) for part, held in data.held_out.items()
        }

    def rows(self) -> tuple[Row, list[Row]]:
        """This round's row of metrics.csv, and its rows of client_metrics.csv."""
        trainer, clients = self._trainer, self._client_rows()
        scores = dict(self._scores())
        row: dict[str, float | None] = {
            "round": trainer.round,
            "train_seconds": trainer.spent["train_seconds"],
            "train_loss": scores.pop("train_loss"),
            **{m.column(): scores.pop(m.column(), None) for m in metrics.OF_LOCAL_MODELS},
        }
        for metric in reversed(metrics.OF_LOCAL_MODELS):
            row[metric.column("local_test")] = _mean_by_size(clients, metric.column())
        row["model_divergence"] = trainer.divergence if clients else None
        row["parameter_drift"] = scores.pop("parameter_drift")
        for cost in ("bytes_communicated", "train_flops"):
            row[cost] = None if trainer.settings.infinite else int(trainer.spent[cost])
        row |= {column: _or_none(score) for column, score in scores.items()}
        if self._probes:
            local = trainer.local_weights()
            for probe in self._probes:
                row |= probe(trainer.round, trainer.state.weights, local)
        return row, clients

    def _scores(self) -> Row:
        """Of the aggregate or, where clients train alone, their mean by size."""
        trainer, data = self._trainer, self._trainer.data
        train = trainer.problem.resident[0], trainer.problem.resident[1]
        if not (trainer.settings.method.isolates and trainer.round):  # all begin at θ⁰
            weights, sets = trainer.state.weights, {"train": train, **self._sets}
            results = {part: self._evaluate(weights, *arrays) for part, arrays in sets.items()}
            return self._model_scores([tensor.numpy() for tensor in weights.trainable], results)
        clients, rows = np.flatnonzero(data.sizes), []
        numbers = max(trainer.size.parameters, *(held.y.size for held in data.held_out.values()))
        at_once = max(_NUMBERS_PER_CALL // numbers, 1)
        for some in np.split(clients, range(at_once, len(clients), at_once)):
            models = trainer.alone(some)
            each = {"train": self._evaluate.each(models, *train, [data.members[c] for c in some])}
            for part, (x, y) in self._sets.items():
                each[part] = self._evaluate.each(models, x, y, [np.arange(len(y))] * len(some))
            for i, client in enumerate(some):
                theta = [stacked[i] for stacked in models[: len(self._initial)]]
                scores = self._model_scores(theta, {part: each[part][i] for part in each})
                rows.append({"examples": data.sizes[client], **scores})
        return {column: _mean_by_size(rows, column) for column in scores}

    def _model_scores(
        self, theta: Sequence[np.ndarray], results: Mapping[str, Evaluation]
    ) -> dict[str, float]:
        with np.errstate(over="ignore", invalid="ignore"):  # of a run that diverges
            pairs = zip(theta, self._initial, strict=True)
            squares = sum(np.square(now - then).sum(dtype=float) for now, then in pairs)
        scores = {"train_loss": results["train"].scores[0], "parameter_drift": math.sqrt(squares)}
        for part, held in self._trainer.data.held_out.items():
            known = dict(zip(metrics.OF_LOCAL_MODELS, results[part].scores, strict=True))
            for metric in self.metrics:
                if metric not in known:
                    known[metric] = metric.score(results[part].outputs, held.y, self._loss)
                scores[metric.column(part)] = known[metric]
        return scores

    def _client_rows(self) -> list[Row]:
        trainer, last = self._trainer, self._trainer.last
        if last is None or trainer.settings.method.pools:
            return []
        test, aggregate = self._sets["test"], trainer.state.weights
        table = self._evaluate.clients(last.start, last.clients, aggregate, *test).tolist()
        return [
            {
                "round": trainer.round,
                "client": client,
                "examples": int(trainer.data.sizes[client]),
                **{
                    metric.column(): score if metric in self.metrics else None
                    for metric, score in zip(metrics.OF_LOCAL_MODELS, scores, strict=True)
                },
                "distance": distance,
            }
            for client, (*scores, distance) in zip(trainer.cohort.tolist(), table, strict=True)
        ]

    def outputs(self, models: Iterable[tuple[int, Weights]]) -> dict[str, np.ndarray]:
        """For `test` and `validation`, each example's outputs by its own client's model.

        Where `models` has none, that is the aggregate, which stays θ⁰ if clients train alone.
        """
        shared, parts = self._trainer.state.weights, self._trainer.data.held_out
        outputs = {part: self._evaluate(shared, *self._sets[part]).outputs for part in parts}
        for client, weights in models:
            for part, held in parts.items():
                if len(rows := np.flatnonzero(held.owners == client)):
                    own = tf.constant(held.x[rows]), tf.constant(held.y[rows])
                    outputs[part][rows] = self._evaluate(weights, *own).outputs
        return outputs


def _or_none(score: float | None) -> float | None:
    return None if score is None or math.isnan(score) else score


def _mean_by_size(rows: Sequence[Row], column: str) -> float | None:
    if not rows or rows[0][column] is None:
        return None
    values, sizes = (np.array([row[name] for row in rows]) for name in (column, "examples"))
    return float(np.average(values, weights=sizes))

"""A run's scores: the rows of its metrics files."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tff_wide import metrics
from tff_wide.backend import tf
from tff_wide.data import FederatedData, rows_of
from tff_wide.errors import UserError
from tff_wide.losses import Loss
from tff_wide.models.network import Weights
from tff_wide.settings import FEW_CLIENTS
from tff_wide.storage.csv_files import Row
from tff_wide.training.evaluation import Evaluator
from tff_wide.training.trainer import Stacked, Trainer

_NUMBERS_PER_CALL = 2**22  # in the models that are scored together, and in their outputs
_ROWS_FOR_COLLAPSE = 2000
_COLLAPSED, _NOT_CONSTANT = 0.98, 0.8  # shares of the rows that get the same outputs

# (round, the aggregate, each of the round's clients just before aggregation) → columns
Probe = Callable[[int, Weights, dict[int, Weights]], Row]
Columns = dict[str, np.ndarray]  # a score for each of several models


def metrics_of(data: FederatedData) -> list[metrics.Metric]:
    if data.classification:
        return metrics.for_task("classification")
    spread = np.ones(1) if data.target_spread is None else data.target_spread
    return [*metrics.for_task("regression"), metrics.rmse(spread)]


def constant_scores(data: FederatedData, loss: Loss) -> dict[str, float]:
    """The test scores of the best guess that ignores the inputs: the training targets' mean."""
    guess = loss.constant(data.y_train.mean(axis=0, dtype=float))
    outputs = np.broadcast_to(guess, data.y_test.shape)
    scores = {metric.name: metric.score(outputs, data.y_test, loss) for metric in metrics_of(data)}
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def as_stack(weights: Weights) -> Stacked:
    return [tensor.numpy()[np.newaxis] for tensor in tf.nest.flatten(weights)]


class Meter:
    """Measures a trainer as it stands. `progress` shows a bar during a long measurement."""

    def __init__(
        self, trainer: Trainer, probes: Sequence[Probe] = (), progress: bool = False
    ) -> None:
        self._trainer, self._probes, self._data = trainer, probes, trainer.data
        self._loss, self.metrics = trainer.settings.criterion, metrics_of(trainer.data)
        self._evaluate = Evaluator(trainer, progress)
        self._initial = as_stack(trainer.initial._replace(statistics=()))
        self._x = {part: tf.constant(held.x) for part, held in self._data.held_out.items()}
        self._scored = [part for part, held in self._data.held_out.items() if len(held.x)]
        self._scores_all = trainer.settings.scores_local_models(trainer.problem.cohort)
        self._scores_all &= "test" in self._scored

    def rows(self) -> tuple[Row, list[Row]]:
        """This round's row of metrics.csv, and its rows of client_metrics.csv."""
        trainer = self._trainer
        with np.errstate(over="ignore", invalid="ignore"):  # of a run that diverges
            local = self._local_columns()
            alone = trainer.settings.method.isolates and trainer.round  # all begin at θ⁰
            scores = self._scores_alone() if alone else self._scores()
        sizes = self._data.sizes[trainer.cohort] if local else np.zeros(0)
        row: dict[str, float | None] = {
            "round": trainer.round,
            "train_seconds": trainer.spent["train_seconds"],
            "train_loss": scores.pop("train_loss"),
            **{m.column(): scores.pop(m.column(), None) for m in metrics.OF_LOCAL_MODELS},
        }
        for metric in reversed(metrics.OF_LOCAL_MODELS):
            column = local.get(metric.column())
            mean = None if column is None else float(np.average(column, weights=sizes))
            row[metric.column("local_test")] = mean
        row["model_divergence"] = trainer.divergence if local else None
        row["parameter_drift"] = scores.pop("parameter_drift")
        for cost in ("bytes_communicated", "train_flops"):
            row[cost] = None if trainer.settings.infinite else int(trainer.spent[cost])
        row |= {column: None if math.isnan(score) else score for column, score in scores.items()}
        row |= trainer.measured
        local_weights = trainer.local_weights() if self._probes else {}
        for probe in self._probes:
            columns = probe(trainer.round, trainer.state.weights, local_weights)
            if twice := sorted(columns.keys() & row.keys()):
                raise UserError(f"Two of --probes give the column {twice[0]!r}. Rename one.")
            row |= columns
        names = [*(metric.column() for metric in metrics.OF_LOCAL_MODELS), "distance"]
        return row, [
            {"round": trainer.round, "client": int(trainer.cohort[i]), "examples": int(size)}
            | {name: float(local[name][i]) if name in local else None for name in names}
            for i, size in enumerate(sizes)
        ]

    def _scores(self) -> dict[str, float]:
        """Of the aggregate."""
        model = as_stack(self._trainer.state.weights)
        everything = np.arange(len(self._data.y_train))
        scores = self._training_scores(model, [everything])
        for part in self._scored:
            scores |= self._held_out_scores(model, part, self.metrics)
        return {column: float(score) for column, (score,) in scores.items()}

    def _scores_alone(self) -> dict[str, float]:
        """The means by size over clients that train alone.

        Unless all local models are to be scored, a few that are drawn by size stand for the rest on
        the held-out rows.
        """
        data, alone = self._data, self._trainer.alone
        holders = np.flatnonzero(data.sizes)
        trained = _joined(
            self._training_scores(alone(some), [data.members[client] for client in some])
            for some in self.in_groups(holders)
        )
        scores = {name: np.average(c, weights=data.sizes[holders]) for name, c in trained.items()}
        clients, weights = holders, data.sizes[holders]
        scores_all = self._trainer.settings.scores_local_models(len(holders))
        if len(holders) > FEW_CLIENTS and not scores_all:
            evenly = np.linspace(0, len(data.client_train) - 1, FEW_CLIENTS, dtype=int)
            clients, weights = np.unique(np.sort(data.client_train)[evenly], return_counts=True)
        for part in self._scored:
            groups = map(alone, self.in_groups(clients))
            held = _joined(self._held_out_scores(models, part, self.metrics) for models in groups)
            scores |= {name: np.average(column, weights=weights) for name, column in held.items()}
        return {name: float(score) for name, score in scores.items()}

    def has_collapsed(self, groups: Iterable[tuple[np.ndarray, Stacked]] | None = None) -> bool:
        """Whether training has left the aggregate, or some clients' models, deaf to the inputs.

        It is if nearly all training rows get their model's usual outputs, where a model near θ⁰
        tells them apart.
        """
        data, initial = self._data, as_stack(self._trainer.initial)
        sample = np.arange(0, len(data.y_train), len(data.y_train) // _ROWS_FOR_COLLAPSE + 1)
        parts = [(as_stack(self._trainer.state.weights), [sample])]
        if groups is not None:
            parts = [(models, [data.members[c] for c in clients]) for clients, models in groups]
        pairs = (pair for models, _ in parts for pair in zip(models, self._initial, strict=False))
        moved = any((now != then).any() for now, then in pairs)
        if not (moved and self._constant_share(parts) >= _COLLAPSED):
            return False
        rng = np.random.default_rng(0)
        near = [(w + 0.1 * rng.normal(size=w.shape)).astype(w.dtype) for w in self._initial]
        near += initial[len(near) :]
        fresh = [([np.repeat(w, len(rows), 0) for w in near], rows) for _, rows in parts]
        return self._constant_share(fresh) < _NOT_CONSTANT

    def _constant_share(self, parts: Sequence[tuple[Stacked, Sequence[np.ndarray]]]) -> float:
        """The share of some models' rows whose outputs are that model's median ones."""
        spread, constant = self._data.y_train.std(axis=0).max(), []
        for models, rows in parts:
            outputs = self._evaluate(models, self._trainer.resident[0], rows)
            for own in np.split(outputs, np.cumsum(list(map(len, rows)))[:-1]):
                tolerance = 1e-4 * min(spread, np.abs(own).max())
                constant.append(np.abs(own - np.median(own, axis=0)).max(axis=1) <= tolerance)
        return float(np.concatenate(constant).mean())

    def _local_columns(self) -> Columns:
        """For each client of the last round: its distance from the aggregate, and its scores."""
        trainer, last = self._trainer, self._trainer.last
        if last is None or trainer.settings.method.pools or trainer.settings.protects == "client":
            return {}
        aggregate, start = as_stack(trainer.state.weights._replace(statistics=())), last.start
        cheap = [metric for metric in metrics.OF_LOCAL_MODELS if metric in self.metrics]

        def of(positions: np.ndarray) -> Columns:
            results = last.clients.take(positions.tolist())
            pairs = zip(results.change, start.trainable, strict=True)
            models = [change.numpy() + weights.numpy() for change, weights in pairs]
            models += [tensor.numpy() for tensor in results.statistics]
            scores = self._held_out_scores(models, "test", cheap) if self._scores_all else {}
            return scores | {"distance": _distances(models, aggregate)}

        return _joined(map(of, self.in_groups(np.arange(len(trainer.cohort)))))

    def _training_scores(self, models: Stacked, rows: Sequence[np.ndarray]) -> Columns:
        outputs = self._evaluate(models, self._trainer.resident[0], rows)
        each = zip(np.split(outputs, np.cumsum(list(map(len, rows)))[:-1]), rows, strict=True)
        losses = [metrics.LOSS.score(f, self._data.y_train[i], self._loss) for f, i in each]
        return {
            "train_loss": np.array(losses),
            "parameter_drift": _distances(models, self._initial),
        }

    def _held_out_scores(
        self, models: Stacked, part: str, wanted: Sequence[metrics.Metric]
    ) -> Columns:
        """Of each model on all the test or validation rows."""
        y, count = self._data.held_out[part].y, len(models[0])
        outputs = np.split(
            self._evaluate(models, self._x[part], [np.arange(len(y))] * count), count
        )
        return {
            metric.column(part): np.array([metric.score(f, y, self._loss) for f in outputs])
            for metric in wanted
        }

    def in_groups(self, clients: np.ndarray) -> list[np.ndarray]:
        """The clients in groups whose models and outputs are small enough to hold at once."""
        held = self._data.held_out.values()
        numbers = max(self._trainer.size.parameters, *(part.y.size for part in held))
        at_once = max(_NUMBERS_PER_CALL // numbers, 1)
        return np.split(clients, range(at_once, len(clients), at_once))

    def outputs(
        self, shared: Weights, groups: Iterable[tuple[np.ndarray, Stacked]] = ()
    ) -> dict[str, np.ndarray]:
        """For `test` and `validation`, each row's outputs by its own client's model.

        Args:
            shared: The model of a row whose client has none.
            groups: Some clients, and their models.
        """
        parts, model = self._data.held_out, as_stack(shared)
        owned = {part: rows_of(held.owners, self._data.clients) for part, held in parts.items()}
        outputs = {p: self._evaluate(model, x, [np.arange(len(x))]) for p, x in self._x.items()}
        for clients, models in groups:
            for part, x in self._x.items():
                rows = [owned[part][client] for client in clients]
                outputs[part][np.concatenate(rows)] = self._evaluate(models, x, rows)
        return outputs


def _distances(models: Stacked, theta: Stacked) -> np.ndarray:
    """‖θᵢ − θ‖₂ for each model. Statistics, which come after θ, are left out."""
    moves = (
        (ours - other).reshape(len(ours), -1) for ours, other in zip(models, theta, strict=False)
    )
    return np.sqrt(sum(np.square(move).sum(axis=1, dtype=float) for move in moves))


def _joined(groups: Iterator[Columns]) -> Columns:
    parts = list(groups)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

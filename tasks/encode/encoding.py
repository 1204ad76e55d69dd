"""The way from a user's raw rows to a model's inputs, and back from its outputs."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tasks.checks import asking
from tasks.encode.inputs import FIXED_SCALINGS, Features, Scaling, with_tuples
from tasks.read import rows_to_predict
from tasks.read.reading import Reading
from tasks.read.rows_to_predict import Rows
from tasks.settings import TaskSettings
from tasks.source import Label, Layout, Schema, Source
from tasks.wording import counted
from tff_wide import machine
from tff_wide.errors import DamagedError, UserError
from tff_wide.losses import Loss
from tff_wide.storage.files import Json

_LOG = logging.getLogger(__name__)
_ROWS_FOR_A_MEAN, _FAR = 20, 3  # deviations


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """All that was fitted on a run's training rows, apart from the model."""

    layout: Layout
    features: Features | None  # for a table
    scaling: Scaling
    dtype: str
    classes: tuple[Label, ...]  # in the order of the model's outputs; empty for regression
    target_scaling: Scaling | None  # for regression

    @classmethod
    def fit(
        cls,
        source: Source,
        train: np.ndarray,
        y: np.ndarray,
        classes: tuple[Label, ...],
        settings: TaskSettings,
        used: np.ndarray,
    ) -> "Encoding":
        """Fits on the rows `train` of the source, whose targets under regression are `y`.

        Folds share the rows `used` out. One that lacks a rare level gets a blank input in its
        place, so that all have one model, which is compiled once. Public rows replace them all.
        """
        x, schema, targets = source.public or (source.x_train[train], source.schema, y)
        layout, width, features = source.layout or Layout(x.shape[1:], x.shape[1:]), x[0].size, None
        if settings.epsilon and not source.public:
            _require_fixed(source, settings)
        if schema and (source.public or settings.epsilon):
            features = Features.fit(schema, x.reshape(len(x), -1)[: None if source.public else 0])
        elif schema:
            features = _features_of(source, train, settings)
            if settings.fold_count > 1 and source.needs_encoding:
                features = features.as_wide_as(_features_of(source, used, settings))
        width = len(features.binary) if features else width
        # Categories are encoded in float64, and then scaled in the precision of training.
        size = np.dtype(settings.dtype).itemsize + (8 if source.needs_encoding else 0)
        remedy = "Lower --train_per_class."
        machine.require_memory(
            2.5 * len(train) * width * size, f"--dataset={settings.dataset}", remedy
        )
        if settings.protocol:
            scaling = Scaling.of_authors(x)
        elif features and schema and (source.needs_encoding or (source.public and x.ndim == 2)):
            scaling = Scaling.fit(settings.input_scaling, features.apply(x, schema))
            scaling = scaling.sparing(features.binary)
        else:
            scaling = Scaling.fit(settings.input_scaling, x)
        scheme = "standardize" if settings.standardize_targets else "none"
        if settings.standardize_targets and targets is None:
            raise UserError(
                "--public_dataset has no labels, by which to scale the targets. Add typical ones, "
                "or give --standardize_targets=false."
            )
        target_scaling = None if classes else Scaling.fit(scheme, y if targets is None else targets)
        return cls(layout, features, scaling, settings.dtype, classes, target_scaling)

    def encode(self, x: np.ndarray, schema: Schema | None) -> np.ndarray:
        """The model's inputs for rows as a `Source` with this `schema` holds them."""
        if self.features and schema and x.ndim == 2:
            x = self.features.apply(x, schema)
        return self.scaling.apply(x, self.dtype)

    def inputs(self, rows: object) -> np.ndarray:
        """The model's inputs [examples, ...] for raw rows, exactly as training saw its own.

        Args:
            rows: For a table: a DataFrame, a dict of columns, a list of dicts or a file's path,
                with the input columns in any order and any others; or an array of the input
                columns in their order. For any other source: an array of examples, each in the
                shape that the source gave them, or a list of image files if it had those. Any
                other form of `--dataset` is taken too, and needs no labels.
        """
        return self.encode(*self.read(rows, self.reading(rows))[:2])

    def reading(self, rows: object, **flags: object) -> Reading:
        """How to `read` the rows. `flags` are those of `ReadSettings` that they need."""
        schema = self.features.schema if self.features else None
        return rows_to_predict.reading_for(rows, self.layout, schema, **flags)

    def read(self, rows: object, reading: Reading) -> Rows:
        """The rows that `inputs` takes, ready for `encode`."""
        shaped = len(self.layout.shape) > 1
        if self.features is None or (shaped and not rows_to_predict.has_names(rows)):
            read = rows_to_predict.read_examples(rows, self.layout, reading)
        else:
            read = rows_to_predict.read_rows(rows, self.features.schema, reading)
            for doubt in () if shaped else _doubts(read.x, self.features, self.scaling):
                _LOG.warning("%s", doubt)
        return read._replace(x=self._examples(read.x)) if shaped or not read.schema else read

    def encode_targets(self, y: np.ndarray, loss: Loss) -> np.ndarray:
        """What the model is to give, from class numbers or from targets [examples, outputs]."""
        if self.target_scaling is not None:
            return self.target_scaling.apply(y, self.dtype)
        classes = len(self.classes)
        size, what = len(y) * classes * np.dtype(self.dtype).itemsize, f"Encoding {classes} classes"
        machine.require_memory(2 * size, what, "Check --task and the labels.")
        return (y[:, np.newaxis] == loss.columns(classes)).astype(self.dtype)

    def labels(self, class_numbers: ArrayLike) -> np.ndarray:
        """The user's own labels for positions among the classes, in the same shape."""
        if not self.classes:
            raise UserError("This is a regression, which has targets and no classes.")
        mixed = len(set(map(type, self.classes))) > 1
        return np.array(self.classes, object if mixed else None)[np.asarray(class_numbers, int)]

    def targets(self, outputs: ArrayLike) -> np.ndarray:
        """Outputs [examples, targets] in the user's units; as [examples] if there is one target."""
        if self.target_scaling is None:
            raise UserError("This is a classification, which has classes and no targets.")
        values = np.asarray(outputs, float) * self.target_scaling.spread + self.target_scaling.shift
        return values[:, 0] if values.shape[1:] == (1,) else values

    def to_json(self) -> Json:
        """Plain values, from which `from_json` gives this encoding to the last digit."""
        return _plain(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, stored: Json) -> "Encoding":
        """The encoding whose `to_json` gave `stored`."""
        try:
            features, targets = stored["features"], stored["target_scaling"]
            return cls(
                layout=Layout(**with_tuples(stored["layout"])),
                features=features and Features.from_json(features),
                scaling=Scaling.from_json(stored["scaling"]),
                dtype=stored["dtype"],
                classes=tuple(stored["classes"]),
                target_scaling=targets and Scaling.from_json(targets),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DamagedError(f"The stored encoding is damaged: {error!r}.") from error

    def _examples(self, rows: object) -> np.ndarray:
        given, shape = self.layout.given, self.layout.shape
        needed = f"The model takes an array of examples that each have the shape {given}"
        try:
            x = np.asarray(rows)
            x = x if x.dtype.kind in "biuf" else x.astype(float)
        except (ValueError, TypeError) as error:
            raise UserError(f"{needed}: {error}") from error
        if not np.isfinite(x).all():
            raise UserError(f"{needed}, and these hold a value that is missing or not finite.")
        if x.ndim and x.shape[1:] == given:
            return self.layout.arrange(x)
        if x.ndim and shape in (x.shape[1:], (*x.shape[1:], 1)):
            return x.reshape(len(x), *shape)
        raise UserError(f"{needed}, not one of shape {x.shape}.")


def _doubts(x: np.ndarray, features: Features, scaling: Scaling) -> Iterator[str]:
    """Columns that are unlike the training rows', as a changed unit or an empty one makes them."""
    for i, (column, span) in enumerate(zip(features.schema.columns, features.spans, strict=True)):
        cells, name = x[:, i][~np.isnan(x[:, i])], f"The column {column.name!r}"
        is_empty = not len(cells) and len(x) >= _ROWS_FOR_A_MEAN
        if is_empty or (len(cells) < len(x) and not features.indicators[i]):
            stand_in = "no category" if column.levels is not None else "the model's fill value"
            yield f"{name} is empty in {counted(len(x) - len(cells), 'row')}, which get {stand_in}."
        if not (column.is_numeric and len(cells) and scaling.shift.any()):
            continue
        centre, sizes = (
            scaling.shift[span[0]],
            (cells - scaling.shift[span[0]]) / scaling.spread[span[0]],
        )
        if len(cells) >= _ROWS_FOR_A_MEAN and abs(np.median(sizes)) > _FAR:
            now = f"{np.median(cells):.3g}"
            yield f"{name} lies about {now}, and in training about {centre:.3g}. Check its unit."
        elif scaling.bound is not None and (wild := np.sum(abs(sizes) > scaling.bound[span[0]])):
            yield f"{name} has {counted(int(wild), 'wild number')} cut off at its bound."


def _require_fixed(source: Source, settings: TaskSettings) -> None:
    """The encoding is part of the model, so it must not be fitted on protected rows."""
    is_fitted = settings.input_scaling not in FIXED_SCALINGS and not settings.protocol
    fixes = {
        "--input_scaling=none": is_fitted,
        "--standardize_targets=false": settings.standardize_targets,
    }
    if not (source.needs_encoding or any(fixes.values())):
        return
    answers = {"--public_dataset=FILE": "with public or made-up rows of the same columns"}
    what = "categories, fill values and scaling" if source.needs_encoding else "scaling"
    if not source.needs_encoding:
        flags = "\t".join(flag for flag, applies in fixes.items() if applies)
        answers[flags] = "if the numbers are of about size 1 already"
    text = f"Under --epsilon the model's {what} must not come from the protected rows."
    asking.refuse((), [asking.question("fitted_encoding", text, answers)])


def _features_of(source: Source, rows: np.ndarray, settings: TaskSettings) -> Features:
    assert source.schema
    groups = None if source.groups is None or source.groups_are_clients else source.groups[rows]
    x = source.x_train[rows].reshape(len(rows), -1)
    return Features.fit(source.schema, x, settings.min_category_rows or 1, groups)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value

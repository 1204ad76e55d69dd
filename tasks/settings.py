"""The settings of the data: how it is read, and how it is encoded and split among clients."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from tasks import forms
from tasks.forms import Form
from tasks.wording import key
from tff_wide import fields
from tff_wide.calibration import Correction
from tff_wide.errors import UserError
from tff_wide.fields import InMemory, setting
from tff_wide.settings import TrainingSettings

# The built-in splits. Any other value of `--partition` is a user's function.
PARTITIONS = ("iid", "dirichlet", "dirichlet_per_client", "shards", "class_exclusive", "natural")
DATASETS = ("dataset", "test_dataset", "public_dataset")
FEWEST_ROWS = 3  # what fewer rows have in common is nearly one person's, and is kept nowhere
CLIENT_GROUPS = 5  # of --new_clients
_OF_CLASSES = ("classes", "train_per_class", "test_per_class", "class_weight", "calibration")
ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # such as gs://, but not the drive C:/


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadSettings(fields.Checked):
    """How the data is read. Equal ones give the same `Source`, under any seed and split."""

    dataset: str = setting("mnist5k", f"The data: {forms.FORMS}.", objects=True)
    test_dataset: str | None = setting(
        None,
        "The test set, in a form like that of --dataset. Default: see --test_fraction.",
        objects=True,
    )
    public_dataset: str | None = setting(
        None,
        "Public or made-up rows in the data's form. The categories, fill values and scaling are "
        "taken from these, as --epsilon needs.",
        objects=True,
    )
    data_dir: str | None = setting(None, "TFDS's folder. Default: ~/tensorflow_datasets.")
    label_column: str | None = setting(
        None,
        "The table's column to predict, or several of numbers. Default: the one named label, "
        "target, class or y.",
    )
    client_column: str | None = setting(
        None, "The table's column of client ids. Default: one named client or client_id, if any."
    )
    group_column: str | None = setting(
        None,
        "A column of ids, such as the patient's. Rows with one id are held out together. none says "
        "that all rows are separate cases.",
    )
    time_column: str | None = setting(
        None, "A column of dates or numbers. The latest rows are held out."
    )
    date_columns: tuple[str, ...] = setting(
        (), "Columns of dates to use as inputs: the time, and its place in day, week and year."
    )
    date_order: str | None = setting(
        None,
        "How to read 01/02/2024, where the table leaves it open.",
        choices=("day_first", "month_first"),
    )
    ignore_columns: tuple[str, ...] = setting((), "Columns of the table that are not inputs.")
    keep_columns: tuple[str, ...] = setting(
        (), "Columns to take as they are, whatever the checks make of them. * is all."
    )
    categorical_columns: tuple[str, ...] = setting(
        (), "Columns whose numbers are categories. Columns of text are categories anyway."
    )
    missing_values: tuple[str, ...] = setting(
        (), "More markers of a missing cell: -9 in any column, or COLUMN:0 in that one."
    )
    sheet: str | None = setting(
        None, "The workbook's sheet. Default: those that have the label, as a client each."
    )
    column_names: tuple[str, ...] = setting((), "Names for the columns of a file with no header.")
    decimal: str | None = setting(
        None, "The table's decimal mark, where the file leaves it open.", choices=("point", "comma")
    )
    encoding: str | None = setting(
        None, "The file's text encoding. Default: UTF-8, UTF-16 or Windows-1252, as found."
    )
    drop_unlabelled: bool = setting(
        False, "Leaves out the rows whose label, client, group or time is missing."
    )
    input_shape: tuple[str, ...] = setting(
        (), "The shape of one example, e.g. 28,28,1 for a table of pixels."
    )
    image_size: int | None = setting(
        None, "Resizes image files to this many pixels on each side.", at_least=1
    )
    sequences: bool = setting(False, "Reads inputs of shape [N, T, F] as sequences, not images.")
    task: str = setting(
        "auto", "auto decides from the labels.", choices=("auto", "classification", "regression")
    )
    classes: tuple[str, ...] = setting((), "Keep only these classes, in this order, e.g. 0,1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*DATASETS, "data_dir"):
            _require_local(name, getattr(self, name))
        for name in forms.REFUSED.get(forms.form_of(self.dataset), ()):
            if getattr(self, name):
                raise UserError(
                    f"--{name} needs a table such as a .csv, not --dataset={self.dataset}."
                )
        if not all(re.fullmatch("[1-9][0-9]*", size) for size in self.input_shape):
            raise UserError(
                "--input_shape must be positive whole numbers such as 28,28,1, not "
                f"{','.join(self.input_shape)}."
            )
        if len(self.classes) == 1 or len(set(self.classes)) < len(self.classes):
            raise UserError(f"--classes needs two or more different classes, not {self.classes}.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"--encoding={self.encoding} is not a text encoding, such as utf-8 or cp1250."
            ) from None

    def keeps(self, name: str) -> bool:
        """Whether `--keep_columns` exempts a column from the checks."""
        return not {"*", key(name)}.isdisjoint(map(key, self.keep_columns))

    @property
    def rows_are_separate(self) -> bool:
        """Whether the user has said that equal rows are no copies."""
        return self.keeps("*") or key(self.group_column or "") == "none"

    @property
    def may_start_tensorflow(self) -> bool:
        """Whether reading the data may start TensorFlow's threads."""
        return any(
            forms.form_of(given) in (Form.PUBLIC, Form.REGISTERED, Form.FUNCTION)
            or (isinstance(given, InMemory) and callable(given.value))
            for name in DATASETS
            if (given := getattr(self, name))
        )

    @property
    def read_by_code(self) -> list[str]:
        """Those of `DATASETS` that are Python objects, or name code to run.

        TFDS imports the classes that its folder names, so only its usual folder is trusted.
        """
        code = [Form.FUNCTION, Form.REGISTERED, *([Form.PUBLIC] if self.data_dir else [])]
        return [
            name
            for name in DATASETS
            if (given := getattr(self, name))
            if given.startswith("<") or forms.form_of(given) in code
        ]

    def unread(self) -> dict[str, str]:
        """For each of these settings that the data's form has no use for, the cause."""
        causes = {}
        if not (self.date_columns or self.time_column):
            causes["date_order"] = "without --date_columns or --time_column"
        given = filter(None, (self.dataset, self.test_dataset))
        ignored = [forms.IGNORED.get(forms.form_of(name), ()) for name in given] or [()]
        for name in ignored[0]:
            shaped = name == "sequences" and len(self.input_shape) == 2
            if name in ignored[-1] and not shaped:
                causes[name] = f"on --dataset={self.dataset}"
        return causes


# `Source.digest()` reflects all that these change. The other two decide how labels are encoded.
READER_SETTINGS = tuple(n for n in fields.names(ReadSettings) if n not in ("task", "classes"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitSettings(fields.Checked):
    """Which rows are held out, how all are encoded, and how they are split among clients."""

    train_per_class: int | None = setting(None, "Training examples per class.", at_least=1)
    test_per_class: int | None = setting(None, "Test examples per class.", at_least=1)
    test_fraction: float = setting(
        0.2,
        "Share of the rows held out for testing, if there is no test set. 0 trains on all rows.",
        at_least=0,
        below=1,
    )
    folds: int | None = setting(
        None, "Cuts the rows into this many parts, and tests on the part --fold.", at_least=1
    )
    fold: int = setting(0, "The part of --folds to test on, from 0.", at_least=0)
    test_seed: int | None = setting(
        None,
        "Chooses the held-out test rows and --test_per_class. Default: --seed, or 0 with --folds.",
        at_least=0,
    )
    validation_fraction: float = setting(
        0.0, "Share of each client's training rows held out for validation.", at_least=0, below=1
    )
    anchors: str = setting(
        "noise",
        "Inputs that all sides know, for --message=outputs: noise, validation (those rows "
        "without their labels), or the path of unlabelled data in the training data's form.",
    )
    input_scaling: str | None = setting(
        None,
        "Scaling of the inputs, from training statistics only. Default: robust, which is "
        "standardize without a few wild cells; for images, standardize, or under --epsilon pixels, "
        "which divides by 255.",
        choices=("robust", "standardize", "unit_interval", "unit_norm", "pixels", "none"),
    )
    min_category_rows: int | None = setting(
        None,
        f"A category in fewer training rows has no input of its own. Default: {FEWEST_ROWS}.",
        at_least=1,
    )
    standardize_targets: bool | None = setting(
        None, "Trains on regression targets of mean 0 and variance 1. Default: true."
    )
    class_weight: str | None = setting(
        None, "Factors on the classes' losses: balanced, or a list such as ill:5,well:1."
    )
    calibration: tuple[str, ...] = setting(
        (),
        "Corrects the delivered probabilities: a slope on their logarithms, and then a shift for "
        "each class, as a study finds them. Default: only the effect of --class_weight is undone.",
    )
    partition: str | None = setting(
        None,
        "How examples are split among clients. Default: natural where the data has client ids, or "
        "else iid. Your own is a function (x, y, clients, rng).",
        choices=PARTITIONS,
        objects=True,
    )
    alpha: float = setting(0.1, "Dirichlet concentration; lower is less IID.", above=0)
    classes_per_client: int = setting(
        2, "Shards that each client gets under --partition=shards.", at_least=1
    )
    shuffle_clients: bool = setting(
        False, "Keeps the split's client sizes and deals the examples at random: its IID control."
    )
    new_clients: int | None = setting(
        None,
        "Keeps this fifth of the clients, from 0 to 4, out of training, and tests on their rows.",
        at_least=0,
        below=CLIENT_GROUPS,
    )
    clients: int | None = setting(
        None, "Number of clients. Default: as many as the data has ids, or else 10.", at_least=1
    )

    def __post_init__(self) -> None:
        if isinstance(weights := self.class_weight, Mapping):  # as scikit-learn and Keras take it
            text = ",".join(f"{name}:{weight}" for name, weight in weights.items())
            object.__setattr__(self, "class_weight", text)
        super().__post_init__()
        object.__setattr__(self, "class_weight", _in_one_spelling(self.class_weight))
        _require_local("anchors", self.anchors)
        if self.calibration:
            Correction.parse(self.calibration)
        if self.fold >= self.fold_count:
            raise UserError(
                f"--fold={self.fold} needs --folds={self.fold + 1} or more, as folds count from 0."
            )

    @property
    def fold_count(self) -> int:
        """`folds`, or 1 where there is one held-out set."""
        return self.folds or 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings(SplitSettings, ReadSettings, TrainingSettings):
    """Training settings, with the data that they apply to."""

    def __post_init__(self) -> None:
        super().__post_init__()
        conflicts = {
            "time_column": "which tests on the latest rows alone",
            "test_dataset": "which is the test set",
            "test_per_class": "as the folds test on every row",
        }
        for name, reason in conflicts.items():
            if self.fold_count > 1 and getattr(self, name):
                raise UserError(f"--folds={self.folds} does not go with --{name}, {reason}.")
        if self.clients and (self.clients_per_round or 0) > self.clients:
            raise UserError(
                f"--clients_per_round={self.clients_per_round} is more than the {self.clients} "
                "of --clients."
            )
        has_its_split = self.partition in (None, "iid", "dirichlet")
        if self.protocol and not (has_its_split and self.input_scaling in (None, "standardize")):
            raise UserError(
                "--protocol=authors has its own --input_scaling, and only the iid and the "
                "dirichlet --partition."
            )
        if self.task == "regression":
            for name in _OF_CLASSES:
                if getattr(self, name):
                    raise UserError(f"--{name} needs classes, but the task is regression.")
            if self.loss and self.task not in self.criterion.tasks:
                raise UserError(f"--loss={self.loss} needs classes, but the task is regression.")
        if self.task == "classification" and self.standardize_targets:
            raise UserError("--standardize_targets needs regression, but the labels are classes.")

    def voids_privacy(self) -> dict[str, str]:
        causes, public = super().voids_privacy(), self.public_dataset
        if self.class_weight == "balanced":
            causes["class_weight"] = "which counts the rows with no noise. Give fixed weights"
        if self.calibration:
            causes["calibration"] = "which is fitted with no noise"
        if self.sends_outputs and self.anchors == "validation":
            causes["anchors"] = "whose rows would enter the model with no noise"
        if isinstance(public, InMemory):
            is_the_data = public == self.dataset and public.value is not None
        else:
            is_the_data = bool(public) and forms.place(str(public)) == forms.place(self.dataset)
        return causes | ({"public_dataset": "which is the protected data"} if is_the_data else {})

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        """A copy in which those of these settings that are open have these values."""
        chosen: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        return dataclasses.replace(self, **chosen)

    @property
    def has_pool(self) -> bool:
        """Whether anchors are drawn from some rows."""
        return self.sends_outputs and self.anchors != "noise"

    @property
    def holdout_seed(self) -> int:
        """The seed of the test rows. Folds never follow `seed`, or they would not be disjoint."""
        if self.test_seed is not None:
            return self.test_seed
        return 0 if self.fold_count > 1 else self.seed

    def idle(self) -> dict[str, str]:
        causes = super().idle() | self.unread()
        if self.partition not in ("dirichlet", "dirichlet_per_client"):
            causes["alpha"] = "without a Dirichlet --partition"
        if not self.sends_outputs:
            causes["anchors"] = "without --message=outputs"
        if self.partition != "shards":
            causes["classes_per_client"] = "without --partition=shards"
        if self.fold_count > 1:
            causes["test_fraction"] = f"with --folds={self.folds}"
        return causes


def named_weights(text: str) -> dict[str, float]:
    """The weights in a `--class_weight` such as ill:5,well:1, by class."""
    items = [item.rpartition(":") for item in text.split(",") if item.strip()]
    try:
        weights = {name.strip(): float(weight) for name, _, weight in items}
    except ValueError:
        weights = {}
    sound = all(name and 0 < weight < math.inf for name, weight in weights.items())
    if not (sound and 0 < len(weights) == len(items)):
        raise UserError(
            "--class_weight must be balanced, or different classes with weights above 0, such as "
            f"ill:5,well:1, not {text!r}."
        )
    return weights


def _in_one_spelling(class_weight: str | None) -> str | None:
    word = (class_weight or "").strip().lower()
    if class_weight is None or word in ("", "none", "balanced"):
        return "balanced" if word == "balanced" else None
    weights = sorted(named_weights(class_weight).items())
    return ",".join(f"{name}:{str(weight).removesuffix('.0')}" for name, weight in weights)


def _require_local(name: str, value: str | None) -> None:
    if ADDRESS.match(value or ""):
        raise UserError(
            f"--{name}={value} is an address, and only local paths are read. Copy or mount it on "
            "this machine."
        )

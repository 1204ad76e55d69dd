"""config.json: the settings of a run, and the facts that were fixed when it began."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from tff_wide.calibration import Correction
from tff_wide.errors import DamagedError, NewerFormatError, UserError
from tff_wide.fields import Stored
from tff_wide.losses import Loss, scoring_loss
from tff_wide.methods import method_of
from tff_wide.notices import Notice
from tff_wide.storage import migrate
from tff_wide.storage.files import Json

FORMAT_VERSION = 4
_NOT_WRITTEN = ("settings", "obstacle", "mirrors_labels", "finds_logits")  # `migrate` sets three


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The content of config.json. A fact that an older format lacks has its default.

    Attributes:
        format_version: That in which the run was last written.
        settings: Every setting, resolved. The file holds them beside the facts.
        width: The paper's n. None at infinite width, like `parameters` and `rate`.
        rate: The clients' rate η in round 1.
        trainable_arrays: Which arrays of the weight files are θ.
        example_shape, outputs: What the model's function was called with.
        data_hash: Of the data as it was read.
        test_hash: Of the test rows, so that runs which share them can be told.
        anchors_hash: Of the file that `--anchors` names.
        parts: By flag, the hash of the source of the user's own algorithm, loss and so on.
        algorithm_title: The title of the user's own algorithm.
        model_hash: Of a user's model at this width.
        family_hash: Of a user's model's code and arguments, so that it is alike for all widths.
        fingerprint: Some outputs of a user's model at fixed weights.
        keras_model: A user's model as data, if it is made of Keras's own plain layers.
        defaults: What the settings that follow the data and the model are, unless they are given.
        checked: Whether it began with today's defaults and checks of the data.
        target_spread: The factor from the stored targets and outputs to the targets' own units.
        class_weights: The factors of `--class_weight`, by class.
        own_penalties: Of a solved run: those on a client's own intercept and on its slopes.
        privacy: Under `--epsilon`: the budget, the noise and its `statement`.
        held_out: A sentence on what the test rows are, and so on what a score means.
        constant_scores: By metric name, the test score of the best guess that ignores the inputs.
        warnings: What a reader of the results must know about the data.
        limit_kernel: At infinite width, which kernel was used, in words for the reader.
        compiled: Whether rounds run under XLA.
        fast_convolutions: Whether wide convolutions take fewer products.
        obstacle: Why today's code cannot go on with the run, if it cannot.
        mirrors_labels: A client's held-out labels mirror its training labels, which flatters any
            model that knows the client.
        finds_logits: The loss was given the logits before a user's last softmax or sigmoid.
    """

    format_version: int = FORMAT_VERSION
    settings: Mapping[str, Stored]
    width: int | None
    parameters: int | None
    rate: float | None = None
    trainable_arrays: Sequence[int] | None = None
    example_shape: Sequence[int] | None = None
    outputs: int | None = None
    train_examples: int | None = None
    test_examples: int | None = None
    validation_examples: int | None = None
    class_names: Sequence[str] = ()
    client_names: Sequence[str] = ()
    default_clients: int | None = None
    defaults: Mapping[str, Stored] = dataclasses.field(default_factory=dict)
    checked: bool = True
    target_spread: Sequence[float] | None = None
    class_weights: Sequence[float] | None = None
    own_penalties: Sequence[float] | None = None
    privacy: Json | None = None
    empty_clients: int = 0
    data_hash: str
    test_hash: str | None = None
    anchors_hash: str | None = None
    parts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    algorithm_title: str | None = None
    model_hash: str | None = None
    family_hash: str | None = None
    fingerprint: Sequence[float] | None = None
    keras_model: Json | None = None
    held_out: str = ""
    constant_scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    warnings: Sequence[Notice] = ()
    limit_kernel: str | None = None
    compiled: bool = False
    fast_convolutions: bool = False
    threads_per_operation: int = 1
    device: str = "CPU:0"
    versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    obstacle: str = ""
    mirrors_labels: bool = False
    finds_logits: bool = True

    @property
    def rounds(self) -> int:
        return int(str(self.settings["rounds"]))

    @property
    def title(self) -> str:
        """The algorithm's name in a report."""
        return self.algorithm_title or method_of(str(self.settings["algorithm"])).title

    @property
    def criterion(self) -> Loss:
        """The built-in loss by which its outputs are scored."""
        return scoring_loss(str(self.settings["loss"]), str(self.settings["task"]))

    @property
    def statement(self) -> str:
        """What privacy it guarantees, or no text if it had no budget."""
        return self.privacy["statement"] if self.privacy else ""

    @property
    def needs_its_function(self) -> bool:
        """Whether the model is a user's that only their code can build."""
        return bool(self.model_hash) and not self.keras_model

    @property
    def target_names(self) -> list[str]:
        """Of a regression's outputs: their columns, where those were named."""
        names = [name.strip() for name in str(self.settings.get("label_column") or "").split(",")]
        if len(names) == self.outputs and all(names):
            return names
        return ["target"] if self.outputs == 1 else list(map(str, range(self.outputs or 0)))

    def correction(self, fitted: bool = True) -> Correction | None:
        """That of `--calibration`, if the `fitted` one applies; or else that of class weights."""
        if fitted and isinstance(given := self.settings.get("calibration"), list) and given:
            return Correction.parse(given)
        return Correction.of_weights(self.class_weights) if self.class_weights else None

    @classmethod
    def from_json(cls, path: Path, content: Json) -> Self:
        require_known_format(path, content)
        content = migrate.config(content, path.parent)
        content["warnings"] = [Notice(**warning) for warning in content["warnings"]]
        names = {field.name for field in dataclasses.fields(cls)} - {"settings"}
        facts = {key: value for key, value in content.items() if key in names}
        settings = {k: v for k, v in content.items() if k not in names}
        if missing := {"width", "parameters", "data_hash", "rounds"} - content.keys():
            raise DamagedError(f"{path} is damaged: it has no {min(missing)}.")
        return cls(settings=settings, **facts)

    def to_json(self) -> Json:
        facts = {key: value for key, value in vars(self).items() if key not in _NOT_WRITTEN}
        facts["warnings"] = list(map(dataclasses.asdict, self.warnings))
        return {"format_version": self.format_version, **self.settings, **facts}


def require_known_format(path: Path, content: Json) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so it is not from tff-wide.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format_version {version}, and this tff-wide reads up to "
            f"{FORMAT_VERSION}. Upgrade tff-wide."
        )

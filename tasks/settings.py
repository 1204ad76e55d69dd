"""The settings of the data and of its split among clients."""

import dataclasses

from tff_wide.errors import UserError
from tff_wide.fields import setting
from tff_wide.settings import TrainingSettings

PARTITIONS = ("iid", "dirichlet", "dirichlet_per_client", "class_exclusive", "natural")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSettings(TrainingSettings):
    """Training settings, with the data that they apply to."""

    dataset: str = setting(
        "mnist5k", "mnist5k, a tensorflow-datasets name, a .npz or a .csv.", objects=True
    )
    data_dir: str | None = setting(None, "TFDS's folder. Default: ~/tensorflow_datasets.")
    classes: tuple[str, ...] = setting((), "Keep only these classes, in this order, e.g. 0,1.")
    train_per_class: int | None = setting(None, "Training examples per class.", at_least=1)
    test_per_class: int | None = setting(None, "Test examples per class.", at_least=1)
    input_scaling: str = setting(
        "standardize",
        "Scaling of the inputs, from training statistics only.",
        choices=("standardize", "unit_interval", "unit_norm", "none"),
    )
    standardize_targets: bool = setting(False, "Gives regression targets mean 0 and variance 1.")
    label_column: str | None = setting(
        None, "The .csv column to predict. Default: the one named label, target, class or y."
    )
    client_column: str | None = setting(
        None, "The .csv column of client ids. Default: one named client or client_id, if any."
    )
    ignore_columns: tuple[str, ...] = setting((), "Columns of the .csv that are not inputs.")
    decimal: str | None = setting(
        None, "The .csv's decimal mark, where the file leaves it open.", choices=("point", "comma")
    )
    sequences: bool = setting(False, "Reads a .npz's [N, T, F] inputs as sequences, not images.")
    task: str = setting(
        "auto", "auto decides from the labels.", choices=("auto", "classification", "regression")
    )
    partition: str = setting("iid", "How examples are split among clients.", choices=PARTITIONS)
    alpha: float = setting(0.1, "Dirichlet concentration; lower is less IID.", above=0)
    clients: int | None = setting(
        None, "Number of clients. Default: as many as the data has ids, or else 10.", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.classes) == 1 or len(set(self.classes)) < len(self.classes):
            raise UserError(f"--classes needs two or more different classes, not {self.classes}.")
        if not self.is_table:
            for name in ("label_column", "client_column", "ignore_columns", "decimal"):
                if getattr(self, name):
                    raise UserError(f"--{name} needs a .csv, not --dataset={self.dataset}.")
        if self.clients and (self.clients_per_round or 0) > self.clients:
            raise UserError(
                f"--clients_per_round={self.clients_per_round} is more than the {self.clients} "
                "of --clients."
            )
        if self.task == "regression":
            for name in ("classes", "train_per_class", "test_per_class"):
                if getattr(self, name):
                    raise UserError(f"--{name} needs classes, but the task is regression.")
            if self.loss == "cross_entropy":
                raise UserError("--loss=cross_entropy needs classes, but the task is regression.")
        if self.task == "classification" and self.standardize_targets:
            raise UserError("--standardize_targets needs regression, but the labels are classes.")

    @property
    def is_table(self) -> bool:
        return self.dataset.lower().endswith((".csv", ".tsv"))

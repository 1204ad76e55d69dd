"""The settings of the model and of its training, in parts that functions take one by one."""

import dataclasses
import math
from typing import Self

from tff_wide import authors, model_args
from tff_wide.errors import UserError
from tff_wide.fields import Checked, InMemory, is_own, names, setting
from tff_wide.losses import LOSSES, Loss, scoring_loss
from tff_wide.methods import ALGORITHMS, OPTION_NAMES, Method, method_of

FAMILIES = ("fnn", "cnn", "resnet", "linear")
# All that decides a built-in model's layers.
SHAPING = ("model", "width_factor", "activation", "normalization", "blocks")
MESSAGE = ("message", "message_size")
FEW_CLIENTS = 20  # so many models can each be scored on all test rows


def in_final_stretch(round_: int, rounds: int, protocol: str | None) -> bool:
    """Whether gaps are averaged over a round: a run's last 5%, or the authors' last 100."""
    return round_ > max(rounds - authors.FINAL_ROUNDS, 0) if protocol else 20 * round_ > 19 * rounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(Checked):
    """Which network to build, and how to draw θ⁰."""

    model: str = setting(
        "fnn",
        "fnn, cnn, resnet, linear, or your own as file.py:function or module:function.",
        objects=True,
    )
    model_args: str | None = setting(
        None, "Keyword arguments of your model's function, such as depth:3,dropout:0.1."
    )
    width_factor: int = setting(
        4,
        "The width factor k of Tables 1 to 3. inf is the infinite-width limit, and needs --eta0.",
        at_least=1,
        infinite=True,
    )
    kernel_width_factor: int = setting(
        8, "For inf: the width whose kernel stands in where there is no analytic one.", at_least=1
    )
    kernel_rank: int = setting(4096, "For inf: the most kernel features to keep.", at_least=1)
    activation: str = setting(
        "relu", "Activation of the built-in models.", choices=("relu", "erf", "tanh")
    )
    normalization: str = setting(
        "batch", "Normalization of the ResNet.", choices=("batch", "group", "none")
    )
    blocks: int = setting(1, "Blocks in each group of the ResNet (ψ).", at_least=1, below=1000)
    init: str | None = setting(
        None,
        "Gaussian weights of variance σ_W² over the fan-in, the width n or the fan-out; or "
        "uniform in ±1/√fan-in. Default: fan_in, and your own model keeps its initializers.",
        choices=("fan_in", "uniform", "width", "fan_out"),
    )
    sigma_w: float = setting(1.0, "σ_W of the Gaussian initializations (Eq. 3).", above=0)
    sigma_b: float = setting(0.1, "σ_b of the Gaussian initializations (Eq. 4).", at_least=0)
    dtype: str = setting("float32", "Precision of training.", choices=("float32", "float64"))
    seed: int = setting(0, "Seeds θ⁰, the split and the batches, independently.", at_least=0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model_args", model_args.spell(self.model_args))
        super().__post_init__()
        if self.model_args and self.model in FAMILIES:
            raise UserError(f"--model_args needs a model of your own, not --model={self.model}.")
        module, _, function = self.model.rpartition(":")
        given = isinstance(self.model, InMemory) and callable(self.model.value)
        if not (self.model in FAMILIES or (module and function) or given):
            raise UserError(
                f"--model must be {', '.join(FAMILIES)} or package.module:function, not "
                f"{self.model!r}."
            )

    @property
    def model_arguments(self) -> dict[str, object]:
        """`model_args` as keyword arguments."""
        return model_args.parse(self.model_args)

    @property
    def infinite(self) -> bool:
        return self.width_factor == math.inf and self.model != "linear"

    def at_finite_width(self) -> Self:
        """These settings; in place of inf, the width whose kernel stands in for the limit."""
        width = self.kernel_width_factor if self.infinite else self.width_factor
        return dataclasses.replace(self, width_factor=width)

    @property
    def initialization(self) -> str | None:
        """The initialization in force. None leaves a user's model as its function built it."""
        return self.init or ("fan_in" if self.model in FAMILIES else None)

    @property
    def family(self) -> tuple[object, ...]:
        """The values of `SHAPING`."""
        return tuple(getattr(self, name) for name in SHAPING)

    @property
    def has_analytic_kernel(self) -> bool:
        gaussian = self.initialization != "uniform"
        return self.model == "fnn" and self.activation != "tanh" and gaussian

    def unused(self) -> tuple[str, ...]:
        """The settings that this run does not read."""
        return tuple(self.idle())

    def idle_flags(self) -> list[str]:
        """A sentence for each setting that was changed and that this run does not read."""
        return [
            f"--{name} has no effect {cause}."
            for name, cause in self.idle().items()
            if getattr(self, name) != getattr(type(self), name)
        ]

    def idle(self) -> dict[str, str]:
        """For each setting that this run does not read, the cause."""
        causes: dict[str, str] = {}
        if self.model != "resnet":
            causes |= dict.fromkeys(("normalization", "blocks"), f"on --model={self.model}")
        if self.model not in FAMILIES:
            causes["activation"] = f"on --model={self.model}"
        if self.model == "linear":
            causes |= dict.fromkeys(("width_factor", "activation"), "on --model=linear")
        if self.initialization in (None, "uniform"):
            causes |= dict.fromkeys(("sigma_w", "sigma_b"), "without a Gaussian --init")
        if not self.infinite:
            causes |= dict.fromkeys(("kernel_width_factor", "kernel_rank"), "at a finite width")
        elif self.has_analytic_kernel:
            causes["kernel_width_factor"] = "on a model that has an analytic kernel"
        return causes


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSettings(Checked):
    """What a client's local steps compute, apart from their rate and their number."""

    loss: str | None = setting(
        None,
        "Default: that of a compiled model, or cross_entropy for classes and mse (Eq. 2) for "
        "regression.",
        choices=tuple(LOSSES),
        objects=True,
    )
    batch_size: int = setting(64, "Examples in a step; 0 is the full batch.", at_least=0)
    local_epochs: int | None = setting(
        None,
        "Shuffled passes over a client's data, in place of --local_steps.",
        at_least=1,
        below=10**6,
    )
    client_optimizer: str = setting(
        "sgd", "The clients' optimizer, started afresh in each round.", choices=("sgd", "adam")
    )
    momentum: float = setting(0.0, "β of the clients' SGD.", at_least=0, below=1)
    weight_decay: float = setting(0.0, "Adds λθ to the gradient, after clipping.", at_least=0)
    clip_norm: float | None = setting(None, "Clips the loss gradient to this 2-norm.", above=0)
    augment: bool = setting(False, "Flips training images and crops them after padding by 4.")
    protocol: str | None = setting(
        None,
        "authors follows the code behind the paper's Fig. 1: its fixed splits, test images, "
        "scaling, black padding, and mean of the last 100 rounds.",
        choices=("authors",),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adam and self.momentum:
            raise UserError("--momentum belongs to --client_optimizer=sgd, not to adam.")

    @property
    def adam(self) -> bool:
        return self.client_optimizer == "adam"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmSettings(Checked):
    """What a round does with the clients' steps."""

    algorithm: str = setting(
        "fedavg", "Training algorithm.", choices=tuple(ALGORITHMS), objects=True
    )
    aggregator: str = setting(
        "mean",
        "How the clients' changes become one. median and trimmed_mean go by coordinate, and count "
        "every client alike. The latter drops the highest and the lowest fifth.",
        choices=("mean", "median", "trimmed_mean"),
        objects=True,
    )
    prox_mu: float | None = setting(None, "μ of fedprox. Default: 0.01.", at_least=0)
    server_learning_rate: float | None = setting(
        None, "Server rate of scaffold, fedavgm (default: 1) and fedadam (default: 0.01).", above=0
    )
    server_momentum: float | None = setting(
        None, "β of fedavgm and β₁ of fedadam. Default: 0.9.", at_least=0, below=1
    )
    learning_rate_decay: float = setting(1.0, "γ: round t has the rate ηγ^(t−1).", above=0)
    message: str = setting(
        "weights",
        "What travels each way: all the weights, the largest of their changes, or the change of "
        "the outputs on --anchors.",
        choices=("weights", "top_k", "outputs"),
    )
    message_size: int = setting(
        2000,
        "The most numbers in one such message. An index counts as one.",
        at_least=2,
        below=2**31,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate_decay > 1:
            raise UserError(
                f"--learning_rate_decay must be at most 1, not {self.learning_rate_decay}."
            )
        for name in OPTION_NAMES:
            if getattr(self, name) is not None and name not in self.method.options:
                users = [key for key, method in ALGORITHMS.items() if name in method.options]
                raise UserError(
                    f"--{name} belongs to {', '.join(users)}, not to --algorithm={self.algorithm}."
                )
        if self.compresses and self.method.sums_gradients:
            raise UserError(
                f"--message={self.message} does not suit --algorithm={self.algorithm}, which "
                "sends more than a client's change.",
                "unsuited_message",
            )
        if self.compresses and self.aggregator != "mean":
            raise UserError(
                f"--message={self.message} takes the mean of its messages, so it does not go with "
                f"--aggregator={self.aggregator}.",
                "unsuited_message",
            )

    @property
    def method(self) -> Method:
        """The record of `--algorithm`."""
        return method_of(self.algorithm)

    @property
    def options(self) -> dict[str, float]:
        """The options of the algorithm, with its defaults for those that were not given."""
        given = {name: getattr(self, name) for name in self.method.options}
        return {**self.method.options} | {k: v for k, v in given.items() if v is not None}

    @property
    def compresses(self) -> bool:
        """Whether something smaller than the weights travels."""
        return self.message != "weights" and self.method.federates

    @property
    def sends_outputs(self) -> bool:
        return self.compresses and self.message == "outputs"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(Checked):
    """How fast and how long a run trains, and when it is measured. No graph depends on it."""

    learning_rate: float | None = setting(
        None, "The clients' rate η. Default: 0.1, or 0.001 for adam.", above=0
    )
    eta0: float | None = setting(None, "Use the rate η₀/n instead of --learning_rate.", above=0)
    local_steps: int = setting(5, "Steps of each client in a round (τ).", at_least=1, below=2**31)
    clients_per_round: int | None = setting(
        None, "Clients sampled for each round. Default: all.", at_least=1
    )
    rounds: int = setting(100, "Rounds to train. A larger value extends a run.", at_least=1)
    eval_every: int = setting(10, "Rounds between rows of metrics.csv.", at_least=1)
    final_eval_every: int | None = setting(
        None, "Adds rows this often in the last 5% of rounds, which the gap averages.", at_least=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PersonalSettings(Checked):
    """What follows the last round. It can change without the run being trained again."""

    personalize: str | None = setting(
        None,
        "After the last round, each client trains this part of the model on its own rows: all "
        "of it, its last layer, or that layer's bias. A finished run is not trained again, "
        "and keeps its personal models unless this is none.",
        choices=("none", "all", "head", "bias"),
    )
    personalize_steps: int = setting(
        20, "The plain SGD steps of --personalize.", at_least=1, below=10**6
    )
    personalize_rate: float | None = setting(
        None, "The rate of those steps; an η₀ under --eta0. Default: the run's.", above=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacySettings(Checked):
    """Differential privacy (docs/privacy.md)."""

    epsilon: float | None = setting(
        None, "ε of differential privacy, for the whole run. The noise is set to meet it.", above=0
    )
    delta: float = setting(1e-5, "δ of that budget.", above=0, below=1)
    privacy_unit: str = setting(
        "example",
        "example: each client protects each of its rows, from the server too. client: the server "
        "protects each client as a whole.",
        choices=("example", "client"),
    )
    privacy_clip: float = setting(
        1.0, "The largest norm of an example's gradient, or of a client's change.", above=0
    )
    noise_seed: int | None = setting(
        None,
        "Makes the noise and the sampling repeatable, and so voids the guarantee. Default: a "
        "secret from the operating system; in a sweep, the seed.",
        at_least=0,
    )

    @property
    def protects(self) -> str | None:
        """The unit, if the run adds noise."""
        return self.privacy_unit if self.epsilon else None

    @property
    def has_secret(self) -> bool:
        return bool(self.epsilon) and self.noise_seed is None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EffortSettings(Checked):
    """What a run spends on its way. It makes no other run of it, so it can change on resuming."""

    threads: int | None = setting(
        None,
        "CPU threads. Default: every core, or what the run began with.",
        at_least=1,
        below=4096,
    )
    deterministic: bool = setting(
        True,
        "On a GPU, use only operations that add in a fixed order, so that a run resumes bit for "
        "bit. A few layers have no such gradient.",
    )
    checkpoint_every: int | None = setting(
        None, "Rounds between checkpoints. Default: one every 15 seconds.", at_least=1
    )
    score_local_models: bool | None = setting(
        None,
        "Scores each client's local model on all test rows, as --gap_of=local needs. Default: "
        f"under --protocol, and where a round has at most {FEW_CLIENTS} clients.",
    )


PERSONAL = names(PersonalSettings)
# Those that would change what is solved for, and those that only say how descent gets there.
_OF_DESCENT = ("aggregator", "message", "clients_per_round", "clip_norm", "augment", "runtime")
_OF_STEPS = (
    *("batch_size", "local_epochs", "client_optimizer", "momentum", "learning_rate_decay"),
    *names(Schedule),
    *PERSONAL[1:],
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSettings(
    EffortSettings,
    PrivacySettings,
    PersonalSettings,
    Schedule,
    AlgorithmSettings,
    StepSettings,
    ModelSettings,
):
    """All parts of training, with the rules that join them. `part()` gives one of them."""

    runtime: str = setting(
        "graph",
        "graph runs in this process. native is TFF's executor, whose worker listens on all "
        "network interfaces.",
        choices=("graph", "native"),
    )
    solver: str = setting(
        "descent",
        "newton solves --model=linear or --width_factor=inf from the clients' sums, with no rate.",
        choices=("descent", "newton"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, cause in self.voids_privacy().items() if self.epsilon else ():
            value = ",".join(v) if isinstance(v := getattr(self, name), tuple) else v
            raise UserError(
                f"--epsilon does not go with --{name}={value}, {cause}.", "voids_privacy"
            )
        if self.solves:
            self._require_solvable()
            return
        if self.learning_rate is not None and self.eta0 is not None:
            raise UserError("--learning_rate and --eta0 both set the rate. Give one of them.")
        if self.local_epochs and self.local_steps != Schedule.local_steps:
            raise UserError("--local_epochs and --local_steps both set a round's length. Give one.")
        if self.adam and self.method.sums_gradients:
            raise UserError(
                f"--client_optimizer=adam does not suit --algorithm={self.algorithm}, which needs "
                "a client's change to be a sum of its gradients."
            )
        if self.infinite and (reason := self.obstacle_to_limit()):
            raise UserError(f"--width_factor=inf cannot be trained: {reason}.", "no_limit")
        if self.infinite and not self.eta0:
            raise UserError(
                "--width_factor=inf needs --eta0 in place of --learning_rate: its rate is η₀/n."
            )
        if self.method.pools and self.clients_per_round is not None:
            raise UserError(f"--clients_per_round does not apply to --algorithm={self.algorithm}.")

    def voids_privacy(self) -> dict[str, str]:
        """The settings with which no guarantee would hold, and why."""
        causes = {"solver": "whose sums get no noise"} if self.solves else {}
        causes |= {"width_factor": "whose landmarks are training rows"} if self.infinite else {}
        if self.privacy_unit == "client":
            unknown = {
                "algorithm": self.method.sums_gradients or not self.method.federates,
                "aggregator": self.aggregator != "mean",
                "message": self.compresses,
            }
            reason = "as --privacy_unit=client needs a plain mean of the clients' changes"
            causes |= {name: reason for name, applies in unknown.items() if applies}
        return causes

    def _require_solvable(self) -> None:
        if not (self.model == "linear" or (self.infinite and self.has_analytic_kernel)):
            raise UserError(
                "--solver=newton needs --model=linear, or --width_factor=inf with the built-in "
                "fnn, Gaussian weights and relu or erf."
            )
        flags = {name: getattr(self, name) != getattr(type(self), name) for name in _OF_DESCENT}
        flags |= {
            "algorithm": self.algorithm not in ("fedavg", "centralized", "local"),
            "loss": is_own(self.loss),
            "init": self.infinite and self.init == "fan_out",
            "personalize": self.infinite and self.personalize == "head",
            "probes": bool(vars(self).get("probes")),
        }
        if causes := [f"--{name}={getattr(self, name)}" for name in flags if flags[name]]:
            raise UserError(f"--solver=newton does not go with {' or '.join(causes)}.")

    @property
    def solves(self) -> bool:
        return self.solver == "newton"

    @property
    def criterion(self) -> Loss:
        """The built-in loss that scores the run: `--loss`, or the task's under a user's own."""
        return scoring_loss(self.loss, getattr(self, "task", "auto"))

    @property
    def own_parts(self) -> dict[str, tuple[str, ...]]:
        """By flag, the user's code that the run uses. The model and the data are told apart."""
        parts, unused = {}, self.unused()
        for field in dataclasses.fields(self):
            if field.metadata["choices"] and field.name not in unused:
                value = getattr(self, field.name)
                parts[field.name] = tuple(
                    filter(is_own, value if type(value) is tuple else [value])
                )
        return {flag: references for flag, references in parts.items() if references}

    def rate(self, width: int) -> float:
        """The clients' rate η in round 1, for a network of width n."""
        if self.eta0:
            return self.eta0 / width
        return self.learning_rate or (0.001 if self.adam else 0.1)

    @property
    def personalizes(self) -> bool:
        """Whether the run ends with a personal model for each client."""
        return self.personalize not in (None, "none") and not self.method.isolates

    def personal_rate(self, width: int) -> float:
        """The rate η of the personal steps, for a network of width n."""
        if self.personalize_rate is None:
            return self.rate(width)
        return self.personalize_rate / (width if self.eta0 else 1)

    def obstacle_to_limit(self) -> str | None:
        """Why these settings have no infinite-width limit, whatever their own width."""
        flags = {
            "clip_norm": self.clip_norm,
            "epsilon": self.epsilon,
            "client_optimizer": self.adam,
            "algorithm": not self.method.linear,
            "aggregator": self.aggregator != "mean" and self.method.federates,
            "augment": self.augment,
            "message": self.compresses,
            "init": self.init == "fan_out",
            "normalization": self.model == "resnet" and self.normalization == "batch",
            "personalize": self.personalizes and self.personalize != "all",
        }
        causes = [f"--{name}={getattr(self, name)}" for name, applies in flags.items() if applies]
        return f"there is no infinite-width limit with {' and '.join(causes)}" if causes else None

    def idle(self) -> dict[str, str]:
        causes = super().idle()
        if self.local_epochs:
            causes["local_steps"] = "under --local_epochs"
        if not self.method.federates:
            baseline = f"under --algorithm={self.algorithm}"
            causes |= dict.fromkeys((*MESSAGE, "aggregator"), baseline)
        elif not self.compresses:
            causes["message_size"] = "under --message=weights"
        if self.method.isolates:
            causes |= dict.fromkeys(PERSONAL, f"under --algorithm={self.algorithm}")
        elif not self.personalizes:
            causes |= dict.fromkeys(PERSONAL[1:], "without --personalize")
        if not self.epsilon:
            causes |= dict.fromkeys(names(PrivacySettings)[1:], "without --epsilon")
        if self.solves:
            causes |= dict.fromkeys((*_OF_STEPS, "kernel_rank"), "under --solver=newton")
        if self.infinite:
            vanishing = "at --width_factor=inf, where it vanishes with the rate η₀/n"
            causes |= dict.fromkeys(("weight_decay", "prox_mu"), vanishing)
        return causes

    def scores_local_models(self, clients: int) -> bool:
        """Whether each of so many clients' models is scored on all test rows."""
        if self.score_local_models is None:
            return bool(self.protocol) or clients <= FEW_CLIENTS
        return self.score_local_models

    def evaluates(self, round_: int) -> bool:
        """Whether metrics.csv has a row for this round."""
        periods = [self.eval_every]
        if self.final_eval_every and in_final_stretch(round_, self.rounds, self.protocol):
            periods.append(self.final_eval_every)
        return round_ == self.rounds or any(round_ % period == 0 for period in periods)

"""The paper's experiments as sweeps: `paper` in full, and `quick` on the embedded digits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from analysis.sweeps.grid import Grid


class Part(NamedTuple):
    """One sweep of an experiment.

    `predict` adds the kernel's curves to its FedAvg runs, and `limit` adds infinite width. With
    `without_privacy`, the grid runs again with no budget and at these rates, and as both search
    for a rate, some of their runs may diverge.
    """

    settings: Mapping[str, Any]
    grid: Grid
    seeds: int = 1
    predict: bool = False
    limit: bool = False
    without_privacy: tuple[float, ...] = ()


def _widths(*factors: int, against: str = "") -> dict[str, Any]:
    return {"width_factor": factors} | ({"partition": ("iid", against)} if against else {})


# Figs. 1 and 2. The paper records no η₀; each family's gives k = 1 the rate 0.1 of Fig. 1.
_SGD = {"weight_decay": 5e-4, "clip_norm": 60}
_FIG1 = _SGD | {"init": "uniform", "learning_rate": 0.1}
_FIG2_FNN, _FIG2_CNN = _SGD | {"eta0": 0.8}, _SGD | {"eta0": 0.6}
_MNIST = {"model": "fnn", "dataset": "mnist"}
_CIFAR = {"dataset": "cifar10", "augment": True}
_LONG = {"rounds": 10_000, "eval_every": 250, "final_eval_every": 50}
_AUTHORS = {
    "protocol": "authors",
    "weight_decay": 1e-4,
    "test_per_class": 100,
    "final_eval_every": 1,
}

# Figs. 3 to 5: two classes under full-batch MSE, as the theorems assume.
MINI_MNIST = {
    "classes": "0,1",
    "train_per_class": 50,
    "test_per_class": 10,
    "input_scaling": "unit_norm",
    "partition": "class_exclusive",
    "loss": "mse",
    "batch_size": 0,
    "eta0": 1.0,
    "sigma_w": 1.5,
}
_MINI_CIFAR = MINI_MNIST | {"dataset": "cifar10", "train_per_class": 250, "test_per_class": 50}
_FIG3 = MINI_MNIST | {"dataset": "mnist", "rounds": 500}
# In float32, rounding is most of a wide network's distance from centralized GD.
_FIG5 = {"eta0": 0.1, "rounds": 100, "eval_every": 5, "dtype": "float64"}
_TWINS = {"algorithm": ("fedavg", "centralized")}
_PROBED = {"probes": "ntk,linearization", "eval_every": 5}

# Not in the paper. The validation rows choose the rates, and stand in for public data.
_SENT = {"partition": "dirichlet", "validation_fraction": 1 / 6}
_MESSAGES = {"message": ("weights", "top_k", "outputs"), "anchors": ("noise", "validation")}

# The control keeps the clients' sizes, on which their noise depends.
_PRIVATE = _SENT | {"validation_fraction": 0.1, "input_scaling": "pixels"}
_BUDGETS = {"epsilon": (1, 4), "shuffle_clients": (False, True)}

PRESETS: dict[str, dict[str, dict[str, Part]]] = {
    "demo": {
        "quick": {
            "digits": Part(_FIG1 | {"rounds": 200}, _widths(1, 16, against="dirichlet"), 3),
            "theory": Part(
                MINI_MNIST | {"rounds": 60, "eval_every": 2}, _widths(8, 64) | _TWINS, predict=True
            ),
        }
    },
    "width_vs_heterogeneity": {
        "quick": {
            "fnn": Part(_FIG1 | {"rounds": 200}, _widths(1, 2, 4, 16, against="dirichlet"), 3)
        },
        "paper": {
            "fnn": Part(
                _FIG1 | _MNIST | {"rounds": 2000, "eval_every": 100, "final_eval_every": 10},
                _widths(1, 2, 4, 16, against="dirichlet"),
                3,
            ),
            "cnn": Part(
                _FIG1 | _CIFAR | _LONG | {"model": "cnn"},
                _widths(1, 2, 8, 32, against="dirichlet"),
                3,
            ),
            "resnet": Part(
                _FIG1 | _CIFAR | _LONG | {"model": "resnet"},
                _widths(1, 2, 4, 16, against="dirichlet"),
                3,
            ),
        },
        "authors": {
            "fnn": Part(
                _FIG1 | _MNIST | {"rounds": 2000, "eval_every": 50} | _AUTHORS,
                _widths(1, 2, 4, 16, against="dirichlet"),
                3,
            ),
            "cnn": Part(
                _FIG1 | _CIFAR | _LONG | {"model": "cnn"} | _AUTHORS,
                _widths(1, 2, 8, 32, against="dirichlet"),
            ),
        },
    },
    "scaled_learning_rate": {
        "quick": {
            "fnn": Part(
                _FIG2_FNN | {"rounds": 300}, _widths(1, 32, against="dirichlet"), 2, limit=True
            )
        },
        "paper": {
            "fnn": Part(
                _FIG2_FNN | _MNIST | _LONG, _widths(1, 32, against="dirichlet"), 3, limit=True
            ),
            "cnn": Part(
                _FIG2_CNN
                | _CIFAR
                | {"model": "cnn", "rounds": 100_000, "eval_every": 2500, "final_eval_every": 500},
                _widths(1, 32, against="dirichlet"),
                3,
            ),
        },
    },
    "lazy_training": {
        "quick": {
            "fnn": Part(MINI_MNIST | {"probes": "ntk", "eval_every": 5}, _widths(16, 32, 64, 128))
        },
        "paper": {"fnn": Part(_FIG3 | {"probes": "ntk"}, _widths(16, 32, 64, 128, 256))},
    },
    "linearization": {
        "quick": {
            "fnn": Part(MINI_MNIST | {"probes": "linearization", "eval_every": 5}, _widths(16, 128))
        },
        "paper": {"fnn": Part(_FIG3 | {"probes": "linearization"}, _widths(16, 512))},
    },
    "fedavg_vs_centralized": {
        "quick": {
            "fnn": Part(
                MINI_MNIST | _FIG5,
                _widths(1, 8, 64) | {"local_steps": (2, 5)} | _TWINS,
                predict=True,
            )
        },
        "paper": {
            "fnn": Part(
                _MINI_CIFAR | _FIG5,
                _widths(1, 16, 512) | {"local_steps": (2, 5)} | _TWINS,
                predict=True,
            )
        },
    },
    "width_vs_bytes": {
        "quick": {"fnn": Part(_SENT | {"rounds": 100}, _widths(1, 16) | _MESSAGES)},
        "paper": {
            "fnn": Part(
                _SENT | _MNIST | {"rounds": 200, "eval_every": 20, "final_eval_every": 5},
                _widths(1, 16, 64) | _MESSAGES | {"learning_rate": (0.03, 0.1, 0.3)},
            )
        },
    },
    "width_vs_privacy": {
        "quick": {
            "fnn": Part(
                _PRIVATE | {"rounds": 20, "eval_every": 5},
                _widths(1, 4) | _BUDGETS | {"learning_rate": (0.1, 0.3, 1)},
                without_privacy=(0.1, 0.3),
            )
        },
        "paper": {
            "fnn": Part(
                _PRIVATE | _MNIST | {"rounds": 50, "batch_size": 256, "eval_every": 25},
                _widths(1, 4, 16, 64) | _BUDGETS | {"learning_rate": (0.5, 1, 2, 4, 8)},
                3,
                without_privacy=(0.1, 0.2, 0.4, 0.8),
            )
        },
    },
    "scaling_laws": {
        "quick": {
            "fnn": Part(
                MINI_MNIST | _PROBED | {"rounds": 40},
                _widths(8, 16, 32, 64, against="class_exclusive"),
                3,
            )
        },
        "paper": {
            "fnn": Part(
                _FIG3 | _PROBED | {"rounds": 100},
                _widths(16, 32, 64, 128, 256, against="class_exclusive"),
                5,
            )
        },
    },
}

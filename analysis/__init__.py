"""The public API of tff-wide (docs/api.md). Each name is imported when it is first used."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from analysis.experiment import Experiment as Experiment
    from analysis.handover.model import load_model as load_model
    from analysis.reporting.advice import recommend_width as recommend_width
    from analysis.reporting.page import report as report
    from analysis.results.load import load_sweep as load_sweep
    from analysis.runs.predict import kernel as kernel
    from analysis.runs.predict import predict as predict
    from analysis.runs.train import train as train
    from analysis.settings import Settings as Settings
    from analysis.studies.study import study as study
    from analysis.sweeps.sweep import sweep as sweep
    from analysis.theory.dynamics import LinearDynamics as LinearDynamics
    from tff_wide.algorithms import Aggregator as Aggregator
    from tff_wide.algorithms import Algorithm as Algorithm
    from tff_wide.algorithms import ClientTransform as ClientTransform
    from tff_wide.algorithms import ServerOptimizer as ServerOptimizer
    from tff_wide.errors import DivergedError as DivergedError
    from tff_wide.errors import UserError as UserError
    from tff_wide.federated.robust import sort_clients as sort_clients
    from tff_wide.runtimes.context import context as context

_HOMES = {
    "Settings": "analysis.settings",
    "study": "analysis.studies.study",
    "train": "analysis.runs.train",
    "sweep": "analysis.sweeps.sweep",
    "load_model": "analysis.handover.model",
    "load_sweep": "analysis.results.load",
    "report": "analysis.reporting.page",
    "recommend_width": "analysis.reporting.advice",
    "kernel": "analysis.runs.predict",
    "predict": "analysis.runs.predict",
    "Experiment": "analysis.experiment",
    "context": "tff_wide.runtimes.context",
    "sort_clients": "tff_wide.federated.robust",
    "LinearDynamics": "analysis.theory.dynamics",
    **dict.fromkeys(
        ("Algorithm", "ClientTransform", "Aggregator", "ServerOptimizer"), "tff_wide.algorithms"
    ),
    "UserError": "tff_wide.errors",
    "DivergedError": "tff_wide.errors",
}
__all__ = list(_HOMES)


def _require_own_package(name: str) -> None:
    """A user's file of the same name, beside their script, comes first on Python's path."""
    spec = importlib.util.find_spec(name)
    if spec and spec.origin and Path(spec.origin).parents[1] != Path(__file__).parents[1]:
        raise ImportError(
            f"{spec.origin} hides tff-wide's own package {name!r}. Rename it, or start Python "
            "with -P."
        )


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


_require_own_package("tasks")

"""The public API of tff-wide (docs/api.md). Each name is imported when it is first used."""

import importlib
from typing import Any

_HOMES = {
    "Settings": "analysis.settings",
    "train": "analysis.runs.training",
    "sweep": "analysis.runs.sweeps",
    "load_sweep": "analysis.results.loading",
    "report": "analysis.reporting.page",
    "recommend_width": "analysis.results.advice",
    "kernel": "analysis.runs.predictions",
    "predict": "analysis.runs.predictions",
    "Experiment": "analysis.experiment",
    "LinearDynamics": "analysis.theory.dynamics",
    "UserError": "tff_wide.errors",
    "DivergedError": "tff_wide.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

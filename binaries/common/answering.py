"""What `study`, `demo` and `report` share: the flags of a question, and printing its answer."""

import time
from typing import TYPE_CHECKING

import psutil
from absl import flags

from binaries.common import cli, sweeping
from tff_wide.metrics import METRICS

if TYPE_CHECKING:
    from analysis.studies.request import Given
    from analysis.studies.study import Options


def question_flags(values: flags.FlagValues, max_gap: float | None = None) -> None:
    """The flags that say what is asked. `max_gap` is that flag's default."""
    text = "Name the smallest width whose gap is under this; 0.01 is one point."
    flags.DEFINE_float("max_gap", max_gap, text, flag_values=values)
    text = "Whose gap --max_gap bounds: aggregate, local or last_client."
    flags.DEFINE_string("gap_of", "aggregate", text, values)
    text = f"The score: {', '.join(METRICS)}. Default: accuracy, or the loss for regression."
    flags.DEFINE_string("metric", None, text, values)


def study_flags(*, max_gap: float, minutes: float) -> cli.Define:
    """The flags of a study, with these defaults."""

    def define(values: flags.FlagValues) -> None:
        question_flags(values, max_gap)
        text = "The time for the study. Started again, it goes on from where it was."
        flags.DEFINE_float("minutes", minutes, text, flag_values=values)

    return define


def study_arguments(values: flags.FlagValues) -> tuple["Given", "Options"]:
    """What the flags ask of a study. A flag fixes its setting, even at the default value."""
    from analysis.studies.request import DECIDED, Given
    from analysis.studies.study import Options
    from analysis.sweeps import from_flags

    settings, grid = cli.given_settings(values), sweeping.grid(values)
    grid |= {name: [settings.pop(name)] for name in sorted(DECIDED & settings.keys())}
    others = {name: axis for name, axis in grid.items() if name != "width_factor"}
    sweep = from_flags.make_sweep(settings, cli.output_dir(values), others, 1)
    asked = values.max_gap, values.minutes, values.metric, values.gap_of
    began = time.monotonic() - (time.time() - psutil.Process().create_time())
    options = Options(*asked, values.workers, values.scheduler, progress=True, began=began)
    return Given(sweep.settings, {**sweep.grid, **grid}, values.seeds), options

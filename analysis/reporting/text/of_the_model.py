"""What a report says of the model that it hands over."""

from collections.abc import Sequence

from analysis.inference.conclusions import Conclusions
from analysis.inference.reliability import Rates, Reliability
from analysis.reporting.text.phrases import Units
from analysis.results.load import Run

_PERCENT = "{:.1%}".format
_REPEATABLE = (
    "Runs with repeatable noise, such as a sweep's, have no privacy guarantee. They only measure "
    "what a budget would cost."
)


def calibration(found: Reliability | None) -> str:
    """In one sentence."""
    if not found:
        return ""

    def slope(rates: Rates) -> str:
        return f"{rates.slope:.2f}"

    predicted, observed = map(_PERCENT, found.delivered[:2])
    text = f"its first choice a probability of {predicted} on average, and was right in {observed}"
    if found.label is not None:
        text = f"{found.label!r} a probability of {predicted} on average, and {observed} had it"
    text = f"On {found.rows:,} held-out rows the model gave {text}, with a calibration slope of "
    text += f"{slope(found.delivered)} (1 is right, and less is too sure)"
    if not found.corrected:
        return f"{text}."
    why = "fitted on other rows" if found.fitted else "as the run's settings ask"
    before = f"{_PERCENT(found.raw.predicted)} and {slope(found.raw)}"
    return f"{text}; that is after a correction {why}, without which they are {before}."


def fit(answer: Conclusions) -> str:
    """Which rows the model that is handed over has seen, and which its scores come from."""
    if not (chosen := answer.recommended):
        return ""
    if not (final := chosen.arm.final):
        waits = answer.problem.stored and not answer.problem.complete
        if not answer.delivered:
            return (
                "Its runs so far have no privacy guarantee. Only a complete study's last fit has."
            )
        later = " A complete study fits it again on all rows." * bool(waits)
        return f"This is the first of its runs, which held some rows out.{later}"
    fits = sum(path.is_dir() for path in final.path.parent.glob("*")) * bool(final.config.privacy)
    spent = f"This study's folder holds {fits} such fits. Their budgets add up if several are used."
    spent *= fits > 1
    rows = f"all {final.config.train_examples:,} rows"
    rows += " outside the test set" * bool(final.config.test_examples)
    return (
        f"The recommended model has been fitted again on {rows}. The scores are those of held-out "
        f"rows, from the runs before that. {final.config.statement} {spent}"
    ).strip()


def cost_of_privacy(answer: Conclusions) -> str:
    if not (plain := answer.without_privacy):
        return ""
    units = Units.of(answer.question)
    return (
        f"Privacy costs {units.interval(units.gain(plain.gain))}: with no budget, and at its own "
        f"rate, the same choice has a test {units.metric.title} of {units.score(plain.score)}."
    )


def privacy_of(runs: Sequence[Run]) -> list[str]:
    """What some runs guarantee. Among several, each guarantee names its run."""
    private = [run for run in runs if run.config.privacy]
    if len(runs) == 1:
        return [run.config.statement for run in private]
    secret = [run for run in private if run.settings["noise_seed"] is None]
    said = [f"{run.name}: {run.config.statement}" for run in secret]
    return said + [_REPEATABLE] * (len(secret) < len(private))

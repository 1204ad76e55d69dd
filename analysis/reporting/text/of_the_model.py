"""What a report says of the model that it hands over."""

from analysis.inference.conclusions import Conclusions
from analysis.inference.reliability import Rates, Reliability

_PERCENT = "{:.1%}".format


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
        later = " A complete study fits it again on all rows." * bool(waits)
        return f"This is the first of its runs, which held some rows out.{later}"
    rows = f"all {final.config.train_examples:,} rows"
    rows += " outside the test set" * bool(final.config.test_examples)
    return (
        f"The recommended model has been fitted again on {rows}. The scores are those of held-out "
        "rows, from the runs before that."
    )

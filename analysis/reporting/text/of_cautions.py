"""A sentence for each thing that may weaken an answer, or that a study left undone."""

from collections.abc import Iterator

from analysis.inference import test_noise
from analysis.inference.conclusions import Caution, Conclusions
from analysis.reporting.text.of_options import named
from analysis.reporting.text.phrases import Units, duration, factors, joined, name
from tasks.wording import counted

BETTER_METRICS = "--metric=auc, average_precision or balanced_accuracy"
MIRRORED = (
    "These numbers rest on folds or other held-out rows that were balanced over client and label "
    "at once. That flatters personal models and each client alone: their gains may be too high, or "
    "not exist."
)
_MOST_WARNINGS = 3
_RULED_OUT = {
    "algorithm": "Other algorithms",
    "aggregator": "SCAFFOLD and smaller messages",
    "message": "Other messages",
    "personalize": "Personal models",
}
_OF_WIDTHS = {
    Caution.STILL_IMPROVING: "At {at} the score was still improving after {rounds} rounds, so the "
    "gap may only be a delay.",
    Caution.OVERFITTING: "At {at} the test score was better earlier in training, which is a sign "
    "of overfitting.",
    Caution.RATE_NOT_SEARCHED: "The learning rate was not searched at {at}, and another rate can "
    "change the answer.",
    Caution.RATE_AT_EDGE: "At {at} the chosen learning rate is the lowest or highest tried, so a "
    "better one may lie beyond.",
    Caution.SMALL_TEST_SET: "The test set is small for this bound: its {rows} alone leave the gap "
    "uncertain by about {finest}.",
}


def cautions(answer: Conclusions) -> Iterator[str]:
    """The gravest come first. That a study is unfinished is its headline, and not among these."""
    units, base, verdict = Units.of(answer.question), answer.base, answer.verdict
    if Caution.MIRRORED_LABELS in answer.cautions:
        yield MIRRORED
    if base and Caution.CLIENT_HARMED in answer.cautions:
        worst = min(answer.harmed, key=lambda client: client.gain.value)
        yield (
            f"{name(base.arm)} is clearly worse than training alone for "
            f"{counted(len(answer.harmed), 'client')}{named(answer.harmed)}. At the client "
            f"{worst.name!r} it scores {units.score(worst.score)}, against "
            f"{units.score(worst.alone)} alone."
        )
    if base and answer.better_widths:
        both = base, max(answer.better_widths, key=lambda option: option.gain.value)
        scores = (f"{factors([o.arm.width_factor])} scores {units.score(o.score)}" for o in both)
        yield f"A small gap is not a good score: {', and '.join(scores)}."
    if others := [f"{units.interval(gap)} of {m.title}" for m, gap in answer.other_gaps.items()]:
        yield f"Another score's gap is clearly over the bound: it is {joined(others)}."
    if Caution.RARE_LABEL in answer.cautions and (counts := answer.class_counts) is not None:
        yield (
            f"One class has {counts.max() / counts.sum():.0%} of the rows, so accuracy hardly sees "
            f"the others, and its gap can be small while theirs is large."
        )
    if warnings := [warning.text for warning in answer.problem.warnings]:
        rest = len(warnings) - _MOST_WARNINGS
        more = [f"The report lists {counted(rest, 'more warning')}."] if rest > 0 else []
        yield " ".join(["The data may mislead.", *warnings[:_MOST_WARNINGS], *more])
    for caution, text in reversed(_OF_WIDTHS.items()):
        if gaps := answer.cautions.get(caution):
            yield text.format(
                at=factors(gap.width_factor for gap in gaps),
                rounds=gaps[0].runs[0].config.rounds,
                rows=counted(test_noise.count_rows(gaps[0].runs), "test row"),
                finest=units.amount(verdict.resolution(gaps[0])),
            )
    if diverged := [gap.width_factor for gap in verdict.gaps if gap.diverged]:
        yield f"Training diverged for some seeds at {factors(diverged)}."


def unfinished(answer: Conclusions) -> str:
    """The headline of a study that has runs left, or nothing."""
    stored, text = answer.problem.stored, "This study is unfinished, so its answer may change."
    if stored is None or stored.complete:
        return ""
    if stored.failures:
        cell, why = next(iter(stored.failures.items()))
        count = counted(len(stored.failures), "run")
        return f"{text} {count} crashed twice, and nothing is decided from a crash. {cell}: {why}"
    if not stored.minutes_left:
        return text
    least, most = map(duration, stored.minutes_left)
    rest = f"about {least}" if least == most else f"at least {least} and at most about {most}"
    return f"{text} On this machine the rest takes {rest}."


def left_out(answer: Conclusions) -> Iterator[str]:
    """What a study did not try, and why."""
    if not (stored := answer.problem.stored):
        return
    yield from stored.notes
    for flag in dict.fromkeys(stored.skipped.values()):
        yield (
            "The test rows are of clients that no training row has, so no model of a client's own "
            "was tried."
            if flag == "group_column"
            else f"{_RULED_OUT.get(flag, 'Fewer local steps')} were not tried, since --{flag} was "
            f"given. --grid={flag}=... compares several."
        )
    if stored.no_limit:
        yield f"Infinite width was skipped: {stored.no_limit.rstrip('.')}."

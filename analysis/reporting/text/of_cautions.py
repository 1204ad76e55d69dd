"""A sentence for each thing that may weaken an answer."""

from collections.abc import Callable, Sequence

import numpy as np

from analysis.inference import test_noise
from analysis.inference.conclusions import Caution, Conclusions
from analysis.inference.gaps import Gap
from analysis.reporting.text import of_clients, phrases
from tasks.wording import counted
from tff_wide import metrics

BETTER_METRICS = "--metric=auc, average_precision or balanced_accuracy"
MIRRORED = (
    "These numbers rest on folds or other held-out rows that an earlier version balanced over "
    "client and label at once. That flatters personal models and each client alone: their gains "
    "may be too high, or not exist."
)
_FEW_ROWS = 30

_MOST_WARNINGS = 3


def cautions(found: Conclusions) -> list[str]:
    """That a study is unfinished is its headline, and is not among these."""
    said = [
        _SENTENCES[caution](found, gaps)
        for caution, gaps in reversed(found.cautions.items())
        if caution in _SENTENCES
    ]
    if diverged := [gap for gap in found.verdict.gaps if gap.diverged]:
        said.append(f"Training diverged for some seeds at {_at(diverged)}.")
    return said + _rarest(found)


def _at(gaps: Sequence[Gap]) -> str:
    return phrases.factors(gap.width_factor for gap in gaps)


def _data_warning(found: Conclusions, _: object) -> str:
    first, others = found.setting.warnings[:_MOST_WARNINGS], found.setting.warnings[_MOST_WARNINGS:]
    more = f" The report lists {counted(len(others), 'more warning')}." if others else ""
    return f"The data may mislead. {' '.join(first)}{more}"


def _small_test_set(found: Conclusions, gaps: Sequence[Gap]) -> str:
    rows = counted(test_noise.count_rows(gaps[0].runs), "test row")
    finest = phrases.amount(found.verdict.resolution(gaps[0]), found.question)
    return (
        f"The test set is small for this bound: its {rows} alone leave the gap uncertain by about "
        f"{finest}."
    )


def _rare_label(found: Conclusions, _: object) -> str:
    counts = np.asarray(found.class_counts)
    return (
        f"One class has {counts.max() / counts.sum():.0%} of the rows, so accuracy hardly sees the "
        f"others, and its gap can be small while theirs is large. Judge by {BETTER_METRICS}."
    )


def _metrics_disagree(found: Conclusions, _: object) -> str:
    gaps = [
        f"{phrases.number(gap.value, found.question)} {metric.gap_unit}"
        f"{phrases.span(gap, found.question)} of {metric.title}"
        for metric, gap in found.other_gaps.items()
    ]
    return f"Another score's gap is clearly over the bound: it is {phrases.joined(gaps)}."


def _wider_scores_better(found: Conclusions, _: object) -> str:
    best, base = max(found.better_widths, key=lambda option: option.gain.value), found.base
    assert base
    named, wider = (phrases.factors([option.arm.width_factor]) for option in (base, best))
    low, high = (phrases.score(option.score, found.question.metric) for option in (base, best))
    return f"A small gap is not a good score: {named} scores {low}, and {wider} scores {high}."


def _client_harmed(found: Conclusions, _: object) -> str:
    harmed = [client for client in found.clients if client.gain.high < 0]
    worst, metric = min(harmed, key=lambda client: client.gain.value), found.question.metric
    assert found.base
    return (
        f"{phrases.name(found.base.arm)} is clearly worse than training alone for "
        f"{counted(len(harmed), 'client')}{of_clients.named(harmed)}. At the client {worst.name!r} "
        f"it scores {phrases.score(worst.score, metric)}, against "
        f"{phrases.score(worst.alone, metric)} alone."
    )


def _rarest(found: Conclusions) -> list[str]:
    """Accuracy hardly feels a rare class, and every other score of classes rests on its rows."""
    focus, metric = found.verdict.focus, found.question.metric
    by_fold = {run.replicate.fold: run.outputs() for run in (focus.runs if focus else [])}
    held = [outputs.targets for outputs in by_fold.values() if outputs]
    if not (focus and held) or metric is metrics.ACCURACY or "regression" in metric.tasks:
        return []
    counts = np.bincount(metrics.class_of(np.concatenate(held)))
    rarest = int(np.where(counts > 0, counts, counts.max()).argmin())
    name, rows = focus.runs[0].config.class_names[rarest], counted(int(counts[rarest]), "test row")
    return [f"The rarest class, {name!r}, has only {rows}."] if counts[rarest] < _FEW_ROWS else []


_SENTENCES: dict[Caution, Callable[[Conclusions, Sequence[Gap]], str]] = {
    Caution.STILL_IMPROVING: lambda _, gaps: (
        f"At {_at(gaps)} the score was still improving after "
        f"{gaps[0].runs[0].settings['rounds']} rounds, so the gap may only be a delay."
    ),
    Caution.OVERFITTING: lambda _, gaps: (
        f"At {_at(gaps)} the test score was better earlier in training, which is a sign of "
        "overfitting."
    ),
    Caution.RATE_NOT_SEARCHED: lambda _, gaps: (
        f"The learning rate was not searched at {_at(gaps)}, and another rate can change the "
        "answer."
    ),
    Caution.RATE_AT_EDGE: lambda _, gaps: (
        f"At {_at(gaps)} the chosen learning rate is the lowest or highest tried, so a better one "
        "may lie beyond."
    ),
    Caution.SMALL_TEST_SET: _small_test_set,
    Caution.DATA_WARNING: _data_warning,
    Caution.RARE_LABEL: _rare_label,
    Caution.METRICS_DISAGREE: _metrics_disagree,
    Caution.WIDER_SCORES_BETTER: _wider_scores_better,
    Caution.CLIENT_HARMED: _client_harmed,
    Caution.MIRRORED_LABELS: lambda *_: MIRRORED,
}

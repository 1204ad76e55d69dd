"""An answer as a colleague reads it: three sentences, the cautions, and what remains."""

import math
import re
from pathlib import PurePath

from analysis.inference import verdict
from analysis.inference.alternatives import lead
from analysis.inference.assessment import Assessment, Caution, mean_cost, mean_score
from analysis.inference.intervals import Interval
from analysis.reporting.advice import Answer
from analysis.reporting.text import findings, phrases
from analysis.reporting.text.phrases import factors, gap_text, listed
from analysis.results.study_file import Role
from tasks.wording import counted

_NAMES = {
    "mnist5k": "5,000 MNIST digits",
    "fnn": "fully connected network",
    "cnn": "convolutional network",
    "resnet": "residual network",
}


def subject(answer: Answer) -> str:
    """What the answer is about: the data, the model and the clients."""
    comparison = answer.assessment.comparison
    run = next((run for arm in comparison.arms for run in arm.splits), None)
    if run is None:
        return comparison.setting
    data, model = (PurePath(run.settings[name]).name for name in ("dataset", "model"))
    setting = re.sub("natural$", "split as in the data", comparison.setting)
    clients = f" · {counted(run.settings['clients'], 'client')}" if run.settings["clients"] else ""
    return f"{_NAMES.get(data, data)} · {_NAMES.get(model, model)}{clients} · {setting}"


def headline(answer: Answer) -> list[str]:
    """The verdict, what width does to the gap, and the score among the baselines."""
    assessment = answer.assessment
    found = phrases.verdict_sentence(assessment), _effect(assessment), _baselines(answer)
    return [sentence for sentence in found if sentence]


def _effect(assessment: Assessment) -> str:
    widths = [width for width in assessment.finite if width.evidence.sound]
    if len(widths) < 2:
        return ""
    narrow, wide, question = widths[0], widths[-1], assessment.question
    fall, form = verdict.rise(wide.evidence, narrow.evidence), phrases.gap_form(question)
    ends = f"{100 * narrow.gap.value:{form}} to {question.amount(wide.gap.value, form)}"
    if fall.low > 0:
        effect = f"so width removes {gap_text(fall, question)}"
    elif fall.high < 0:
        effect = "so width adds to it"
    else:
        effect = "a change that is within the noise"
    scores = f"{question.metric.text(narrow.score)} to {question.metric.text(wide.score)}"
    return (
        f"From width factor {narrow.factor} to {wide.factor}, {question.metric.title} goes from "
        f"{scores} and the gap from {ends.replace('-', '−')}, {effect}."
    )


def _baselines(answer: Answer) -> str:
    assessment, others = answer.assessment, answer.alternatives
    alone, metric = others.baseline(Role.ALONE), assessment.question.metric
    nearest = alone or others.baseline(Role.POOLED)
    width = nearest.base if nearest else assessment.focus
    if width is None:
        return ""
    own_rows, _ = others.on_own_rows()
    aside = f" ({metric.text(own_rows)} on its own test rows)" if math.isfinite(own_rows) else ""
    scores = {
        "with all the data pooled": others.score(Role.POOLED),
        f"for a client that trains alone{aside}": others.score(Role.ALONE),
        "for a constant guess": assessment.constant,
    }
    known = [f"{metric.text(score)} {who}" for who, score in scores.items() if math.isfinite(score)]
    own = metric.text(mean_score(width.runs, metric.column()))
    text = f"On the whole test set, federating at {factors([width])} scores {own}"
    return f"{text}, against {listed(known)}." if known else f"{text}."


def cautions(assessment: Assessment) -> list[str]:
    """A sentence for each thing that may weaken the answer."""
    question, found = assessment.question, []
    for caution, widths in assessment.cautions.items():
        if caution is Caution.DATA_WARNING:
            first_warning, *others = assessment.warnings
            more = f" The report lists {counted(len(others), 'more warning')}." if others else ""
            found.append(f"The data may mislead. {first_warning}{more}")
            continue
        first = widths[0].runs[0]
        finest = assessment.judgement.resolution(widths[0].evidence)
        found.append(
            _CAUTIONS[caution].format(
                widths=factors(widths),
                rounds=first.settings["rounds"],
                rows=counted(first.config.test_examples or 0, "test row"),
                finest=question.amount(finest, phrases.gap_form(question)),
            )
        )
    if diverged := [width for width in assessment.widths if width.evidence.diverged]:
        found.append(f"Training diverged for some seeds at {factors(diverged)}.")
    return found


_CAUTIONS = {
    Caution.STILL_IMPROVING: "At {widths} the score was still improving after {rounds} rounds, so "
    "the gap may only be a delay.",
    Caution.OVERFITTING: "At {widths} the test score was better earlier in training, which is a "
    "sign of overfitting.",
    Caution.RATE_NOT_SEARCHED: "The learning rate was not searched at {widths}, and another rate "
    "can change the answer.",
    Caution.RATE_AT_EDGE: "At {widths} the chosen learning rate is the lowest or highest tried, so "
    "a better one may lie beyond.",
    Caution.SMALL_TEST_SET: "The test set is small for this bound: its {rows} alone leave the gap "
    "uncertain by about {finest}.",
}


def remains(answer: Answer) -> list[str]:
    """The gap that is left at the chosen width, what would remove it, and the limit's gap."""
    assessment, question = answer.assessment, answer.assessment.question
    remedies = answer.alternatives.of(Role.REMEDY)
    width = remedies[0].base if remedies else assessment.focus
    if width is None:
        return []
    if not (width.evidence.learned or width.evidence.control_learned):
        return [f"At {factors([width])} the model has not learned, so its gap means nothing."]
    text = f"At {factors([width])} the gap is {gap_text(width.gap, question)}"
    clear = width.gap.low > 0 or width.gap.high < 0
    found = [f"{text}." if clear else f"{text}, which cannot be told from zero."]
    gains = {
        item.title: (lead(item.runs, width.runs, question.metric, question.column), item.runs)
        for item in remedies
        if item.runs and not item.arm.diverged
    }
    helpful = {title: item for title, item in gains.items() if item[0].low > 0}
    for title, (gain, runs) in helpful.items():
        traffic, compute = (
            mean_cost(runs, column) / mean_cost(width.runs, column)
            for column in ("bytes_communicated", "train_flops")
        )
        found.append(
            f"{title} gains {gap_text(gain, question)}, for {traffic:.2g}× the traffic and "
            f"{compute:.2g}× the compute."
        )
    if others := [title for title in gains if title not in helpful]:
        found.append(f"No clear gain was seen from: {'; '.join(others)}.")
    return found + limits(assessment)


def limits(assessment: Assessment) -> list[str]:
    return [
        f"At infinite width ({width.runs[0].config.limit_kernel}) the gap is "
        f"{gap_text(width.gap, assessment.question)}. {findings.LIMIT_NOTE}"
        for width in assessment.limits
    ]


def clients(answer: Answer) -> str:
    """Whether federating beats staying alone, on each client's own test rows."""
    (alone, federated), metric = (
        answer.alternatives.on_own_rows(),
        answer.assessment.question.metric,
    )
    if math.isnan(alone + federated):
        return ""
    text = (
        f"On their own test rows, the clients score {metric.text(alone)} alone and "
        f"{metric.text(federated)} federated."
    )
    gains: list[Interval] = list(answer.alternatives.by_client.get("gain", []))
    better, worse = sum(gain.low > 0 for gain in gains), sum(gain.high < 0 for gain in gains)
    if not (better or worse):
        return f"{text} For no single client is the difference clear." if gains else text
    return (
        f"{text} Federating is clearly better for {better} of {counted(len(gains), 'client')}, "
        f"and clearly worse for {worse}."
    )

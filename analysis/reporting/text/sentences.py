"""The sentences of a report: what to use, what width does, and what may weaken an answer."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from analysis import ways
from analysis.inference import convergence, gaps, options, test_noise
from analysis.inference.clients import ROWS_FOR_AN_INTERVAL, ClientGain
from analysis.inference.conclusions import Caution, Conclusions
from analysis.inference.gaps import Gap
from analysis.inference.options import Option
from analysis.inference.verdict import FARTHEST, Reason
from analysis.reporting.text import phrases
from analysis.reporting.text.phrases import Units, factors, inside, joined, name, shared_name
from analysis.results import arms
from analysis.results.group import Section, grouped
from tasks.wording import counted
from tff_wide.machine import format_bytes

_PARTS = {"all": "all its weights", "head": "its last layer", "bias": "its last layer's bias"}
_OWN = ("algorithm", "aggregator", "loss")
_MOST_NAMED = 5  # clients
_NAMES = {
    "mnist5k": "5,000 MNIST digits",
    "fnn": "fully connected network",
    "cnn": "convolutional network",
    "resnet": "residual network",
    "linear": "linear model",
}
_DIFFERENCES = {
    "labels": "Labels: for all clients to have the same mix, {:.0%} of the training rows would "
    "have to change their class (for a target, its decile).",
    "inputs": "Inputs: they give a row's client away {:.0%} of the time.",
    "rule": "Rule: knowing the client removes {:.0%} of a pooled linear model's squared error.",
}
SIZE_NOTE = (
    "The control has clients of equal size, so any difference in size is part of the gap. "
    "--grid=shuffle_clients=false,true gives a control that keeps the sizes."
)
_WHOSE = {"local": "the local models' gap", "last_client": "the last client's gap"}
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
    "solver": "Solved models",
    "epsilon": "Personal models, which are fine-tuned without noise,",
}
_OF_WIDTHS = {
    Caution.DIVERGED: "Training diverged or collapsed for some seeds at {at}, so no verdict "
    "rests on that gap.",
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


def subject(answer: Conclusions) -> str:
    """What the answer is about: the data, the model, the user's own parts and the clients."""
    name, run = answer.problem.name, next(iter(answer.problem.runs or answer.runs), None)
    if run is None:
        return name
    data, model = (PurePath(run.settings[flag]).name for flag in ("dataset", "model"))
    data = "data given in Python" if data.startswith("<") else _NAMES.get(data, data)
    model = _NAMES.get(model, f"your own model, {model.strip('<>')}")
    clients = counted(run.settings["clients"], "client") if run.settings["clients"] else ""
    name = name.removesuffix("natural") + "split as in the data" * name.endswith("natural")
    parts = [
        f"your own {flag}, {phrases.part(run.settings[flag])}"
        for flag in _OWN
        if flag in run.config.parts
    ]
    return " · ".join(
        filter(None, (data, model, run.settings["model_args"], *parts, clients, name))
    )


def held_out(answer: Conclusions) -> str:
    """What the test rows are, and so what a score means."""
    if not (answer.runs and (meaning := answer.runs[0].config.held_out)):
        return ""
    folds, rows = test_noise.count_folds(answer.runs), test_noise.count_rows(answer.runs)
    return f"{meaning} There are {rows:,}{f', in {folds} folds' * (folds > 1)}."


def recommendation(answer: Conclusions) -> Iterator[str]:
    """What to use, what that gains, and why; or nothing while no options have been compared."""
    chosen, base, units = answer.recommended, answer.base, Units.of(answer.question)
    if not (chosen and base):
        return
    scores, title = options.scores(chosen.arm, units.metric), units.metric.title
    by_run = {run: scores[run.replicate] for run in chosen.arm.runs}
    is_personal = chosen.arm.way.method is ways.Method.PERSONALIZED
    if not convergence.beat_a_guess(by_run, units.metric, is_personal):
        yield "No model is shown to be worth using."
        yield (
            f"The choice would be {inside(name(chosen.arm))}, but its {title} of "
            f"{units.score(chosen.score)} does not clearly beat a constant guess "
            f"({units.score(answer.constant)})."
        )
        return
    yield f"{'Use' if answer.problem.complete else 'So far, use'} {_what(chosen)}."
    own = ""
    if not answer.verdict.settled:  # there is no network yet to compare it with
        own = " ({} to {})".format(
            *map(units.score, options.score_interval(chosen, units.metric)[1:])
        )
    yield f"The test {title} is {units.score(chosen.score)}{own}{_gain(chosen, base, units)}."
    if math.isfinite(chosen.rmse):
        yield f"Its RMSE is {phrases.quantity(chosen.rmse)}, in the label's own units."
    gain, alone = answer.over_alone, answer.alone
    if gain and alone and math.isfinite(gain.low):
        size = units.interval(units.gain(gain))
        text = f"Over each client alone ({units.score(alone.score)}) it gains {size}"
        yield f"{text}." if gain.low > 0 else f"{text}, so federating is not shown to help."
    why = "it is the shared model with the least traffic that was not clearly worse than the best"
    if chosen.arm.way.method is not ways.Method.FEDERATED:
        why = "every shared model was clearly worse"
    elif options.best(answer.deficits) is chosen.arm:
        why = "it was the best"
    elif answer.deficits[chosen.arm].low > 0:
        why = "it is the simplest that was within half a point of the best"
    elif chosen.arm.way is ways.SOLVED:
        why = "it is the simplest, and was not clearly worse than the best"
    count = counted(len(answer.deficits), "option")
    yield f"Of the {count} that could be recommended, {why} on the validation rows."


def _what(chosen: Option) -> str:
    arm, settings = chosen.arm, chosen.arm.runs[0].settings
    if arm.way is ways.ALONE:
        return f"a model for each client, trained alone at {factors([arm.width_factor])}"
    if arm.way is ways.SOLVED_ALONE:
        return "a linear model for each client, solved from its own rows alone"
    if arm.way.method is not ways.Method.PERSONALIZED:
        return f"one shared model: {inside(shared_name(arm))}"
    if arm.way.solves:
        return f"personal models: {inside(name(arm))}"
    return (
        f"personal models: train {inside(shared_name(arm))}, and then let each client fine-tune "
        f"{_PARTS[settings['personalize']]} on its own rows for "
        f"{counted(settings['personalize_steps'], 'step')}"
    )


def _gain(chosen: Option, base: Option, units: Units) -> str:
    if chosen is base:
        return ""
    other = f"{inside(name(base.arm))} ({units.score(base.score)})"
    gain = units.interval(units.gain(chosen.gain))
    if chosen.gain.low > 0:
        return f", a gain of {gain} over {other}"
    if chosen.gain.high < 0:
        return (
            f". That is clearly worse than {other}: the difference is {gain}. The validation rows "
            "did not show this, so use that one if the difference matters"
        )
    return f", which cannot be told from {other}: the difference is {gain}"


def references(answer: Conclusions) -> str:
    """What the data allows in one place, and what a guess scores."""
    units, chosen = Units.of(answer.question), answer.recommended or answer.base
    pooled = filter(None, map(answer.nearest, (ways.POOLED, ways.TREES)))
    scores = [
        f"{units.score(option.score)} for {inside(option.arm.way.title)}" for option in pooled
    ]
    if math.isfinite(answer.constant):
        scores.append(f"{units.score(answer.constant)} for a constant guess")
    if not (chosen and scores):
        return ""
    return f"For comparison, it is {joined(scores)}. {cost_of_apart(answer)}".strip()


def cost_of_apart(answer: Conclusions) -> str:
    if not (cost := answer.cost_of_apart):
        return ""
    units = Units.of(answer.question)
    return (
        f"Keeping the data apart costs {units.interval(units.gain(cost))} with these models: "
        "boosted trees on all of it in one place clearly beat every federated option."
    )


def new_client(answer: Conclusions) -> str:
    if not (expected := answer.new_client):
        return ""
    score, low, high = map(Units.of(answer.question).score, expected)
    return (
        "A client that took no part gets a shared model, and can expect a test "
        f"{answer.question.metric.title} of {score}. The 95% range of such clients is {low} to "
        f"{high}."
    )


def client_tallies(answer: Conclusions) -> Iterator[str]:
    """Who does better than alone: under the user's own training, and under the recommendation."""
    for arm, clients in answer.clients.items():
        better = [c for c in clients if c.gain.low > 0]
        worse = [c for c in clients if c.gain.high < 0]
        everyone = len(arm.runs[0].config.client_names)
        every, rest = counted(everyone, "client"), everyone - len(better) - len(worse)
        small = everyone - sum(c.test_rows >= ROWS_FOR_AN_INTERVAL for c in clients)
        too_few = f" Of those, {small} {'has' if small == 1 else 'have'} too few test rows." * (
            small > 0
        )
        if rest == everyone:
            who = f"none of the {every} does" if everyone > 1 else "the one client does not do"
            yield f"With {inside(name(arm))}, {who} clearly better or worse than alone.{too_few}"
        else:
            yield (
                f"Of {every}, {len(better) or 'none'}{_named(better)} would clearly do better with "
                f"{inside(name(arm))} than alone, and {len(worse) or 'none'}{_named(worse)} "
                "clearly worse." + f" For the other {rest} it is open.{too_few}" * (rest > 0)
            )


def _named(clients: Sequence[ClientGain]) -> str:
    """Such as " ('north' and 'coast')", or nothing for none or many."""
    are_few = 0 < len(clients) <= _MOST_NAMED
    return f" ({joined([repr(client.name) for client in clients])})" if are_few else ""


def differences(answer: Conclusions) -> Iterator[str]:
    """A sentence for each way in which a study's clients can differ, beside the control's value."""
    measured = answer.problem.stored.differences if answer.problem.stored else {}
    for kind, values in measured.items():
        yield f"{_DIFFERENCES[kind]} With the rows dealt at random it is {{:.0%}}.".format(*values)


def verdict(answer: Conclusions) -> str:
    """The verdict in one sentence."""
    verdict, gap, question = answer.verdict, answer.verdict.subject, answer.question
    units, metric = Units.of(question), question.metric
    goal = f"{_WHOSE.get(question.gap_of, 'the gap')} under {question.bound} of {metric.title}"
    if verdict.reason is Reason.UNFINISHED:
        if not verdict.focus:
            return f"It cannot yet tell which width keeps {goal}, as no gap has been measured."
        ran = (gap for gap in verdict.finite if gap.seeds)
        so_far = joined([f"{units.amount(g.mean)} at {factors([g.width_factor])}" for g in ran])
        return (
            f"It cannot yet tell which width keeps {goal}. So far, from one seed and "
            f"{verdict.focus.runs[0].config.rounds} rounds, the gap is {so_far}, which longer runs "
            "and more seeds may change."
        )
    if gap is None:
        return (
            f"Too few runs have finished to tell which width keeps {goal}: a gap needs a non-IID "
            "run and its IID control at a finite width."
        )
    size, at = units.interval(verdict.interval(gap)), factors([gap.width_factor])
    if verdict.measured:
        return (
            f"{at.capitalize()} is the smallest tried that keeps {goal} with 95% confidence: it is "
            f"{size} over {counted(gap.seeds, 'seed')}."
        ) + "".join(
            f" {factors([other.width_factor]).capitalize()} may do too: its gap is "
            f"{'smaller' if other.mean < gap.mean else 'also under the bound'}, at "
            f"{units.interval(verdict.interval(other))}, and only its interval is wider."
            for other in verdict.uncertain_narrower
        )
    if crossing := verdict.crossing:
        farthest = FARTHEST * gap.width_factor
        high = f"{crossing.high:.3g}" if crossing.high <= farthest else f"over {farthest}"
        return (
            f"No tried width keeps {goal}, but a power law through them gets there at width factor "
            f"{math.ceil(crossing.value)} (95% interval {crossing.low:.3g} to {high}), which is "
            "extrapolated, not measured."
        )
    score = gaps.mean_score(gap.runs, metric.column())
    score = answer.base.score if answer.base and gap is verdict.focus else score
    rows, finest = test_noise.count_rows(gap.runs), units.amount(verdict.resolution(gap))
    limit = f", and {counted(rows, 'test row')} resolve no gap finer than about {finest}"
    no_width = f"No width is shown to keep {goal}"
    rises = [(gaps.rise(other, gap), other) for other in verdict.finite if other.sound]
    growth = "".join(
        f", by {units.interval(rise)} from {factors([other.width_factor])}"
        for rise, other in [pair for pair in rises if pair[0].low > 0][:1]
    )
    assert verdict.reason
    return {
        Reason.DIVERGED: f"{no_width}: at {at}, training diverged for {gap.diverged} of "
        f"{counted(gap.diverged + gap.seeds, 'seed')}.",
        Reason.NOT_LEARNED: f"{no_width}, because the model has not learned: at {at} its "
        f"{metric.title} of {units.score(score)} does not clearly beat a constant guess "
        f"({units.score(answer.constant)}).",
        Reason.TOO_FEW_RUNS: f"{no_width} yet: at {at} it is {size} from one seed, which gives no "
        "interval.",
        Reason.GAP_GROWS: f"{no_width}: it grows with width{growth}, to {size} at {at}.",
        Reason.GAP_REMAINS: f"No tried width keeps {goal}: at {at}, {size} remain.",
        Reason.TOO_NOISY: f"The data cannot tell whether any width keeps {goal}: at {at} it is "
        f"{size} over {gap.seeds} seeds{limit * answer.needs_rows}.",
    }[verdict.reason]


def cost(gap: Gap) -> str:
    config = gap.runs[0].config
    return (
        f"It has n = {config.width} and {config.parameters:,} parameters, and a run costs "
        f"{format_bytes(gaps.mean_cost(gap.runs, 'bytes_communicated'))} of traffic and "
        f"{gaps.mean_cost(gap.runs, 'train_flops'):.2g} FLOPs."
    )


def effect(answer: Conclusions) -> list[str]:
    """What width does to an answer's gap, and why some widths have no interval."""
    kept = [gap for gap in answer.verdict.gaps if gap.sound or math.isinf(gap.width_factor)]
    said = list(_effect(kept, Units.of(answer.question))) if answer.verdict.settled else []
    whole = [gap for gap in answer.verdict.finite if gap.seeds > 1 and not gap.diverged]
    if said and (unlearned := [gap.width_factor for gap in whole if not gap.sound]):
        said.append(f"That leaves out {factors(unlearned)}, where no model clearly beats a guess.")
    if answer.passed_over:
        every = ",".join(str(gap.width_factor) for gap in answer.verdict.gaps)
        said.append(
            f"At {factors(gap.width_factor for gap in answer.passed_over)} there is one seed and "
            f"no interval, as a narrower width meets the bound. --grid=width_factor={every} gives "
            "each width an interval."
        )
    return said


def _effect(widths: Sequence[Gap], units: Units) -> Iterator[str]:
    """The gap from the narrowest width to the widest, and at infinite width."""
    finite = [gap for gap in widths if gap.seeds and math.isfinite(gap.width_factor)]
    if len(finite) > 1:
        narrow, wide = finite[0], finite[-1]
        fall, change = gaps.rise(wide, narrow), "a change that is within the noise"
        if math.isnan(fall.low):
            change = "but one seed gives no interval"
        elif fall.low > 0:
            change = f"so width removes {units.interval(fall)}"
        elif fall.high < 0:
            change = f"so width adds {units.interval(gaps.rise(narrow, wide))}"
        yield (
            f"From width factor {narrow.width_factor} to {wide.width_factor}, the gap goes from "
            f"{units.number(narrow.mean)} to {units.amount(wide.mean)}, {change}."
        )
    elif finite:
        yield f"At {factors([finite[0].width_factor])} the gap is {units.amount(finite[0].mean)}."
    for gap in (gap for gap in widths if gap.seeds and gap not in finite):
        if gap.runs[0].solved:
            yield f"Solved at infinite width, the gap is {units.amount(gap.mean)}."
            continue
        yield (
            f"At infinite width ({gap.runs[0].config.limit_kernel}) the gap is "
            f"{units.amount(gap.mean)}. That much stays with no width error at all, from local "
            "steps and client sampling, at this rate and length and without clipping. It is a "
            "reference, not a floor: a finite network learns features, and can beat it."
        )


def findings(section: Section, answered: bool, scored: bool) -> Iterator[str]:
    """What a sweep shows, less the gaps if they are `answered`, and the scores if `scored`."""
    units, column = Units(section.metric), section.metric.column()
    paired = {key: arm for key, arm in arms.arms_of(section).items() if arm.pairs}
    for names in () if answered else dict.fromkeys(key[:2] for key in paired):
        widths = [Gap.of(arm, units.metric, column) for k, arm in paired.items() if k[:2] == names]
        yield from (f"{_about(*names)}: {sentence}" for sentence in _effect(widths, units))
    if not all(c.settings["shuffle_clients"] for arm in paired.values() for c, _ in arm.pairs):
        yield SIZE_NOTE
    for key, runs in () if paired or scored else grouped(section.finished, section.key).items():
        linear = runs[0].settings["model"] == "linear"
        model = "the linear model" if linear else factors([key.width_factor])
        about = _about(key.variant, key.split, model)
        alone = [run.outputs() for run in runs if run.algorithm == "local"]
        alone += [run.outputs(personal=True) for run in runs if run.solved]
        own = [held.score(units.metric) for held in alone if held]  # each row by its client's model
        score = units.score(sum(own) / len(own) if own else gaps.mean_score(runs, column))
        if runs[0].config.test_examples == 0:
            yield f"{about}: All rows trained the model, so it has no test score."
        else:
            yield f"{about}: The final test {units.metric.title} is {score}."
        if apart := [value for run in runs for value in run.curve("linearization_gap")]:
            yield f"{about}: The outputs stay within {max(apart):.2g} (RMS) of the linear model's."


def shortfall(section: Section) -> Iterator[str]:
    """How many of a sweep's runs are missing from its results, if any are."""
    if not section.study and (left := len(section.runs) - len(section.finished)):
        yield f"{left} of {len(section.runs)} runs did not finish and are in no average."


def _about(variant: str, split: str, width: str = "") -> str:
    """Such as "With the dirichlet α=0.1 split and algorithm=fedprox"."""
    return "With " + joined(list(filter(None, (f"the {split} split", variant, width))))


def cautions(answer: Conclusions) -> Iterator[str]:
    """The gravest come first. That a study is unfinished is its headline, and not among these."""
    units, base, verdict = Units.of(answer.question), answer.base, answer.verdict
    if Caution.MIRRORED_LABELS in answer.cautions:
        yield MIRRORED
    if base and Caution.CLIENT_HARMED in answer.cautions:
        worst = min(answer.harmed, key=lambda client: client.gain.value)
        yield (
            f"{name(base.arm)} is clearly worse than training alone for "
            f"{counted(len(answer.harmed), 'client')}{_named(answer.harmed)}. At the client "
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
        if widths := answer.cautions.get(caution):
            yield text.format(
                at=factors(gap.width_factor for gap in widths),
                rounds=max((run.config.rounds for run in widths[0].runs), default=0),
                rows=counted(test_noise.count_rows(widths[0].runs), "test row"),
                finest=units.amount(verdict.resolution(widths[0])),
            )
    if lost := [
        name(o.arm) for o in answer.options if o.arm.diverged and o.arm.way is not ways.OWN
    ]:
        yield f"Not eligible, as some seeds diverged or collapsed: {joined(lost)}."
    yield from shortfall(answer.section)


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
    least, most = map(phrases.duration, stored.minutes_left)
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
            f"given.{f' --grid={flag}=... compares several.' * (flag not in ('solver', 'epsilon'))}"
        )
    if stored.no_limit:
        yield f"Infinite width was skipped: {stored.no_limit.rstrip('.')}."

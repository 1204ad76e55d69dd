"""The arms of a study whose runs have all ended, and how they stand to each other."""

from collections.abc import Sequence

from analysis import ways
from analysis.inference import options
from analysis.inference.gaps import Gap
from analysis.inference.verdict import Verdict
from analysis.results import arms
from analysis.results.load import Run
from analysis.results.study_file import StoredProblem
from analysis.studies.planned_arm import PlannedArm, Results, need
from analysis.studies.request import Request
from analysis.ways import Way
from tff_wide.storage.config import RunConfig


def _place(way: Way, width_factor: float) -> tuple[Way, float]:
    """Only the user's own way stands at several widths."""
    return way, width_factor if way is ways.OWN else 0


class Standings:
    """Gaps are those of the test rows. Arms are compared on the validation rows alone."""

    def __init__(self, request: Request, results: Results) -> None:
        self.request, self.results, self.question = request, results, request.question
        self.kept: dict[tuple[Way, float], PlannedArm] = {}

    @property
    def ordered(self) -> list[PlannedArm]:
        """As a report has them, so that both break a tie alike."""
        order = list(ways.WAYS.values())
        return sorted(self.kept.values(), key=lambda arm: (order.index(arm.way), arm.width_factor))

    def keep(self, *planned: PlannedArm) -> None:
        self.kept |= {_place(arm.way, arm.width_factor): arm for arm in planned}

    def config(self, arm: PlannedArm) -> RunConfig:
        return need(arm.cells(), self.results)[0].config

    def with_runs(self, arm: PlannedArm) -> arms.Arm:
        cells = arm.cells()
        need([cell.origin for cell in cells if cell.origin], self.results)
        runs = dict(zip((cell.name for cell in cells), need(cells, self.results), strict=True))
        return arms.of_stored(arm.stored(), runs)

    def own_widths(self) -> dict[float, PlannedArm]:
        return {a.width_factor: a for a in self.ordered if a.way is ways.OWN}

    def verdict(self) -> Verdict:
        widths = list(map(self.with_runs, self.own_widths().values()))
        return Verdict.of(widths, self.question, self.request.first_look)

    def among(self, *wanted: Way) -> list[PlannedArm]:
        return [arm for arm in self.ordered if arm.way in wanted]

    def networks(self) -> list[PlannedArm]:
        """The shared models that were trained by descent."""
        return self.among(ways.OWN, *ways.REMEDIES, *ways.MESSAGES, ways.LINEAR)

    def beats(self, ours: Sequence[PlannedArm], theirs: Sequence[PlannedArm]) -> bool:
        """Whether one of ours is ahead of all of theirs on the validation rows."""
        rivals, metric = list(map(self.with_runs, theirs)), self.question.metric
        return any(
            all(options.is_ahead(self.with_runs(arm), rival, metric) for rival in rivals)
            for arm in ours
        )

    def choice(self, rivals: Sequence[PlannedArm], rule: options.Rule) -> PlannedArm | None:
        most = self.request.second_look
        planned = {self.with_runs(arm.but(count=min(arm.count, most))): arm for arm in rivals}
        chosen = rule(options.deficits(list(planned), self.question.metric))
        return planned[chosen] if chosen else None

    def recommended(self) -> tuple[PlannedArm, list[Run]] | None:
        """The arm that a report will recommend, with the runs on which it does."""
        widths, others = (
            [self.with_runs(arm) for arm in self.ordered if (arm.way is ways.OWN) == is_own]
            for is_own in (True, False)
        )
        stored = StoredProblem("", self.request.first_look, [], [])
        rivals = options.comparable(arms.Problem("", widths, others, stored))
        behind = options.deficits(rivals, self.question.metric)
        if len(behind) < 2 or not (chosen := options.choose(behind)):
            return None
        return self.kept[_place(chosen.way, chosen.width_factor)], chosen.runs

    def is_outdone(self, own: PlannedArm) -> bool:
        """Whether a solved model is ahead of what a width would score with no gap."""
        solved = (self.with_runs(arm) for arm in self.kept.values() if arm.way.solves)
        return any(options.is_ahead(a, self.control(own), self.question.metric) for a in solved)

    def control(self, own: PlannedArm) -> arms.Arm:
        return arms.Arm(own.width_factor, own.rate, self.with_runs(own).controls)

    def may_be_cured(self, own: PlannedArm) -> bool:
        """Whether its gap is shown and could decide, or is left open and could make it win."""
        verdict, metric = self.verdict(), self.question.metric
        gap = Gap.of(self.with_runs(own), metric, self.question.column)
        learns = any(other.learned or other.control_learned for other in verdict.gaps)
        interval, bound = verdict.interval(gap), verdict.max_gap
        if not learns or verdict.passes(gap) or self.is_outdone(own):
            return False
        if not gap.sound or (interval.low > 0 and gap.mean > bound):
            return True
        best = self.choice(self.ordered, options.best)
        return not best or options.is_ahead(self.control(own), self.with_runs(best), metric)

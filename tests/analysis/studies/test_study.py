"""A study's decisions, with a simulated trainer whose truth is known."""

import math
import time

import numpy as np
import pytest

import analysis
from analysis import Settings, UserError
from analysis.results.question import Question
from analysis.results.study_file import Entry, Inquiry, Role, read_record
from analysis.studies import lab, notes, overview, rates, study
from analysis.studies.request import Given, Request
from analysis.sweeps import sweep
from tests.analysis.stored import write_run
from tff_wide.metrics import ACCURACY
from tff_wide.storage.run_folder import RunFolder
from tff_wide.storage.status import State

BEST = {1: 0.01, 2: 0.1, 4: 0.1, 8: 0.3, 16: 1, 64: 1, math.inf: 30}
NARROW = {"width_factor": [1, 4], "rounds": [40], "local_steps": [5], "algorithm": ["fedavg"]}


class Trainer:
    """Stands in for `run_cells`. A rate loses two points for each decade from its width's best."""

    def __init__(self):
        self.trained, self.allowed = [], math.inf
        self.gap = lambda cell: 0.1 / cell.width_factor
        self.lag = lambda round_: 0
        self.diverges = lambda cell: False

    def __call__(self, cells, root, pool, deadline):
        for name, cell in cells.items():
            if (
                RunFolder(root / name).status().round < cell.rounds
                and len(self.trained) < self.allowed
            ):
                self._train(root / name, cell, pool.sources.of(cell).digest())
        return {name: RunFolder(root / name).outcome().state for name in cells}

    def _train(self, path, cell, data_hash):
        off = abs(math.log10((cell.eta0 or cell.learning_rate) / BEST[cell.width_factor]))
        held = 0.9 - 0.02 * off - (0 if cell.shuffle_clients else self.gap(cell))
        test = held + 0.04 * off  # so the test set prefers the wrong rates
        write_run(
            path,
            cell,
            lambda round_: test - self.lag(round_),
            validation=lambda round_: held - self.lag(round_),
            state=State.DIVERGED if self.diverges(cell) else State.FINISHED,
            data_hash=data_hash,
        )
        self.trained.append(cell)


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(sweep, "run_cells", fake := Trainer())
    monkeypatch.setattr(lab.Lab, "largest_eigenvalue", lambda self, cell: 0.5)
    return fake


@pytest.fixture
def conduct(trainer, blobs, tmp_path):
    def run(grid=None, seeds=None, max_gap=0.02, **values):
        options = study.Options(max_gap, 60, None, "aggregate", 1, None, False, time.monotonic())
        study.conduct(
            Given(Settings(dataset=blobs, **values), grid or {}, seeds), tmp_path, options
        )
        return read_record(tmp_path).inquiries[0], analysis.recommend_width(tmp_path, max_gap)[0]

    return run


def test_a_study_needs_nothing_but_the_data(conduct, trainer):
    inquiry, advice = conduct()
    assert (advice.setting, advice.kind, advice.width_factor) == ("natural", "measured", 8)
    assert {w.width_factor: w.rate for w in advice.widths} == {
        k: BEST[k] for k in (1, 4, 8, 16, math.inf)
    }
    assert advice.cautions == () and inquiry.complete
    chosen = [entry.role for entry in inquiry.entries if entry.width_factor == 8]
    assert sorted(chosen) == [Role.ALONE, Role.POOLED, *[Role.REMEDY] * 3, Role.WIDTH]
    controls = [cell for cell in trainer.trained if cell.shuffle_clients]
    assert controls and all(c.replace(shuffle_clients=False) in trainer.trained for c in controls)
    searched = {cell.seed for cell in trainer.trained if cell.final_eval_every is None}
    assert not searched & {cell.seed for cell in controls}
    fewer = next(cell for cell in trainer.trained if cell.local_steps == 1)
    assert fewer.rounds == 5 * inquiry.rounds


def test_what_the_user_fixes_is_not_searched(conduct, trainer, caplog):
    caplog.set_level("INFO", "analysis")
    _, advice = conduct(NARROW, seeds=2, learning_rate=0.1, max_gap=0.001)
    assert {(c.learning_rate, c.local_steps) for c in trainer.trained} == {(0.1, 5)}
    assert {c.algorithm for c in trainer.trained} == {"fedavg", "centralized", "local"}
    assert [(w.width_factor, w.seeds) for w in advice.widths] == [(1, 2), (4, 2)]
    assert max(cell.rounds for cell in trainer.trained) == 40
    assert "rate_not_searched" in advice.cautions
    assert "Trying the given rate" in caplog.text and "Searching" not in caplog.text


def test_rounds_double_until_the_curves_are_flat(conduct, trainer):
    trainer.lag = lambda round_: 0.3 * max(1 - round_ / 190, 0)
    inquiry, advice = conduct({"width_factor": [4], "algorithm": ["fedavg"], "local_steps": [5]})
    assert inquiry.rounds == 400 and "still_improving" not in advice.cautions


def test_a_width_beyond_the_grid_is_added_and_inf_is_skipped_with_a_note(conduct, trainer):
    trainer.gap = lambda cell: {1: 0.3, 4: 0.12, 16: 0.04}.get(cell.width_factor, 0.002)
    inquiry, advice = conduct({"algorithm": ["fedavg"], "local_steps": [5]}, clip_norm=60)
    assert [width.width_factor for width in advice.widths] == [1, 4, 16, 64]
    assert (advice.kind, advice.width_factor) == ("measured", 64)
    assert any("Infinite width was skipped" in n and "clip_norm" in n for n in inquiry.notes)


def test_seeds_go_only_to_the_width_that_is_open(conduct, trainer):
    trainer.gap = lambda cell: 0.2 / cell.width_factor**3 + 0.004 * (cell.seed % 3)
    _, advice = conduct(NARROW)
    assert [(width.width_factor, width.seeds) for width in advice.widths] == [(1, 3), (4, 6)]
    assert (advice.kind, advice.width_factor) == ("measured", 4)


def test_a_rate_at_which_one_seed_diverges_is_lowered(conduct, trainer):
    trainer.diverges = lambda cell: cell.seed == 2 and cell.learning_rate >= 0.1
    _, advice = conduct(NARROW)
    assert [(width.rate, width.diverged) for width in advice.widths] == [(0.01, 0), (0.03, 0)]


def test_a_tie_on_few_validation_rows_goes_to_the_lower_loss():
    def best(tie):
        tried = {
            0.03: rates.Tried(0.575, 1.0, tie, False, True),
            0.1: rates.Tried(0.59, 1.4, tie, False, True),
        }
        return rates.Search(None, Question(0.01, ACCURACY), 0.1, tried).best

    assert (best(3 / 150), best(3 / 2000)) == (0.03, 0.1)


def test_when_every_rate_diverges_the_answer_says_so(conduct, trainer):
    trainer.diverges = lambda cell: True
    assert conduct(NARROW | {"width_factor": [1]})[1].reason == "diverged"


@pytest.mark.parametrize(
    ("tried", "reached"), [([], "the remedies"), (["SCAFFOLD"], "2 of the remedies")]
)
def test_a_study_that_is_cut_short_counts_the_remedies_that_it_left_out(tried, reached):
    request = Request("", "", Settings(), frozenset(), (1,), {}, ())
    roles = {"": Role.WIDTH, "pooled": Role.POOLED} | dict.fromkeys(tried, Role.REMEDY)
    entries = [Entry(role, title, 1, 100, 0.1, []) for title, role in roles.items()]
    note = notes.unfinished(request, Inquiry("", True, [], [], entries=entries), has_limit=False)
    assert note.startswith(f"The study ended before it reached {reached}.")


def test_more_minutes_are_not_the_cure_for_too_few_fixed_seeds(conduct, trainer):
    trainer.gap = lambda cell: 0.05 + 0.04 * (cell.seed == 0) - 0.04 * (cell.seed == 1)
    grid = NARROW | {"width_factor": [1], "learning_rate": [0.01]}
    trainer.allowed = 10
    inquiry, advice = conduct(grid, seeds=3, max_gap=0.1)
    assert (advice.reason, inquiry.complete) == ("too_noisy", False)
    assert "more --seeds" in advice.text


def test_a_study_that_is_cut_short_goes_on_and_repeats_no_run(conduct, trainer):
    for trainer.allowed in (0, 9, 36):
        inquiry, advice = conduct(NARROW)
        assert not inquiry.complete and "The study ended before" in inquiry.notes[-1]
        assert "more minutes" in advice.text
    trainer.allowed = math.inf
    inquiry, advice = conduct(NARROW)
    assert inquiry.complete and len(set(trainer.trained)) == (count := len(trainer.trained))
    assert conduct(NARROW) == (inquiry, advice) and len(trainer.trained) == count


def test_each_setting_of_a_grid_gets_an_answer(conduct, tmp_path):
    grid = NARROW | {"width_factor": [4], "partition": ["iid", "natural", "dirichlet"]}
    conduct(grid, seeds=1, learning_rate=0.1)
    assert [a.setting for a in analysis.recommend_width(tmp_path, 0.02)] == [
        "natural",
        "dirichlet α=0.1",
    ]


def test_other_settings_in_the_same_folder_are_refused_and_change_nothing(conduct, tmp_path):
    conduct(NARROW, seeds=1, learning_rate=0.1)
    before = read_record(tmp_path)
    with pytest.raises(UserError, match="--batch_size"):
        conduct(NARROW, seeds=1, learning_rate=0.1, batch_size=8)
    assert read_record(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_gap": 2}, "--max_gap=0.02"),
        ({"minutes": 0}, "--minutes"),
        ({"seeds": 0}, "--seeds"),
        ({"metric": "r2"}, "--metric"),
        ({"metric": "auc", "gap_of": "local"}, "--gap_of=local needs"),
        ({"grid": {"partition": ["iid"]}}, "non-IID --partition"),
        ({"grid": {"width_factor": ["inf"]}}, "finite --width_factor"),
        ({"grid": {"width_factor": [1, "inf"], "clip_norm": [1]}}, "--clip_norm"),
        ({"grid": {"validation_fraction": [0]}}, "--validation_fraction"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(
    options, message, trainer, blobs, tmp_path
):
    with pytest.raises(UserError, match=message):
        analysis.study(Settings(dataset=blobs), tmp_path / "study", **options)
    assert not list(tmp_path.iterdir())


def test_a_users_own_study_json_is_kept(trainer, blobs, tmp_path):
    (tmp_path / "study.json").write_text('{"patients": 3}')
    with pytest.raises(UserError, match="not a study's"):
        analysis.study(Settings(dataset=blobs), tmp_path)


def test_unlikeness_is_the_share_of_rows_that_would_change():
    assert overview.unlikeness(np.array([[5, 0], [0, 5]])) == 0.5
    assert overview.unlikeness(np.array([[2, 4], [1, 2], [0, 0]])) == 0

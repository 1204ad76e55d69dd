"""A study in its folder, with a simulated trainer and clock."""

import contextlib
import json
import pickle
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from analysis.reporting.figures import gallery
from analysis.results.study_file import read_study
from analysis.studies import differences, executor, study
from analysis.studies.request import Given
from analysis.sweeps import sweep
from analysis.workers.jobs import Ended, Lost, Sources
from tasks.task import load_task
from tests.analysis.stored import write_run
from tests.analysis.studies.world import NARROW, World
from tests.helpers import snapshot
from tff_wide.storage.run_folder import RunFolder, State

ONE = NARROW | {"width_factor": [1], "learning_rate": [0.01]}
FIXED = {"personalize": "bias", "personalize_rate": 0.1, "personalize_steps": 3}


class Machine:
    """Trains in `World`, and is the clock: each round takes `pace` seconds."""

    size = 1

    def __init__(self):
        self.sources = Sources()
        self.world, self.trained, self.now, self.pace = World(), [], 0.0, 1e-3
        self.crashes = lambda cell: False

    def monotonic(self):
        return self.now

    time = monotonic

    def start(self, jobs):
        pass

    def as_completed(self, jobs, deadline):
        for name, job in jobs.items():
            work, cell = pickle.loads(job.work)
            self.now += self.pace * cell.rounds
            if self.now > deadline:
                return
            source, path = self.sources.of(cell), job.folder
            if path.name == "references":
                yield Ended(name, work(source, cell, path), 0)
            elif self.crashes(cell):
                yield Ended(name, Lost("Its process ended by SIGKILL."), 0)
            else:
                held, test = self.world.scores(cell)
                state = State.DIVERGED if self.world.diverges(cell) else State.FINISHED
                facts = {"data_hash": source.digest(), "state": state, "rate": cell.learning_rate}
                write_run(path, cell, test, validation=held, outputs=True, rows=1000, **facts)
                self.trained.append(cell)
                yield Ended(name, RunFolder(path).outcome(), 0.1 + self.pace * cell.rounds)


@pytest.fixture
def machine(monkeypatch):
    fake = Machine()
    monkeypatch.setattr(study, "open_pool", lambda *_: contextlib.nullcontext(fake))
    for module in (study, executor, sweep):
        monkeypatch.setattr(module, "time", fake)
    for name in ("draw", "draw_answer"):
        monkeypatch.setattr(gallery, name, lambda *_: [])
    return fake


@pytest.fixture
def conduct(machine, blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(grid=ONE, folder="a study", values=None, **options):
        settings = Settings(dataset=blobs, **FIXED | (values or {}))
        options = {"max_gap": 0.2, "progress": False} | options
        return analysis.study(settings, folder, grid=grid, **options).answers[0]

    return run


def test_a_slow_machine_gets_the_same_answer_in_more_calls(conduct, machine, tmp_path):
    grid = ONE | {"learning_rate": [0.01, 0.03]}
    expected, runs = conduct(grid), len(machine.trained)
    (tmp_path / "a study").rename("fast")
    machine.pace, cut = 1, []
    while not (advice := conduct(grid, minutes=10, workers=2)).complete:
        cut.append(advice)
    assert advice == expected and len(machine.trained) == 2 * runs and len(cut) > 1
    assert all("unfinished" in a.cautions and a.text.startswith("This study is unf") for a in cut)
    before = snapshot(tmp_path)
    assert conduct(grid, minutes=10, workers=2) == expected and snapshot(tmp_path) == before


def test_with_no_time_there_is_still_an_answer_and_a_command(conduct, machine, tmp_path):
    machine.pace = 1e3
    advice = conduct(values={"batch_size": 8}, workers=2, seeds=2, gap_of="local", minutes=1)
    (stored,) = json.loads((tmp_path / "a study/answer.json").read_text("utf-8"))["answers"]
    assert (stored["complete"], stored["reason"], stored["widths"]) == (False, "unfinished", [])
    assert "the rest takes" in advice.text
    command = shlex.split(advice.text.partition("here: ")[2])
    kept = {"--batch_size=8", "--workers=2", "--seeds=2", "--gap_of=local", "--output_dir=a study"}
    assert kept < set(command)


def test_a_crash_is_tried_again_and_decides_nothing(conduct, machine, tmp_path):
    grid = ONE | {"learning_rate": [0.01, 0.03]}
    expected = conduct(grid, "clean")
    machine.crashes = lambda cell: cell.learning_rate == 0.01
    advice = conduct(grid)
    assert (advice.complete, advice.reason, advice.widths) == (False, "unfinished", ())
    assert "crashed twice" in advice.text and "SIGKILL" in advice.text
    once = iter([True])
    machine.crashes = lambda cell: next(once, False)
    assert conduct(grid).widths == expected.widths and expected.widths[0].rate == 0.01


@pytest.mark.parametrize("solver_works", [False, True])
def test_where_nothing_trains_the_cause_is_the_error(conduct, machine, solver_works):
    machine.crashes = lambda cell: not (solver_works and cell.solves)
    with pytest.raises(UserError, match="SIGKILL"):
        conduct()


def test_other_flags_keep_the_earlier_answer(conduct, tmp_path, caplog):
    conduct(seeds=2)
    folder = tmp_path / "a study"
    first = {name: (folder / name).read_bytes() for name in ("answer.json", "report.html")}
    conduct(seeds=2, minutes=3)
    assert not (folder / "earlier").exists()
    conduct(ONE | {"learning_rate": [0.03]}, seeds=2)
    assert {name: (folder / "earlier/1" / name).read_bytes() for name in first} == first
    assert "are kept in" in caplog.text


def test_other_settings_in_the_same_folder_are_refused_and_change_nothing(conduct, tmp_path):
    conduct(seeds=1)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="--batch_size"):
        conduct(seeds=1, values={"batch_size": 8})
    assert snapshot(tmp_path) == before


def test_a_report_keeps_the_studys_own_gap_unless_another_is_asked_for(conduct, here):
    assert "the local models' gap" in conduct(seeds=2, gap_of="local").text
    for ask in (
        analysis.recommend_width,
        lambda *a, **k: analysis.report(a[0], max_gap=a[1], **k).answers,
    ):
        assert "the local models' gap" in ask("a study", 0.3)[0].text
        assert "keeps the gap" in ask("a study", 0.3, gap_of="aggregate")[0].text
    assert "the local models' gap" in " ".join(
        here("report", "--output_dir=a study").stdout.split()
    )
    printed = here("report", "--output_dir=a study", "--gap_of=aggregate").stdout
    assert "keeps the gap" in " ".join(printed.split())


def test_more_minutes_are_not_the_cure_for_too_few_fixed_seeds(conduct, machine):
    machine.world.gap = lambda cell: 0.05 + 0.04 * (cell.seed == 0) - 0.04 * (cell.seed == 1)
    machine.pace = 1
    advice = conduct(ONE | {"solver": ["descent"]}, seeds=3, max_gap=0.1, minutes=7)
    assert (advice.reason, advice.complete) == ("too_noisy", False)
    assert "test rows:" not in advice.text
    (command,) = [line for line in advice.text.splitlines() if "tff-wide study" in line]
    assert "more --seeds" in command and "--seeds=6" in command and "--seeds=3" not in command
    assert "--minutes=" in command


def test_stages_are_told_unless_silence_is_asked_for(conduct, capsys):
    conduct(seeds=1)
    assert capsys.readouterr().err == ""
    conduct(folder="told", seeds=1, progress=None)
    lines = capsys.readouterr().err.splitlines()
    assert "Measuring the gap at width factor 1 on 1 seed, over 40 rounds." in lines
    assert "Trying personal models." not in lines[:3] and len(lines) == len(set(lines)) > 3


def test_the_first_recommendation_is_told_before_any_network_is_trained(conduct, capsys):
    conduct(seeds=2, progress=None)
    before, _, after = capsys.readouterr().err.partition("So far, use ")
    assert "solved linear" in before and "gap" not in before and "Measuring the gap" in after


def test_each_setting_of_a_grid_gets_an_answer(conduct):
    conduct(ONE | {"partition": ["iid", "natural", "dirichlet"]}, seeds=1)
    found = analysis.recommend_width("a study", 0.02)
    assert [advice.setting for advice in found] == ["natural", "dirichlet α=0.1"]


def test_two_lambdas_and_a_models_argument_each_get_an_answer():
    splits = [lambda x, y, clients, rng: y % 2, lambda x, y, clients, rng: y // 2]
    settings = Settings(model="my:net", train_per_class=5, clients=5)
    given = Given(settings, {"partition": splits, "model.depth": ["1", "3"]}, None)
    asked = study.ask(given, Path("nowhere"), Sources(), 0.1, None, "local")
    assert [(r.name, r.prefix, r.settings.model_args) for r in asked.requests] == [
        (f"model.depth={d}, lambda-{i}", f"partition=lambda-{i},model.depth={d}", f"depth:{d}")
        for i in (1, 2)
        for d in (1, 3)
    ]
    assert all(request.settings.score_local_models for request in asked.requests)
    assert "--grid=model.depth=1,3" in asked.stored.grid


def test_a_rare_label_is_judged_by_auc_unless_the_study_began_otherwise(machine, tmp_path, caplog):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.normal(size=200), "label": np.arange(200) % 10 == 0, "client": np.arange(200) % 3}
    )
    machine.pace = 1e6
    caplog.set_level("INFO", "analysis")

    def asked(folder, **options):
        analysis.study(Settings(dataset=table), tmp_path / folder, progress=False, **options)
        return read_study(tmp_path / folder).metric

    assert asked("new") == "auc" and "judges by --metric=auc" in caplog.text
    assert asked("local", gap_of="local") == "accuracy"
    assert [asked("old", metric="accuracy"), asked("old")] == ["accuracy"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_gap": 2}, "--max_gap=0.02"),
        ({"minutes": 0}, "--minutes"),
        ({"seeds": 0}, "--seeds"),
        ({"max_rounds": 0}, "--max_rounds"),
        ({"max_rounds": 50, "grid": {"rounds": [20]}}, "--max_rounds"),
        ({"grid": {"fold": [1]}}, "no --fold"),
        ({"metric": "r2"}, "--metric"),
        ({"metric": "auc", "gap_of": "local"}, "--gap_of=local needs"),
        ({"grid": {"partition": ["iid"]}}, "non-IID --partition"),
        ({"grid": {"width_factor": ["inf"]}}, "finite --width_factor"),
        ({"grid": {"width_factor": [1, "inf"], "clip_norm": [1]}}, "--clip_norm"),
        ({"grid": {"validation_fraction": [0]}}, "--validation_fraction"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(
    options, message, machine, blobs, tmp_path
):
    with pytest.raises(UserError, match=message):
        analysis.study(Settings(dataset=blobs), tmp_path / "study", **options)
    assert not list(tmp_path.iterdir())


def test_a_users_own_study_json_is_kept(machine, blobs, tmp_path):
    (tmp_path / "study.json").write_text('{"patients": 3}')
    with pytest.raises(UserError, match="not a study's"):
        analysis.study(Settings(dataset=blobs), tmp_path)


def test_a_users_file_in_the_folder_of_a_personal_cell_is_kept(conduct, tmp_path):
    conduct(seeds=2)
    shutil.rmtree(cell := min(tmp_path.glob("a study/trials/*personalize*")))
    cell.mkdir()
    (cell / "notes.txt").write_text("mine")
    assert conduct(seeds=2).complete and (cell / "notes.txt").read_text() == "mine"


def test_unlikeness_is_the_share_of_rows_that_would_change():
    assert differences.unlikeness(np.array([[5, 0], [0, 5]])) == 0.5
    assert differences.unlikeness(np.array([[2, 4], [1, 2], [0, 0]])) == 0


@pytest.mark.parametrize("kind", ["alike", "labels", "inputs", "rule"])
def test_each_kind_of_difference_shows_in_its_own_measure(kind):
    rng, site = np.random.default_rng(0), np.arange(1200) % 2
    a, b = rng.normal(size=(2, 1200))
    label = (a > 0) ^ (site * (kind == "rule") > 0)
    label = rng.uniform(size=1200) < 0.2 + 0.6 * site if kind == "labels" else label
    table = pd.DataFrame(
        {"a": a, "b": b + 6 * site * (kind == "inputs"), "y": label, "client": site}
    )
    task = load_task(Settings(dataset=table, keep_columns="a", validation_fraction=0.2))
    found = differences.measure(task)
    clear = {name for name, (split, control) in found.items() if split > control + 0.15}
    assert clear == {"alike": set(), "labels": {"labels", "rule"}}.get(kind, {kind})


def test_a_gap_of_local_models_that_were_not_scored_leaves_the_study_alone(conduct, tmp_path):
    conduct(values={"score_local_models": False})
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="--gap_of=local needs"):
        conduct(values={"score_local_models": False}, gap_of="local")
    assert snapshot(tmp_path) == before

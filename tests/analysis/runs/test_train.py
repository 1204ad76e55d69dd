import gc
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import DivergedError, Settings, UserError
from analysis.runs.train import train_from
from tasks.read import public_sets
from tasks.source import Source
from tests.helpers import results_of, snapshot
from tff_wide import backend, machine
from tff_wide.storage import files
from tff_wide.storage.run_folder import RunFolder


@pytest.fixture(scope="module")
def settings(blobs):
    """The server and the clients keep state, and clients are sampled."""
    schedule = {"rounds": 11, "eval_every": 2, "checkpoint_every": 3, "clients_per_round": 2}
    return Settings(
        dataset=blobs, algorithm="scaffold", partition="natural", batch_size=4, **schedule
    )


@pytest.fixture(scope="module")
def reference(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    analysis.train(settings, folder)
    return folder


@pytest.fixture
def copy(reference, tmp_path):
    return Path(shutil.copytree(reference, tmp_path / "run"))


def test_the_run_folder(settings, reference):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config, metrics = (
        files.read_json(reference / "config.json"),
        pd.read_csv(reference / "metrics.csv"),
    )
    assert (config["format_version"], config["clients"], config["loss"]) == (4, 4, "cross_entropy")
    assert (config["learning_rate"], config["server_learning_rate"]) == (0.1, 1)
    assert files.read_json(reference / "status.json") == {"state": "finished", "round": 11}
    assert list(metrics["round"]) == [0, 2, 4, 6, 8, 10, 11]
    assert list(metrics["model_divergence"].isna()) == [True] + [False] * 6
    assert list(np.bincount(np.load(reference / "partition.npz")["client_train"])) == [3, 8, 12, 22]
    events = EventAccumulator(str(reference)).Reload().Scalars("test_loss")
    np.testing.assert_allclose([event.value for event in events], metrics["test_loss"], rtol=1e-6)
    assert_weight_files_give_the_first_and_last_loss(settings, reference)


def assert_weight_files_give_the_first_and_last_loss(settings, folder):
    experiment, metrics = analysis.Experiment(settings), pd.read_csv(folder / "metrics.csv")
    model, data = experiment.network.model, experiment.data
    for name, row in (("initial", 0), ("final", -1)):
        model.set_weights(list(np.load(folder / f"{name}_weights.npz").values()))
        outputs = model(data.x_test).numpy()
        loss = np.mean(np.log(np.exp(outputs).sum(1)) - (outputs * data.y_test).sum(1))
        assert loss == pytest.approx(metrics["test_loss"].iloc[row], rel=1e-5)


def test_a_run_with_statistics_and_noise_extends_to_an_uninterrupted_one(settings, tmp_path):
    settings = settings.replace(model="tests.user_models:noisy")
    for name, rounds in (("cut", 5), ("cut", 11), ("whole", 11)):
        analysis.train(settings.replace(rounds=rounds), tmp_path / name)
    assert results_of(tmp_path / "cut") == results_of(tmp_path / "whole")
    assert_weight_files_give_the_first_and_last_loss(settings, tmp_path / "cut")


@pytest.mark.parametrize("finished_at", [None, 5])
def test_a_deadline_leaves_a_run_that_resumes_bit_for_bit(
    settings, reference, tmp_path, monkeypatch, finished_at
):
    folder, append, now = RunFolder(tmp_path), RunFolder.append, time.time()
    train_from(None, settings, tmp_path, until=now)
    assert not snapshot(tmp_path)
    if finished_at:
        analysis.train(settings.replace(rounds=finished_at), tmp_path)

    def append_until_late(folder, name, rows):
        append(folder, name, rows)
        if rows and rows[0]["round"] == 8:
            patch.setattr(time, "time", lambda: now + 2000)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", append_until_late)
        train_from(None, settings, tmp_path, until=now + 1000)
    cut = folder.extension if finished_at else folder
    assert cut.outcome()[:2] == ("running", 8) and cut.load().round == 8
    assert folder.is_whole() == bool(finished_at) and not folder.is_done(settings)
    analysis.train(settings, tmp_path)
    assert results_of(tmp_path) == results_of(reference) and folder.is_done(settings)


@pytest.mark.parametrize(
    "name",
    [
        "metrics.csv",
        "checkpoint.npz",
        "final_weights.npz",
        "status.json",
        "config.json",
        "client_metrics.csv",
        "partition.npz",
        "initial_weights.npz",
        "client_scores.csv",
        "test_outputs.npz",
        "encoding.json",
    ],
)
def test_a_truncated_file_is_restored(settings, reference, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-25])
    if name != "checkpoint.npz":
        assert set(analysis.load_sweep(copy)["state"]) != {"finished"}
    analysis.train(settings, copy)
    assert results_of(copy) == results_of(reference)
    if name not in ("checkpoint.npz", "metrics.csv"):
        assert (copy / name).read_bytes() == (reference / name).read_bytes()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_loses_no_checkpoint(settings, reference, tmp_path, monkeypatch):
    save = RunFolder.save

    def save_until_full(folder, checkpoint):
        if checkpoint.progress["round"] == 9:
            (tmp_path / "checkpoint.npz.partial").symlink_to("/dev/full")
        save(folder, checkpoint)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(RunFolder, "save", save_until_full)
        analysis.train(settings, tmp_path)
    gc.collect()  # an archive left open would print a traceback here
    assert RunFolder(tmp_path).load().progress["round"] == 6
    (tmp_path / "checkpoint.npz").write_bytes(b"PK")  # and then the newest one is damaged too
    assert RunFolder(tmp_path).load().progress["round"] == 3
    analysis.train(settings, tmp_path)
    assert results_of(tmp_path) == results_of(reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "--seed is 1 here and 0 there"),
        (
            {"loss": "mse", "clip_norm": 2},
            "--loss is mse .*--clip_norm is 2.0 here and not set there",
        ),
        ({"rounds": 7}, "--rounds=7"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(settings, copy, changes, message):
    before = snapshot(copy)
    with pytest.raises(UserError, match=message):
        analysis.train(settings.replace(**changes), copy)
    assert snapshot(copy) == before


def test_a_second_process_is_refused(settings, copy):
    with files.exclusive(copy), pytest.raises(UserError, match="Another process"):
        analysis.train(settings, copy)


def test_a_newer_format_is_refused(settings, copy):
    files.write_json(
        copy / "config.json", RunFolder(copy).config().to_json() | {"format_version": 5}
    )
    for use in (lambda: analysis.train(settings, copy), lambda: analysis.report(copy)):
        with pytest.raises(UserError, match="format_version 5"):
            use()


def test_a_strangers_files_are_not_overwritten(settings, tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(UserError, match=r"no config\.json"):
        analysis.train(settings, tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"


def test_changed_data_is_refused(blobs, tmp_path):
    arrays = dict(np.load(blobs))
    settings = Settings(dataset=tmp_path / "d.npz", rounds=1)
    np.savez(settings.dataset, **arrays)
    analysis.train(settings, tmp_path / "run")
    arrays["x_test"][3, 1] += 1e-9
    np.savez(settings.dataset, **arrays)
    with pytest.raises(UserError, match=r"--dataset=.* has changed"):
        analysis.train(settings.replace(rounds=2), tmp_path / "run")


def test_an_edited_model_is_refused(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = Settings(dataset=blobs, model="mine:build", rounds=1)
    source = "from tests.user_models import _around, layers\n"
    source += "build = lambda k, shape, outputs: _around(layers.Dropout({}), k=k, outputs=outputs)"
    Path("mine.py").write_text(source.format("0.1"))
    analysis.train(settings, "run")
    Path("mine.py").write_text(source.format("0.25"))
    with pytest.raises(UserError, match="--model=mine:build has changed"):
        analysis.train(settings.replace(rounds=2), "run")


def test_an_extension_that_was_cut_at_once_is_not_finished(copy):
    files.write_json(copy / "config.json", RunFolder(copy).config().to_json() | {"rounds": 99})
    assert set(analysis.load_sweep(copy)["state"]) != {"finished"}


def test_divergence_stops_the_run_at_its_round(blobs, tmp_path):
    settings = Settings(dataset=blobs, loss="mse", learning_rate=1e3, eval_every=50)
    for _ in range(2):
        with pytest.raises(DivergedError, match=r"round 1:.*--learning_rate"):
            analysis.train(settings, tmp_path)
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "diverged"
    assert not (tmp_path / "final_weights.npz").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"width_factor": 10**6},
            r"--width_factor=1000000 needs about [\d,.]+ PB .* limit here is 8\.0 GB",
        ),
        ({"probes": "ntk"}, "40,000 × 40,000 kernel.*--probe_examples"),
    ],
)
def test_what_cannot_fit_is_refused_up_front(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(machine, "memory_limit", lambda: 8 * 10**9)
    with pytest.raises(UserError, match=message):
        analysis.train(Settings(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_running_a_finished_run_again_changes_no_file(settings, copy):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in copy.rglob("[!.]*")}

    before = stamps()
    analysis.train(settings, copy)
    assert stamps() == before


@pytest.mark.parametrize("cut_in", ["finish", "adopt_extension"])
def test_results_stay_whole_until_their_extension_has_finished(
    settings, reference, tmp_path, monkeypatch, cut_in
):
    def interrupt(*_):
        raise KeyboardInterrupt

    analysis.train(settings.replace(rounds=5), tmp_path)
    short = results_of(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, cut_in, interrupt)
        analysis.train(settings, tmp_path)
    assert set(analysis.load_sweep(tmp_path)["state"]) == {"finished"}
    analysis.train(settings.replace(rounds=5), tmp_path)
    assert results_of(tmp_path) == short
    analysis.train(settings, tmp_path)
    assert results_of(tmp_path) == results_of(reference)


def test_a_cut_while_an_extension_moves_in_leaves_a_run_that_ends_at_its_rounds(
    settings, reference, tmp_path, monkeypatch
):
    def move(path, target, replace=Path.replace):
        replace(path, target)
        if path.parent.name == ".extension" and target == tmp_path / "checkpoint.npz":
            raise KeyboardInterrupt

    analysis.train(settings.replace(rounds=5), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "iterdir", lambda path, listed=Path.iterdir: sorted(listed(path)))
        patch.setattr(Path, "replace", move)
        analysis.train(settings, tmp_path)
    analysis.train(settings.replace(rounds=RunFolder(tmp_path).config().rounds), tmp_path)
    assert results_of(tmp_path) == results_of(reference)


def test_an_extension_that_diverges_leaves_the_finished_run(blobs, tmp_path):
    settings = Settings(dataset=blobs, weight_decay=25, activation="tanh", rounds=2)
    analysis.train(settings, tmp_path)
    before = results_of(tmp_path)
    with pytest.raises(DivergedError):
        analysis.train(settings.replace(rounds=200), tmp_path)
    folder = RunFolder(tmp_path)
    assert (folder.outcome(200).state, folder.outcome(2).state) == ("diverged", "finished")
    assert results_of(tmp_path) == before


def test_a_run_whose_settings_are_lost_is_kept_and_trained_again(settings, reference, copy):
    (copy / "config.json").write_text("{")
    (copy / "checkpoint.npz").unlink()
    analysis.train(settings, copy)
    (kept,) = copy.glob(".damaged*")
    assert results_of(copy) == results_of(kept) == results_of(reference)
    assert analysis.load_sweep(copy)["run"].nunique() == 1


def test_threads_are_asked_for_before_tfds_can_start_its_own(blobs, tmp_path, monkeypatch):
    asked, configure = [], backend.configure

    def load_tfds(name, data_dir):
        assert asked == [(1, 1)]
        return Source.of_arrays(dict(np.load(blobs)), classification=True)

    monkeypatch.setattr(backend, "configure", lambda *own: asked.append(own) or configure(None))
    monkeypatch.setattr(public_sets, "load_tfds", load_tfds)
    analysis.train(Settings(dataset="mnist", rounds=1, threads=1), tmp_path)
    assert RunFolder(tmp_path).is_whole()

"""What the product can put right by itself gives the run of the clean table, and is said."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.encode.encoding import Encoding
from tasks.encode.inputs import Scaling
from tasks.source import MOST_CLASSES, MOST_CLIENTS
from tests.tasks.tables import assert_same_run, names_of, noise, source_of, task_of
from tff_wide.errors import UserError

RNG = np.random.default_rng(0)
CLEAN = noise(200, client=np.repeat(["St Mary", "north"], [120, 80]))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(200) + 1,
        RNG.permutation(200) * 10 + 5000,
        np.sort(RNG.choice(600, 200, replace=False)),
        np.r_[0:120, 0:80],
        [f"P-{i:x}" for i in range(200)],
        np.where(np.arange(200) == 7, 987654.0, np.nan),
        np.nan,
    ],
    ids=["count", "shuffled", "with gaps", "for each client", "text", "one cell", "empty"],
)
def test_a_column_that_can_be_no_input_is_left_out_unless_it_is_kept(values):
    task = task_of(frame := CLEAN.assign(c=values))
    assert_same_run(task, task_of(CLEAN))
    assert "Left out: 'c'" in task.summary
    np.testing.assert_array_equal(task.encoding.inputs(frame), task.encoding.inputs(CLEAN))
    assert "c" in names_of(source_of(frame, keep_columns="C"))


def test_spellings_join_the_usual_one_in_training_testing_and_predicting():
    clean = CLEAN.assign(label=CLEAN.label.map({0: "not ill", 1: "ill"}), sex=["m", "f"] * 100)
    typed, odd = clean.copy(), np.arange(200) % 7 == 0
    typed.loc[odd, "label"] = typed.label.str.title().str.replace(" ", "-") + "."
    typed.loc[odd, "client"] = typed.client.str.upper().str.replace(" ", "_")
    typed.loc[odd, "sex"] = typed.sex.str.upper()
    task = task_of(typed)
    assert_same_run(task, task_of(clean))
    assert (task.encoding.classes, task.client_names) == (("ill", "not ill"), ("St Mary", "north"))
    assert "In 'label', 2 other spellings" in task.summary
    np.testing.assert_array_equal(task.encoding.inputs(typed), task.encoding.inputs(clean))
    assert_same_run(task_of((clean[~odd], typed[odd])), task_of((clean[~odd], clean[odd])))
    assert len(task_of(typed, keep_columns="label").class_names) == 4
    arrays = task_of((clean[["a", "b"]].to_numpy(), typed.label.to_numpy()))
    assert arrays.class_names == ("ill", "not ill")


@pytest.mark.parametrize("top", ["3+", ">2", "3-5", "3 or more"])
def test_a_scale_that_ends_in_a_band_is_categories(top):
    steps = np.resize(["0", "1", "2", top], 200)
    assert len(source_of(CLEAN.assign(c=steps)).schema.levels[2]) == 4
    assert len(task_of(CLEAN.assign(label=steps)).class_names) == 4


@pytest.mark.parametrize("flags", [{}, {"folds": 4, "fold": 1}])
@pytest.mark.parametrize("as_arrays", [False, True])
def test_equal_rows_stay_on_one_side(flags, as_arrays):
    frame = pd.concat([noise(80)] * 3, ignore_index=True)
    data = (frame[["a", "b"]].to_numpy(), frame.label.to_numpy()) if as_arrays else frame
    task = task_of(data, validation_fraction=0.2, **flags)
    sides = task.data.x_train, task.data.x_validation, task.data.x_test
    assert sum(len(np.unique(x, axis=0)) for x in sides) == 80
    assert "160 rows repeat others" in task.summary


def test_rows_that_repeat_by_chance_are_drawn_one_by_one():
    coarse = pd.DataFrame(RNG.integers(3, size=(300, 3)), columns=["a", "b", "label"])
    assert source_of(coarse).groups is None
    assert source_of(coarse.assign(label=(coarse.a + coarse.b) % 2)).groups is None


def test_the_defaults_follow_the_data():
    settings = task_of(CLEAN.assign(label=RNG.normal(45, 8, 200))).settings
    assert (settings.partition, settings.clients) == ("natural", 2)
    assert (settings.input_scaling, settings.standardize_targets) == ("robust", True)
    images = task_of((RNG.random((40, 4, 4)), np.arange(40) % 2)).settings
    assert (images.partition, images.input_scaling) == ("iid", "standardize")


@given(st.integers(0, 2**32), st.sampled_from([1e4, -1e9, 1e30]), st.sampled_from([0, 0.5, 0.95]))
def test_robust_scaling_is_standardizing_of_the_cells_that_are_not_wild(seed, wild, share_of_zeros):
    rng = np.random.default_rng(seed)
    tame = rng.normal(3, 1, (1000, 1)) * (rng.random((1000, 1)) >= share_of_zeros)
    scaling = Scaling.fit("robust", np.vstack([tame, [[wild], [2 * wild]]]))
    expected = (tame - tame.mean()) / tame.std()
    np.testing.assert_allclose(scaling.apply(tame, "float64"), expected, rtol=0, atol=1e-12)
    (bound,) = np.abs(scaling.apply(np.array([[wild]]), "float64")[0])
    assert 6 <= bound <= max(6, 2 * np.abs(expected).max())


def test_the_encoding_and_the_summary_hold_nothing_of_one_person():
    row = np.arange(200)
    frame = CLEAN.assign(
        diagnosis=np.where(row < 8, "a rare disease", np.resize(["a", "b"], 200)),
        bonus=np.where(row == 11, 987654.0, 0),
        patient=np.where(row < 8, 0, row),
        label=np.where(row == 3, -4.321, RNG.normal(size=200)),
    )
    for fold in range(3):
        task = task_of(frame, group_column="patient", folds=3, fold=fold)
        stored = task.encoding.to_json()
        assert not any(s in f"{stored}{task.summary}{task.class_names}" for s in ("rare d", "4.32"))
        assert np.abs([stored["scaling"][part] for part in ("shift", "spread")]).max() < 2
        loaded = Encoding.from_json(json.loads(json.dumps(stored)))
        np.testing.assert_array_equal(loaded.inputs(frame), task.encoding.inputs(frame))


def test_too_many_clients_or_classes_are_refused():
    ids = np.arange(MOST_CLIENTS + 1)
    with pytest.raises(UserError, match=f"{MOST_CLIENTS + 1:,} clients.*limit is {MOST_CLIENTS:,}"):
        task_of(pd.DataFrame({"a": ids % 7, "client": ids, "label": ids % 2}))
    for task in ("auto", "classification"):
        texts = pd.DataFrame({"a": ids % 7, "label": [f"c{i // 5}" for i in ids]})
        for data in ((ids % 7, ids // 5), texts, texts.assign(label=ids // 5)):
            with pytest.raises(UserError, match=f"limit is {MOST_CLASSES:,}"):
                task_of(data, task=task)

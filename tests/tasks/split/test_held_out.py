import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.encode.encoding import Encoding
from tasks.settings import PARTITIONS
from tasks.split import splitters
from tasks.split.clients import NO_CLIENT
from tests.tasks import tables
from tests.tasks.tables import noise, source_of, task_of
from tff_wide.errors import UserError


def visits(rows=400):
    """Patients with unequal numbers of visits, each at one site. `x` is the row's number / 2."""
    rng = np.random.default_rng(0)
    patient = rng.integers(60, size=rows)
    return pd.DataFrame(
        {
            "x": np.arange(rows) / 2,
            "patient": patient,
            "client": patient % 4,
            "day": patient + rng.integers(30, size=rows),
            "label": rng.integers(3, size=rows),
        }
    )


VISITS = visits()


def held(frame=VISITS, **flags):
    unused = [name for name in ("patient", "day") if name not in flags.values()]
    flags = {"partition": "natural", "input_scaling": "none", "ignore_columns": unused} | flags
    return task_of(frame, **flags)


def parts(data):
    rows = [(2 * x[:, 0]).astype(int) for x in (data.x_train, data.x_validation, data.x_test)]
    assert [list(part) for part in rows[1:]] == [list(data.rows_validation), list(data.rows_test)]
    return [VISITS.iloc[part] for part in rows]


def test_the_test_fraction_takes_that_share_of_each_class():
    data = held(test_fraction=0.35).data
    assert list(data.y_test.sum(axis=0)) == list(np.bincount(VISITS.label) * 35 // 100)
    assert data.blocks_test is data.client_validation is data.class_weights is None


@pytest.mark.parametrize("group", [None, "patient"])
def test_folds_cover_the_rows_and_follow_the_test_seed_alone(group):
    tasks = [held(folds=5, fold=i, seed=i, group_column=group) for i in range(5)]
    tested = [VISITS.iloc[task.data.rows_test] for task in tasks]
    assert sorted(pd.concat(tested).index) == list(VISITS.index)
    assert np.ptp([np.bincount(fold.label) for fold in tested], axis=0).max() <= (7 if group else 1)
    if group:
        assert sum(fold.patient.nunique() for fold in tested) == VISITS.patient.nunique()
    assert held(folds=5, test_seed=0, seed=9, group_column=group).test_hash == tasks[0].test_hash
    assert held(folds=5, test_seed=1, group_column=group).test_hash != tasks[0].test_hash


@pytest.mark.parametrize("group", [None, "patient"])
def test_folds_of_a_regression_are_balanced_over_clients(group):
    tasks = [held(folds=5, fold=i, group_column=group, task="regression") for i in range(5)]
    counts = [np.bincount(task.data.client_test) for task in tasks]
    assert np.ptp(counts, axis=0).max() <= (9 if group else 1)


ALIKE = noise(9000, client=np.arange(9000) // 30, pair=np.arange(9000) // 2)
GIVEN_TEST_SET = {
    **{"x_train": ALIKE.a, "y_train": ALIKE.label, "client_train": ALIKE.client},
    **{"x_test": ALIKE.b[:3000], "y_test": ALIKE.label[::3]},
}


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"folds": 5},
        {"group_column": "pair"},
        {"group_column": "pair", "folds": 5},
        {"shuffle_clients": True},
        {"partition": "iid"},
        {"partition": "dirichlet_per_client", "alpha": 1e6},
        {"dataset": GIVEN_TEST_SET},
    ],
    ids=lambda flags: ",".join(flags),
)
def test_a_clients_held_out_labels_do_not_mirror_its_training_labels(flags, task):
    """The 300 clients are alike, so the slope is 0 with a deviation of 0.12. A mirror has 1."""
    frame = ALIKE if "group_column" in flags else ALIKE.drop(columns="pair")
    flags = {"dataset": frame, "partition": "natural", "validation_fraction": 0.2} | flags
    data = task_of(task=task, **flags).data
    trained = pd.Series(data.y_train[:, -1]).groupby(data.client_train).mean()
    for part in data.held_out.values():
        slope = pd.Series(part.y[:, -1]).groupby(part.owners).mean().cov(trained) / trained.var()
        assert abs(slope) < 0.35


def test_a_rare_label_is_on_both_sides_of_the_validation_rows():
    frame = noise(200, label=(np.arange(200) < 3).astype(int), client=np.arange(200) % 4)
    for seed in range(10):
        data = task_of(frame, partition="natural", validation_fraction=0.2, seed=seed).data
        assert data.y_train[:, 1].any() and data.y_validation[:, 1].any()


@pytest.mark.parametrize(
    ("flags", "first_rows"),
    [
        ({"folds": 5}, [10, 12, 21, 29, 35, 40, 50, 53]),
        ({"folds": 5, "group_column": "patient"}, [5, 13, 14, 16, 27, 43, 46, 49]),
        ({"group_column": "patient"}, [3, 16, 17, 18, 20, 26, 28, 35]),
    ],
)
def test_a_seed_holds_out_the_same_rows_on_every_stack(flags, first_rows):
    assert held(**flags).data.rows_test[:8].tolist() == first_rows


def test_a_fold_that_lacks_a_level_or_a_missing_cell_has_a_blank_input_for_it():
    frame = noise(60).assign(kind=["a", "b"] * 29 + ["a", "rare"], dose=[np.nan, *range(59)])
    task_of = functools.partial(tables.task_of, min_category_rows=1)
    whole = task_of(frame, folds=3).data.input_shape
    blanks = []
    for fold in range(3):
        task = task_of(frame, folds=3, fold=fold)
        data, blanks = task.data, [*blanks, task.encoding.features.blanks]
        assert data.input_shape == whole
        assert blanks[-1] == np.isin([0, 59], data.rows_test).sum()
        x = Encoding.from_json(task.encoding.to_json()).inputs(frame)
        assert np.array_equal(x[data.rows_test], data.x_test)
        assert x.any(axis=0).tolist() == [True] * (whole[0] - blanks[-1]) + [False] * blanks[-1]
    assert sum(blanks) == 2


def test_all_folds_say_the_same_of_a_lone_class():
    frame = pd.concat([noise(60)] * 2 + [noise(1, label=7)])
    for fold in range(3):
        summary = task_of(frame, folds=3, fold=fold, keep_columns="label").summary
        assert "has 1 test row over all folds. All rows of 7 are held out together" in summary


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_group_is_in_one_part_and_at_one_client(partition):
    flags = {"group_column": "patient", "validation_fraction": 0.25, "partition": partition}
    task, control = held(**flags), held(**flags, shuffle_clients=True).data
    data, frames = task.data, parts(task.data)
    owners = (data.client_train, data.client_validation, data.client_test)
    assert sum(frame.patient.nunique() for frame in frames) == VISITS.patient.nunique()
    for frame, clients in zip(frames, owners, strict=True):
        assert frame.assign(owner=clients).groupby("patient").owner.nunique().max() == 1
    assert len(frames[2]) == pytest.approx(80, rel=0.2)
    assert list(pd.factorize(data.blocks_test)[0]) == list(pd.factorize(frames[2].patient)[0])
    assert list(control.rows_validation) == list(data.rows_validation)
    assert frames[0].assign(owner=control.client_train).groupby("patient").owner.nunique().max() > 1
    assert data.input_shape == (1,)
    assert "whole groups of 'patient'" in task.held_out


def test_held_out_clients_are_nobodys():
    task = held(group_column="client", validation_fraction=0.3)
    assert {*task.data.client_test, *task.data.client_validation} == {NO_CLIENT}
    assert np.count_nonzero(task.data.sizes) == 2
    assert "new clients" in task.held_out


@pytest.mark.parametrize("group", [None, "patient"])
def test_the_latest_rows_are_held_out(group):
    data = held(time_column="day", group_column=group, validation_fraction=0.25).data
    times = VISITS.groupby("patient").day.transform("min") if group else VISITS.day
    train, validation, test = (times[frame.index] for frame in parts(data))
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert (len(validation), len(test)) == pytest.approx((80, 80), abs=12)
    stretches = test.groupby(data.blocks_test).agg(["min", "max"]).to_numpy()
    assert 5 < len(stretches) <= 40
    assert (stretches[1:, 0] > stretches[:-1, 1]).all()


def test_other_groups_or_times_are_other_data():
    frame = noise(p=np.arange(100) // 4, q=np.arange(100) % 25)
    readings = [{}, {"client_column": "p"}, {"time_column": "p"}, {"time_column": "q"}]
    readings += [{"group_column": "p"}, {"group_column": "q"}]
    assert (
        len({source_of(frame, ignore_columns="p,q", **flags).digest() for flags in readings}) == 6
    )


def test_arrays_have_groups_and_a_given_test_set_is_checked():
    rows = np.arange(40)
    arrays = {"x_train": rows / 3, "y_train": rows % 2, "group_train": rows // 4}
    assert len(set(task_of(arrays, clients=2).data.rows_test // 4)) == 2
    arrays |= {"x_test": rows[:4] / 7, "y_test": rows[:4] % 2}
    with pytest.raises(UserError, match="names no groups"):
        task_of(arrays)
    with pytest.raises(UserError, match="2 of the 4 test rows are of groups"):
        task_of(arrays := arrays | {"group_test": [9, 9, 10, 10]})
    task = task_of(arrays, keep_columns="group")
    assert (list(task.data.rows_test), list(task.data.blocks_test)) == (
        [0, 1, 2, 3],
        [9, 9, 10, 10],
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"folds": 5, "group_column": "client"},
            "5 groups or more, but --group_column=client has 4",
        ),
        ({"folds": 401}, "--folds=401 needs 401 rows"),
        ({"time_column": "one"}, "2 times or more, but --time_column=one has 1"),
        ({"group_column": "one"}, "--group_column=one has 1"),
        ({"time_column": "two", "validation_fraction": 0.2}, "--validation_fraction=0.2 needs 2"),
        ({"folds": 2, "time_column": "day"}, "does not go with --time_column"),
        ({"folds": 2, "test_per_class": 1}, "does not go with --test_per_class"),
        ({"folds": 2, "fold": 2}, "--fold=2 needs --folds=3"),
        ({"group_column": "label"}, "--group_column both name"),
        ({"group_column": "client", "partition": "iid"}, "--partition=natural"),
        ({"group_column": "gaps"}, "Give each row a group"),
        ({"time_column": "gaps"}, "Give each row a time"),
        ({"class_weight": "9:2"}, "--class_weight names '9'"),
        ({"class_weight": "1:0"}, "--class_weight must be"),
        ({"class_weight": "balanced", "task": "regression"}, "--class_weight needs classes"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, message):
    frame = VISITS.assign(one=1, two=VISITS.day % 2, gaps=VISITS.day.where(VISITS.day > 20))
    with pytest.raises(UserError, match=message):
        held(frame, **flags)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 6)] * 2), min_size=2, max_size=40), st.data())
def test_no_part_is_empty_whatever_the_groups(table, data):
    strata, groups = np.array([(0, 7), *table]).T
    count, rng = data.draw(st.integers(2, len(set(groups)))), np.random.default_rng(0)
    fraction = data.draw(st.floats(0.01, 0.99))
    for found, wanted in (
        (splitters.folds_of_groups(strata, groups, count, rng), count),
        (splitters.share_of_groups(strata, groups, fraction, rng), 2),
        (splitters.latest(groups, fraction), 2),
    ):
        assert len(set(found)) == wanted
        assert len(set(zip(groups, found, strict=True))) == len(set(groups))
    count = data.draw(st.integers(2, len(strata)))
    assert set(splitters.folds(strata, count, rng)) == set(range(count))


def test_class_weights_come_from_the_training_rows():
    data = held(class_weight="balanced", validation_fraction=0.3, dtype="float64").data
    np.testing.assert_allclose(data.class_weights * data.y_train.mean(axis=0), 1 / 3, rtol=1e-14)
    assert list(held(class_weight={2: 5, 0: 0.5}, classes="2,1,0").data.class_weights) == [
        5,
        1,
        0.5,
    ]

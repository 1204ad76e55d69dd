import dataclasses

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.settings import PARTITIONS, READER_SETTINGS, TaskSettings
from tasks.split import clients
from tests.tasks.tables import noise, task_of
from tff_wide.errors import UserError

ROWS = np.arange(300)
# An example's first input is its row, and its client follows from that.
SITES = np.repeat([0, 1, 2, 3], [200, 60, 30, 10])
ARRAYS = {"x_train": ROWS * 1.0, "y_train": ROWS % 3, "client_train": SITES}


def rows_of(x):
    return x[:, 0].astype(int)


def split(**settings):
    return task_of(ARRAYS, input_scaling="none", **settings)


def test_shards_give_each_client_equal_parts_of_few_classes():
    arrays = {"x_train": np.arange(1000.0), "y_train": np.arange(1000) % 10}
    for each in (1, 2, 4):
        counts = task_of(
            arrays, partition="shards", clients=20, classes_per_client=each
        ).class_counts
        assert set(counts.sum(axis=1)) == {40}
        assert (counts % (40 // each) == 0).all()
        assert (counts > 0).sum(axis=1).max() == each
    with pytest.raises(UserError, match="--classes_per_client=81 and 10 clients make more shards"):
        task_of(arrays, partition="shards", classes_per_client=81)


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_split_and_its_control_differ_only_in_who_holds_a_row(partition):
    own, control = (
        task_of(ARRAYS, partition=partition, validation_fraction=0.2, shuffle_clients=shuffle).data
        for shuffle in (False, True)
    )
    for name in ("x_train", "y_train", "x_validation", "y_validation", "x_test", "y_test", "sizes"):
        np.testing.assert_array_equal(getattr(own, name), getattr(control, name))
    assert (own.client_train != control.client_train).any()


def test_the_control_mixes_the_classes():
    counts = split(partition="class_exclusive", clients=3, shuffle_clients=True).class_counts
    assert np.abs(counts - 80 / 3).max() < 12


def test_validation_takes_its_share_of_each_client_and_nothing_is_fitted_on_it():
    whole, held = (
        split(partition="natural").data,
        split(partition="natural", validation_fraction=0.25).data,
    )
    validation = rows_of(held.x_validation)
    assert sorted([*validation, *rows_of(held.x_train)]) == list(rows_of(whole.x_train))
    assert list(np.bincount(SITES[validation])) == list(np.floor(whole.sizes / 4 + 0.5))
    assert list(held.y_validation.argmax(axis=1)) == list(validation % 3)
    assert whole.x_validation is None
    scaled = task_of(ARRAYS, partition="natural", validation_fraction=0.25, dtype="float64").data
    train = rows_of(held.x_train)
    np.testing.assert_allclose(scaled.x_validation[:, 0], (validation - train.mean()) / train.std())


def test_validation_leaves_each_client_a_row_and_is_never_empty():
    assert list(split(partition="natural", validation_fraction=0.999).data.sizes) == [1] * 4
    with pytest.raises(UserError, match=r"--validation_fraction=0\.001 holds out no row"):
        split(validation_fraction=0.001)


def test_the_test_seed_alone_chooses_the_test_rows():
    fixed = [split(seed=seed, test_seed=7, test_per_class=5, partition="iid") for seed in (0, 1)]
    assert fixed[0].test_hash == fixed[1].test_hash == split(seed=7, test_per_class=5).test_hash
    assert (fixed[0].data.client_train != fixed[1].data.client_train).any()
    assert split(seed=0).test_hash != split(seed=1).test_hash


def test_test_rows_keep_the_datas_ids():
    data = split(partition="natural").data
    assert list(data.client_test) == list(SITES[rows_of(data.x_test)])
    tested = ARRAYS | {"x_test": ROWS[:3], "y_test": ROWS[:3], "client_test": ["3", "9", "1"]}
    assert list(task_of(tested, partition="natural").data.client_test) == [3, clients.NO_CLIENT, 1]


@given(
    counts=st.lists(st.tuples(st.integers(0, 50), st.integers(1, 50)), min_size=1, max_size=8),
    tested=st.tuples(st.integers(0, 40), st.integers(0, 40)),
    seed=st.integers(0, 9),
)
def test_other_test_rows_are_dealt_by_class_shares(counts, tested, seed):
    counts, groups = np.array([(1, 0), *counts]), np.repeat([0, 1], tested)
    dealt = np.zeros_like(counts)
    np.add.at(dealt, (clients.by_shares(groups, counts, seed), groups), 1)
    assert (np.abs(dealt - counts / counts.sum(axis=0) * tested) < 1).all()


def test_a_mix_without_chance_is_the_posterior_mean():
    rng, shares, concentration = np.random.default_rng(0), np.array([0.5, 0.3, 0.2]), 10
    sizes = rng.integers(60, size=(3000, 1))
    counts = rng.multinomial(sizes[:, 0], rng.dirichlet(concentration * shares, len(sizes)))
    expected = sizes * (counts + concentration * shares) / (sizes + concentration)
    np.testing.assert_allclose(clients.without_chance(counts), expected, rtol=0, atol=0.3)
    exclusive = np.diag([40, 0, 7])
    np.testing.assert_allclose(clients.without_chance(exclusive), exclusive, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_every_client_of_a_table_with_categories_gets_a_test_row(seed):
    frame = noise(120, kind=["u", "v"] * 60, client=np.arange(120) // 8)
    data = task_of(frame, partition="natural", seed=seed).data
    assert set(data.client_test) == set(np.flatnonzero(data.sizes)) == set(range(15))
    assert list(data.y_test.sum(axis=0)) == list(np.bincount(frame.label) // 5)


PINNED = {
    "partition=iid": ([0, 2, 3, 7, 16, 17], "120133201123232033102010", "031220"),
    "partition=dirichlet": ([0, 2, 3, 7, 16, 17], "200232003002203222200300", "202020"),
    "partition=dirichlet_per_client": ([0, 2, 3, 7, 16, 17], "321030213210023031021321", "010231"),
    "partition=shards": ([0, 2, 3, 7, 16, 17], "100132021321203230130132", "201132"),
    "partition=class_exclusive": ([0, 2, 3, 7, 16, 17], "220313203203321321321320", "303221"),
    "partition=dirichlet shuffle_clients=1 validation_fraction=0.3": (
        [0, 2, 3, 7, 16, 17],
        "02032000222203003",
        "030220",
    ),
    "partition=iid train_per_class=4 test_per_class=1": ([3, 7, 17], "013322020311", "130"),
}


@pytest.mark.parametrize("case", PINNED)
def test_a_seed_gives_the_same_split_under_every_numpy(case):
    assert pinned(case) == PINNED[case]


def pinned(case):
    """The test rows, and the client of each training row and test row, as text."""
    rows = np.arange(30)
    arrays = {"x_train": rows, "y_train": np.array(["c10", "c2", "b"])[rows % 3]}
    flags = dict(flag.split("=") for flag in case.split())
    data = task_of(arrays, input_scaling="none", clients=4, alpha=0.5, seed=3, **flags).data
    parts = (data.client_train, data.client_test)
    return list(map(int, rows_of(data.x_test))), *("".join(map(str, part)) for part in parts)


@pytest.mark.parametrize(
    ("changes", "idle"),
    [
        ({"alpha": 0.5, "classes_per_client": 3}, ["alpha", "classes_per_client"]),
        ({"alpha": 0.5, "partition": "dirichlet_per_client"}, []),
        ({"classes_per_client": 3, "partition": "shards"}, []),
        ({"data_dir": "d", "sequences": True}, ["data_dir", "sequences"]),
        ({"data_dir": "d", "dataset": "mnist:3.0.1"}, []),
        ({"dataset": "d.parquet", "encoding": "utf-8"}, ["encoding"]),
        ({"dataset": "d.npz", "sequences": True}, []),
    ],
)
def test_idle_flags_are_named(changes, idle):
    settings = TaskSettings(**changes)
    assert [sentence.split()[0] for sentence in settings.idle_flags()] == [f"--{n}" for n in idle]
    assert set(changes) & set(settings.unused()) == set(idle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_dir": "gs://bucket/data"}, "--data_dir=gs://bucket/data is an address"),
        ({"dataset": "s3://bucket/d.csv"}, "--dataset=s3://bucket/d.csv is an address"),
        ({"dataset": "mnist", "test_dataset": "t.csv"}, "--test_dataset needs a table"),
        ({"missing_values": "-9"}, "--missing_values needs a table"),
        ({"input_shape": "8x8"}, "--input_shape must be"),
    ],
)
def test_settings_that_cannot_be_served_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        TaskSettings(**changes)


def test_reader_settings_are_settings():
    assert set(READER_SETTINGS) < {field.name for field in dataclasses.fields(TaskSettings)}


def test_new_clients_take_no_part_and_all_their_rows_are_tested_once():
    tested = []
    for group in range(4):
        data = split(new_clients=group, validation_fraction=0.2).data
        assert set(data.client_test) == {group} and not data.sizes[group]
        assert group not in SITES[[*rows_of(data.x_train), *rows_of(data.x_validation)]]
        assert (data.y_test.argmax(axis=1) == rows_of(data.x_test) % 3).all()
        tested += rows_of(data.x_test).tolist()
    assert sorted(tested) == ROWS.tolist()
    with pytest.raises(UserError, match="leaves no client to test on"):
        split(new_clients=4)


def test_new_clients_are_tested_only_on_their_latest_rows():
    table = pd.DataFrame({"x": ROWS % 7, "day": ROWS, "client": ROWS % 5, "label": ROWS % 2})
    data = task_of(table, time_column="day", new_clients=0).data
    assert data.rows_test.tolist() == list(range(240, 300, 5))

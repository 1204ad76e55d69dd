import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import random_data
from tff_wide.backend import tf
from tff_wide.data import round_examples
from tff_wide.federated.batches import draw_augmentations, flip_and_crop
from tff_wide.plans import NO_EXAMPLE, Planner, plan_round
from tff_wide.settings import TrainingSettings


def batches_of(plan):
    return dict(zip(plan.clients, plan.batches, strict=True))


@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any),
    batch=st.integers(0, 12),
    steps=st.integers(1, 9),
)
def test_batches_are_whole_and_a_clients_own(sizes, batch, steps):
    data = random_data(sizes=sizes)
    drawn = batches_of(plan_round(data, TrainingSettings(batch_size=batch, local_steps=steps), 1))
    assert list(drawn) == list(np.flatnonzero(sizes))
    for client, batches in drawn.items():
        size = sizes[client]
        assert (data.client_train[batches] == client).all()
        assert batches.shape == ((steps, batch) if 0 < batch < size else (1, size))
        first_pass = batches[: size // batches.shape[1]]
        assert len(np.unique(first_pass)) == first_pass.size


@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any),
    batch=st.integers(0, 12),
    epochs=st.integers(1, 3),
)
def test_each_epoch_is_one_pass_and_takes_no_idle_step(sizes, batch, epochs):
    data, settings = (
        random_data(sizes=sizes),
        TrainingSettings(batch_size=batch, local_epochs=epochs),
    )
    for client, _, steps, batches in zip(*plan_round(data, settings, 1), strict=True):
        taken = batches[np.arange(steps) % len(batches)]
        assert (taken[:, 0] != NO_EXAMPLE).all()
        assert (taken != NO_EXAMPLE).sum() == round_examples(data, settings)[client]
        for epoch in taken.reshape(epochs, -1):
            assert sorted(epoch[: sizes[client]]) == list(data.members[client])
            assert (epoch[sizes[client] :] == NO_EXAMPLE).all()


@given(sizes=st.lists(st.integers(1, 30), min_size=2, max_size=4), batch=st.integers(0, 12))
def test_a_round_is_the_same_alone_and_in_a_block(sizes, batch):
    settings = TrainingSettings(batch_size=batch, clients_per_round=2)
    plan = Planner(random_data(sizes=sizes), settings)
    block, each = plan(range(3, 6)), [plan(range(r, r + 1)) for r in range(3, 6)]
    assert np.array_equal(block.rows, np.concatenate([alone.rows for alone in each]))
    tables = np.concatenate([alone.table for alone in each])
    assert np.array_equal(np.delete(block.table, 4, 2), np.delete(tables, 4, 2))
    assert len(np.unique(block.table[..., 5:])) == 12


@pytest.mark.parametrize("size", [97, 120, 128])
def test_a_batchs_mean_varies_as_that_of_a_sample_without_replacement(size):
    """Also where a client's rows are sorted, or alternate between two values."""
    data, settings = random_data(sizes=(size,)), TrainingSettings(batch_size=16)
    planners = (Planner(data, dataclasses.replace(settings, seed=seed)) for seed in range(60))
    rows = np.concatenate([plan(range(1, 101)).rows for plan in planners]).reshape(-1, 16)
    np.testing.assert_allclose(np.bincount(rows.ravel()), rows.size / size, rtol=0.04)
    for values in (np.arange(size), np.arange(size) % 2):
        expected = values.var() / 16 * (size - 16) / (size - 1)
        assert values[rows].mean(axis=1).var() == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("size", [24, 30, 31])
def test_within_one_seed_all_pairs_of_rows_meet_about_equally_often(size):
    plan = Planner(random_data(sizes=(size,)), TrainingSettings(batch_size=8, local_steps=3))
    batches = plan(range(1, 3001)).rows.reshape(-1, 8)
    present = np.eye(size)[batches].sum(axis=1)
    met = (present.T @ present)[np.triu_indices(size, 1)]
    assert 0.6 * met.mean() < met.min() and met.max() < 1.4 * met.mean()
    assert len(np.unique(present, axis=0)) > 0.75 * len(batches)


def test_each_epoch_is_shuffled_afresh():
    plan = plan_round(random_data(sizes=(20,)), TrainingSettings(batch_size=4, local_epochs=2), 1)
    first, second = plan.batches[0].reshape(2, 20)
    assert list(first) != list(second)


def test_batches_depend_on_seed_client_and_round_only():
    data = random_data(sizes=(40, 40, 40))

    def drawn(round_=1, **changes):
        return batches_of(plan_round(data, TrainingSettings(batch_size=4, **changes), round_))

    ((client, sampled),) = drawn(clients_per_round=1, width_factor=9, algorithm="scaffold").items()
    assert np.array_equal(sampled, drawn()[client])
    assert not np.array_equal(drawn()[0], drawn(round_=2)[0])
    assert not np.array_equal(drawn()[0], drawn(seed=1)[0])


def test_cohorts_are_uniform_over_the_clients_that_have_data():
    data, settings = random_data(sizes=(1, 0, 5, 50)), TrainingSettings(clients_per_round=2)
    counts = np.bincount(
        np.concatenate([plan_round(data, settings, r).clients for r in range(600)])
    )
    assert counts[1] == 0
    np.testing.assert_allclose(counts[[0, 2, 3]], 400, atol=40)


def test_augmentation_gives_every_flip_and_shift_and_nothing_else():
    image = np.arange(1.0, 61).reshape(5, 6, 2)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    expected = {
        padded[top : top + 5, left : left + 6][:, ::way].tobytes()
        for top in range(9)
        for left in range(9)
        for way in (1, -1)
    }
    draws = draw_augmentations([3000], tf.constant([1, 2], tf.int64))
    drawn = flip_and_crop(tf.constant(np.tile(image, (3000, 1, 1, 1))), draws)
    assert {result.tobytes() for result in drawn.numpy()} == expected

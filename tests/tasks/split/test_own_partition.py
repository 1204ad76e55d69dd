"""`--partition` as a user's function."""

import numpy as np
import pytest

from tasks.settings import TaskSettings
from tests.tasks.tables import task_of
from tff_wide.errors import UserError

ROWS = np.arange(600)
ARRAYS = {"x_train": ROWS * 1.0, "y_train": ROWS % 3}


def quantity_skew(x, y, clients, rng):
    return rng.choice(clients, len(y), p=rng.dirichlet([2.0] * clients))


def test_a_file_a_module_and_an_object_give_the_same_split(tmp_path):
    (tmp_path / "mine.py").write_text(f"from {__name__} import quantity_skew\n")
    forms = (quantity_skew, f"{__name__}:quantity_skew", f"{tmp_path}/mine.py:quantity_skew")
    first, *others = (task_of(ARRAYS, partition=form).data.client_train for form in forms)
    assert len(set(first)) == 10
    assert all(np.array_equal(first, other) for other in others)


def test_each_seed_draws_anew():
    sizes = [
        task_of(ARRAYS, partition=quantity_skew, seed=s).data.sizes.tolist() for s in (0, 0, 1)
    ]
    assert sizes[0] == sizes[1] != sizes[2]


def test_the_function_gets_raw_training_rows_and_cannot_change_them():
    def by_size(x, y, clients, rng):
        np.testing.assert_array_equal(y, x[:, 0] + 0.5)
        large = x[:, 0] >= 200
        x[:], y[:] = 0, 0
        return large

    arrays = ARRAYS | {"y_train": ROWS + 0.5}
    raw = {"input_scaling": "none", "standardize_targets": False}
    data = task_of(arrays, partition=by_size, clients=2, **raw).data
    np.testing.assert_array_equal(data.client_train, data.x_train[:, 0] >= 200)
    np.testing.assert_array_equal(data.y_train, data.x_train + 0.5)


def test_test_rows_follow_each_clients_classes_and_the_control_mixes_them():
    split, control = (
        task_of(ARRAYS, partition=lambda x, y, clients, rng: y, clients=3, shuffle_clients=shuffle)
        for shuffle in (False, True)
    )
    np.testing.assert_array_equal(split.data.client_test, split.data.y_test.argmax(axis=1))
    np.testing.assert_array_equal(control.data.sizes, split.data.sizes)
    np.testing.assert_array_equal(control.data.x_test, split.data.x_test)
    assert np.abs(control.class_counts - 160 / 3).max() < 20
    assert np.bincount(control.data.client_test).tolist() == [40] * 3


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: 1 / 0, "failed: ZeroDivisionError"),
        (
            lambda y: y[1:],
            r"must return .* 0 to 9 of shape \[480\]. It returned int64 of shape \[479",
        ),
        (lambda y: y / 2, "must return .* integers .* It returned float64"),
        (lambda y: None, r"must return .* It returned object of shape \[\]"),
        (lambda y: y - 1, "must return .* It returned numbers from -1 to 1"),
        (lambda y: y * 5, "must return .* It returned numbers from 0 to 10"),
    ],
    ids=range(6),
)
def test_a_faulty_function_is_named(result, message):
    def faulty(x, y, clients, rng):
        return result(y)

    with pytest.raises(UserError, match=f"--partition=<faulty> {message}") as refusal:
        task_of(ARRAYS, partition=faulty)
    assert refusal.value.notice.code == "own_part"


def test_a_misspelt_name_lists_the_built_in_splits():
    with pytest.raises(UserError, match="--partition must be one of iid, dirichlet"):
        TaskSettings(partition="dirichle")

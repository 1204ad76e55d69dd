import collections
import pickle

import numpy as np
import pandas as pd
import pytest

from tasks.settings import TaskSettings
from tasks.task import load_task
from tests.tasks.tables import (
    assert_same_run,
    names_of,
    noise,
    patients,
    source_of,
    task_of,
)
from tff_wide.errors import UserError

X = np.random.default_rng(0).normal(size=(30, 4, 4))
Y, CLIENTS = np.arange(30) % 3, np.repeat(["a", "b", "c"], 10)
ARRAYS = {"x_train": X, "y_train": Y, "client_train": CLIENTS}


class Clients:
    """What a TFF ClientData offers, over arrays in any structure."""

    client_ids = ("a", "b", "c")

    def __init__(self, structure, prepare=lambda dataset: dataset):
        self.structure, self.prepare = structure, prepare

    def create_tf_dataset_for_client(self, client_id):
        from tff_wide.backend import tf

        own = tf.nest.map_structure(lambda array: array[client_id == CLIENTS], self.structure)
        return self.prepare(tf.data.Dataset.from_tensor_slices(own))


def test_a_dict_is_read_as_an_archive_is(tmp_path):
    np.savez(tmp_path / "d.npz", **ARRAYS)
    as_users_hold_them = {
        "X_train": X.tolist(),
        "y_train": pd.Series(Y),
        "client_train": pd.Series(CLIENTS),
    }
    assert_same_run(task_of(as_users_hold_them), task_of(tmp_path / "d.npz"))


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (Clients((X, Y)), {}),
        (Clients(collections.OrderedDict(label=Y, pixels=X)), {}),
        (Clients({"x": X, "y": Y[:, None]}, lambda dataset: dataset.batch(4)), {}),
        (
            Clients({"image": X, "fine": Y, "coarse": Y}),
            {"label_column": "fine", "ignore_columns": "coarse"},
        ),
    ],
    ids=["pairs", "dicts", "batches", "named"],
)
def test_client_data_gives_its_examples_and_ids(data, settings):
    assert source_of(data, **settings).digest() == source_of(ARRAYS).digest()


def test_client_data_of_single_values_is_a_table():
    columns = {"dose": X[:, 0, 0], "ward": np.array(["día", "night"])[Y % 2], "label": Y}
    frame = pd.DataFrame(columns | {"client": CLIENTS})
    assert source_of(Clients(columns)).digest() == source_of(frame).digest()


def test_a_pair_of_client_data_gives_each_client_its_test_rows():
    task = task_of((Clients((X, Y)), Clients((X + 1, Y), lambda d: d.take(2))), partition="natural")
    assert list(task.data.client_test) == [0, 0, 1, 1, 2, 2]


def test_a_function_may_return_any_of_these(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "from tests.tasks.tables import patients\ndef load():\n    return patients()\n"
    (tmp_path / "my_data.py").write_text(code, encoding="utf-8")
    assert_same_run(task_of("my_data:load"), task_of(patients()))
    assert_same_run(task_of(patients), task_of(patients()))


def test_a_frames_index_is_no_input_but_may_hold_the_clients():
    frame = patients().set_index("client")
    assert source_of(frame, client_column="client").digest() == source_of(patients()).digest()
    assert names_of(source_of(frame)) == ["age", "dose", "smoker", "ward"]


def test_pandas_own_types_read_like_plain_ones():
    typed = patients().convert_dtypes().astype({"ward": "category", "label": "category"})
    assert source_of(typed).digest() == source_of(patients()).digest()
    coded = noise(c=[1, 2, 3, 4] * 25)
    by_flag = source_of(coded, categorical_columns="c")
    assert source_of(coded.astype({"c": "category"})).digest() == by_flag.digest()


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (X, "cannot read a ndarray"),
        ((noise(), ARRAYS), "training set is a table and the test set is arrays"),
        (noise(0), "holds no data"),
        (noise(c=[["u", "v"]] * 100), "column 'c' holds several values in a cell"),
        ({"images": X, "labels": Y}, "no array x_train. It has: images, labels"),
        ({"x_train": [[1], [1, 2]], "y_train": [0, 1]}, "x_train is not an array"),
        (ARRAYS | {"y_train": ["a", None, "b"] * 10}, "y_train, row 1 .* is missing"),
        (ARRAYS | {"y_train": X[:, 0] > 0}, "Several labels for one example are not supported"),
        (
            {"x_train": np.arange(90).reshape(30, 3), "y_train": np.arange(1, 91).reshape(30, 3)},
            "one for each token",
        ),
        (Clients({"a": X, "b": X, "label": Y}), "features a, b .*--ignore_columns"),
        (Clients({"a": X, "b": Y}), "--label_column, one of: a, b"),
        (Clients((X, Y), lambda dataset: dataset.repeat()), "repeats for ever"),
        (lambda: 1 / 0, "--dataset=<lambda> failed: ZeroDivisionError"),
        (lambda: None, "cannot read a NoneType"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_is_explained(dataset, message):
    with pytest.raises(UserError, match=message):
        task_of(dataset)


def test_a_source_survives_pickling_with_what_it_has_cached():
    settings = TaskSettings(dataset=pd.concat([patients()] * 3))
    source = source_of(settings.dataset)
    task = load_task(settings, source)
    again = load_task(settings, pickle.loads(pickle.dumps(source)))
    assert_same_run(task, again)
    assert again.summary == task.summary and "120 rows repeat others" in task.summary


def full_batches(dataset):
    return dataset.batch(5, drop_remainder=True).prefetch(1)


@pytest.mark.parametrize("y", [Y, X[:, 1, 1]], ids=["classes", "targets"])
def test_full_batches_are_batches(y):
    arrays = ARRAYS | {"x_train": X[:, 0], "y_train": y}
    assert source_of(Clients((X[:, 0], y), full_batches)).digest() == source_of(arrays).digest()


def test_elements_that_may_be_batches_are_said_to_be_taken_so():
    assert "read as a batch" in source_of(Clients((X, X[:, 0]))).notes[0]
    shaped = source_of(Clients((X, X[:, 0])), input_shape="4,4")
    assert (shaped.y_train.shape, shaped.notes) == ((30, 4), ())
    assert not source_of(Clients((X, X[:, 0])), sequences=True).notes


def test_arrays_refuse_the_clients_or_the_time_that_they_lack():
    for flag in ("client_column", "time_column"):
        with pytest.raises(UserError, match=f"--{flag} needs a table"):
            source_of((X, Y), **{flag: "site"})


def test_pairs_and_datasets_are_read_and_predicted_from():
    dataset = Clients((X, Y)).create_tf_dataset_for_client("a")
    task = task_of({"x_train": X[:10], "y_train": Y[:10]}, clients=2, folds=2)
    for form in ((X[:10], Y[:10]), dataset, dataset.batch(4)):
        assert source_of(form).digest() == task.data_hash
        np.testing.assert_array_equal(task.encoding.inputs(form), task.encoding.inputs(X[:10]))
    assert "is shuffled" in source_of(dataset.shuffle(10)).notes[0]
    with pytest.raises(UserError, match="shuffled"):
        task.encoding.inputs(dataset.shuffle(10))


def test_a_frame_may_come_with_its_labels_apart():
    frame = patients().rename(columns={"age": "y"})
    pair = (frame.drop(columns="label"), frame.label)
    assert source_of(pair).digest() == source_of(frame, label_column="label").digest()


def test_two_frames_are_said_to_be_the_pair():
    assert "two clients, give a dict" in task_of([noise(), noise(20)]).summary

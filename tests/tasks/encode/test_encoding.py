import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tasks.encode.encoding import Encoding
from tests.tasks.tables import noise, patients, task_of
from tff_wide.errors import DamagedError, UserError

TRAIN, TEST = patients(), patients(20, seed=1)


def stored(task):
    return Encoding.from_json(json.loads(json.dumps(task.encoding.to_json(), allow_nan=False)))


@pytest.fixture(scope="module")
def task():
    return task_of((TRAIN, TEST), dtype="float64")


def test_inputs_are_those_of_scikit_learns_pipeline(task):
    def numbers():
        return make_pipeline(SimpleImputer(strategy="median"), StandardScaler())

    oracle = make_column_transformer(
        (numbers(), ["age", "dose"]),
        (MissingIndicator(), ["dose"]),
        (numbers(), ["smoker"]),
        (OneHotEncoder(sparse_output=False), ["ward"]),
    ).fit(TRAIN.astype({"smoker": float}))
    for x, frame in ((task.data.x_train, TRAIN), (task.data.x_test, TEST)):
        np.testing.assert_allclose(x, oracle.transform(frame.astype({"smoker": float})), atol=1e-13)


def test_raw_rows_in_any_form_give_the_inputs_of_training(task, tmp_path):
    TEST.drop(columns="label").to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    TEST.to_csv(tmp_path / "new.data")
    for rows in (
        tmp_path / "new.data",
        TEST.iloc[:, ::-1].rename(columns=str.upper),
        TEST.to_dict("records"),
        TEST.to_dict("list"),
        TEST.iloc[:, :4].to_numpy(),
        TEST.iloc[:, :4].to_numpy().tolist(),
        tmp_path / "new.csv",
    ):
        np.testing.assert_array_equal(stored(task).inputs(rows), task.data.x_test)
    for one in (TEST.iloc[3], TEST.iloc[3].to_dict()):
        np.testing.assert_array_equal(stored(task).inputs(one), task.data.x_test[3:4])


def test_what_training_never_saw(task):
    row = {"age": None, "dose": 0.5, "smoker": True, "ward": "roof"}
    (x,) = stored(task).inputs([row])
    assert x[0] == pytest.approx((TRAIN.age.median() - TRAIN.age.mean()) / TRAIN.age.std(ddof=0))
    assert list(x[-4:]) == [0, 0, 0, 0]
    with pytest.raises(UserError, match="the input columns 'dose', 'ward' are lacking"):
        stored(task).inputs(TEST[["age", "smoker"]])
    with pytest.raises(UserError, match="column 'age': 'old' is not a finite number"):
        stored(task).inputs([row | {"age": "old"}])
    with pytest.raises(UserError, match="the 4 input columns in order"):
        stored(task).inputs(np.zeros((2, 7)))


def test_numbers_that_are_categories_match_in_any_type():
    task = task_of(noise(c=[1, 2, 3, -9] * 25), categorical_columns="c", missing_values="-9")
    rows = [{"a": 0, "b": 0, "c": value} for value in (2, 2.0, "02", -9.0, None)]
    assert stored(task).inputs(rows)[:, 2:].argmax(axis=1).tolist() == [1, 1, 1, 3, 3]


@pytest.mark.parametrize("scaling", ["robust", "standardize", "unit_interval", "unit_norm", "none"])
@pytest.mark.parametrize("shape", [(), (6,), (5, 5), (3, 5, 5), (5, 5, 3)])
def test_arrays_are_taken_in_the_users_layout(shape, scaling):
    x, y = np.random.default_rng(0).integers(256, size=(20, *shape)), np.arange(20) % 2
    task = task_of(
        {"x_train": x, "y_train": y, "x_test": x[:4] + 1, "y_test": y[:4]}, input_scaling=scaling
    )
    np.testing.assert_array_equal(stored(task).inputs(x), task.data.x_train)
    with pytest.raises(UserError, match=r"not one of shape \(2, 7\)"):
        stored(task).inputs(np.zeros((2, 7)))


def test_a_table_of_pixels_predicts_from_rows_or_images():
    images = np.random.default_rng(0).integers(256, size=(20, 4, 4))
    frame = pd.DataFrame(images.reshape(20, -1)).assign(label=np.arange(20) % 2)
    task = task_of((frame, frame), input_shape="4,4,1", group_column="none")
    for rows in (frame, images, images.reshape(20, -1)):
        np.testing.assert_array_equal(stored(task).inputs(rows), task.data.x_train)


@pytest.mark.parametrize("own", [[3, 10], [0.0, 1.0], [False, True], ["1", "2"], [" no", " yes"]])
def test_labels_come_back_as_the_user_gave_them(own):
    labels = stored(task_of(noise(label=own * 50))).labels([1, 0]).tolist()
    assert [(type(label), label) for label in labels] == [(type(v), v) for v in own[::-1]]


@pytest.mark.parametrize("own", [[3, 10], [False, True], ["no", "yes"]])
def test_labels_of_files_have_their_natural_types(tmp_path, own):
    noise(label=own * 50).to_csv(tmp_path / "d.csv", index=False)
    np.savez(tmp_path / "d.npz", x_train=noise().a, y_train=own * 50)
    for name in ("d.csv", "d.npz"):
        labels = stored(task_of(tmp_path / name)).labels([0, 1]).tolist()
        assert [(type(label), label) for label in labels] == [(type(v), v) for v in own]


def test_labels_follow_the_order_of_classes():
    assert list(stored(task_of(noise(99, label=[1, 2, 3] * 33), classes="3,1")).labels([0, 1])) == [
        3,
        1,
    ]


def test_targets_come_back_in_the_users_units():
    frame = noise(label=np.linspace(1e4, 2e4, 100))
    task = task_of((frame, frame), group_column="none", dtype="float64")
    assert task.data.y_train.std() == pytest.approx(1)
    np.testing.assert_allclose(stored(task).targets(task.data.y_train), frame.label, rtol=1e-14)


def test_a_spoiled_encoding_is_called_damaged():
    with pytest.raises(DamagedError):
        Encoding.from_json({"features": None})


def test_the_summary_counts_what_was_read(task):
    both = pd.concat([TRAIN, TEST])
    assert task.summary == (
        "80 rows (60 training, 20 test). 8 inputs from 3 columns of numbers and 1 of categories, "
        f"one-hot encoded (ward). {both.dose.isna().sum()} missing numbers filled with the "
        f"column's median. {both.ward.isna().sum()} missing cells of categories kept as a level. "
        "2 classes: ill (51%), well (49%). The rarest, ill, has 10 test rows. "
        "3 clients: New York, Oslo, Zürich."
    )


@pytest.mark.parametrize("columns", [["a", "b"], ["a"]])
@pytest.mark.parametrize("empty", [0, 2, 4])
def test_a_row_of_empty_cells_gets_a_result(tmp_path, columns, empty):
    encoding = stored(task_of(noise()[[*columns, "label"]]))
    rows = noise(5)[columns]
    rows.loc[empty] = np.nan
    (tmp_path / "new.csv").write_text(rows.to_csv(index=False) + "\n\n")
    np.testing.assert_array_equal(encoding.inputs(tmp_path / "new.csv"), encoding.inputs(rows))


def test_unseen_categories_are_warned_of(task, caplog):
    stored(task).inputs(TEST.assign(ward=["night"] * 3 + ["Day"] * 17))
    assert "'ward' has 'night' in 3 rows" in caplog.text

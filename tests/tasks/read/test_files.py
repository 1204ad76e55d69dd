import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.read import numerals
from tasks.read.table import TEXT
from tasks.settings import TaskSettings
from tasks.task import load_task
from tff_wide import machine
from tff_wide.errors import UserError

X = np.round(np.random.default_rng(0).normal(size=(30, 4, 4)), 2)
Y, CLIENTS = np.arange(30) % 3, np.arange(30) // 3
CSV = "a,b,client,label\n" + "".join(
    f"{x[0, 0]},{x[0, 1]},{c},{y}\n" for x, c, y in zip(X, CLIENTS, Y, strict=True)
)


def from_npz(tmp_path, settings=(), **changes):
    arrays = {"x_train": X, "y_train": Y, "client_train": CLIENTS} | changes
    np.savez(tmp_path / "d.npz", **{k: v for k, v in arrays.items() if v is not None})
    return load_task(
        TaskSettings(dataset=tmp_path / "d.npz", **{"partition": "natural"} | dict(settings))
    )


def from_csv(tmp_path, content, **settings):
    (tmp_path / "d.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_task(TaskSettings(dataset=tmp_path / "d.csv", partition="natural", **settings))


def assert_same_data(first, second):
    for name in ("x_train", "y_train", "x_test", "y_test", "client_train"):
        np.testing.assert_array_equal(getattr(first.data, name), getattr(second.data, name))


@pytest.mark.parametrize(
    "changes",
    [
        {"y_train": Y[:, None]},
        {"y_train": np.eye(3)[Y]},
        {"y_train": np.array(["ant", "bee", "cat"])[Y]},
        {"y_train": np.array([b"ant", b"bee", b"cat"])[Y]},
        {"y_train": Y + 1.0},
        {"y_train": Y * 10 + 5},
        {"client_train": np.array([f"site{c + 3}" for c in CLIENTS])},
        {"x_train": X[..., None]},
        {"x_train": None, "X_train": X},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_forms_of_an_npz_give_the_same_data(tmp_path, changes):
    assert_same_data(from_npz(tmp_path, **changes), from_npz(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None}, "d.npz has no array y_train"),
        ({"x_test": X}, "no array y_test"),
        ({"y_train": Y[:-1]}, "y_train has 29 rows"),
        ({"x_train": np.where(np.arange(30)[:, None, None] == 7, np.nan, X)}, "x_train, row 7"),
        ({"y_train": np.array(list(Y), object)}, "y_train holds pickled"),
        ({"y_train": np.eye(3)[Y] * (np.arange(30) != 4)[:, None]}, "row 4, is not one-hot"),
        ({"y_train": np.arange(30)}, "(?s)--task=regression.*--task=classification"),
        ({"y_train": np.array([f"${i}.50" for i in range(30)])}, "30 different texts"),
        ({"y_train": np.zeros(30)}, "only the class '0'"),
        ({"x_test": X[:, :2], "y_test": Y}, "in x_test"),
        ({"x_test": X, "y_test": Y + 1}, "y_test, row 2, has the class '3'"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        from_npz(tmp_path, **changes)


def test_an_archive_that_unpacks_past_memory_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(
        tmp_path / "d.npz", x_train=np.zeros((1000, 1000)), y_train=np.arange(1000) % 2
    )
    monkeypatch.setattr(machine, "memory_limit", lambda: 10**6)
    with pytest.raises(UserError, match=r"Reading .* 16\.0 MB .* limit here is 1\.0 MB"):
        load_task(TaskSettings(dataset=tmp_path / "d.npz"))


def test_sequences_keep_their_rank(tmp_path):
    assert from_npz(tmp_path, {"sequences": True}).data.input_shape == (4, 4)


def test_a_client_that_is_wholly_held_out_stays_as_an_empty_one(tmp_path):
    task = from_npz(tmp_path, client_train=np.arange(30))
    assert (task.settings.clients, (task.data.sizes == 0).sum()) == (30, 6)


def test_a_cut_archive_is_refused(tmp_path):
    from_npz(tmp_path)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "d.npz").read_bytes()[:900])
    with pytest.raises(UserError, match=r"cut\.npz is not a readable"):
        load_task(TaskSettings(dataset=tmp_path / "cut.npz"))


def test_regression_and_the_held_out_fifth(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    task = from_npz(
        tmp_path, {"partition": "dirichlet", "dtype": "float64"}, y_train=np.arange(30) + 0.5
    )
    assert (task.settings.task, task.settings.loss) == ("regression", "mse")
    targets = task.encoding.targets(np.vstack([task.data.y_train, task.data.y_test]))
    np.testing.assert_allclose(np.sort(targets), np.arange(30) + 0.5, atol=1e-13)
    assert "Chose --task=regression" in caplog.text
    assert "held out 6 of its 30" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " "),
        CSV.replace(",", ", "),
        CSV.replace(",", ";").replace(".", ","),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\n\n,,,\n"),
        CSV.replace("\n", ",\n"),
        "Trial 7, second export\nlabel,see below\n\n" + CSV,
        "Results,,,\n" + CSV,
        "Measured,Measured too,Where,Outcome\n" + CSV,
        CSV.replace("client,label", "Client, LABEL"),
        CSV.encode("utf-16"),
        "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CSV.splitlines())),
    ],
    ids=range(14),
)
def test_forms_of_a_csv_give_the_same_data(tmp_path, content):
    clean = from_npz(tmp_path, x_train=X[:, 0, :2])
    assert_same_data(from_csv(tmp_path, content), clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "1,1,,1\n", r"d\.csv, row 32, column 'client': '' is a missing"),
        (CSV + "1,inf,1,1\n", "row 32, column 'b'"),
        (CSV + "1,tall,1,1\n", "row 32, column 'b'.*--ignore_columns"),
        (CSV + "1,1,1,\n", "row 32, column 'label'"),
        (CSV + "1,1,1,x\n", "row 32, column 'label': 'x' is text among numbers"),
        (CSV + "1,1,1\n", "row 32 has 3 values"),
        (CSV + "1,1,1,1,1\n", "row 32 has 5 values"),
        (CSV.replace("label", "outcome"), "give --label_column"),
        (CSV.replace("a,b", "a,y"), "give --label_column"),
        (CSV.replace("a,b", "a,A"), "two columns named"),
        ("a;client;label\n1,234;1;0\n2,500;1;1\n", "row 2, column 'a'.*--decimal"),
        ("a,label\n", "no data"),
        (CSV + '1,1,"north,1\n1,1,1,1\n', "row 32 has a quote"),
        ("", "holds no table"),
    ],
    ids=range(14),
)
def test_a_bad_csv_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        from_csv(tmp_path, content)


def test_any_kind_of_space_names_the_same_client(tmp_path):
    cities = ["New York", "New\u00a0York", "New  York", "Lyon"] * 5
    rows = "".join(f"{i},{city},{i % 2}\n" for i, city in enumerate(cities))
    assert from_csv(tmp_path, "a,client,label\n" + rows).client_names == ("Lyon", "New York")


def test_named_and_ignored_columns(tmp_path):
    content = CSV.replace("client,label", "Site Name,Outcome")
    task = from_csv(
        tmp_path, content, label_column="outcome", client_column="site_name", ignore_columns="B"
    )
    assert_same_data(task, from_npz(tmp_path, x_train=X[:, 0, :1]))


@given(st.floats(-1e9, 1e9), st.booleans())
def test_numbers_survive_either_decimal_mark(value, grouped):
    point = f"{value:,.4f}" if grouped else repr(value)
    comma = point.translate(str.maketrans(".,", ",."))
    for text, mark in ((point, "point"), (comma, "comma")):
        assert numerals.parse(pd.Series([text], dtype=TEXT), mark)[0] == float(
            point.replace(",", "")
        )

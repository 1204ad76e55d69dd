"""Small tables, and short ways to load them."""

import numpy as np
import pandas as pd

from tasks.checks.asking import Unanswered
from tasks.settings import ReadSettings, TaskSettings
from tasks.task import load_task, read_source


def patients(rows=60, seed=0):
    """Numbers, true or false, text, missing cells, clients and a label of text."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.integers(20, 80, rows),
            "dose": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows).round(2)),
            "smoker": rng.random(rows) < 0.5,
            "ward": rng.choice(np.array(["day", "général", "long stay", None]), rows),
            "client": rng.choice(["Zürich", "New York", "Oslo"], rows),
            "label": rng.choice(["ill", "well"], rows),
        }
    )


def noise(rows=100, **columns):
    """Two inputs that say nothing about the label, and any other columns."""
    rng = np.random.default_rng(1)
    made = {"a": rng.normal(size=rows).round(2), "b": rng.normal(size=rows).round(2)}
    return pd.DataFrame(made | {"label": rng.integers(2, size=rows)} | columns)


def written(folder, content, name="d.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def source_of(dataset, **settings):
    return read_source(ReadSettings(dataset=dataset, **settings))


def task_of(dataset, **settings):
    return load_task(TaskSettings(dataset=dataset, **settings))


def names_of(source):
    return [column.name for column in source.schema.columns]


def assert_same_run(first, second):
    assert (first.data_hash, first.test_hash) == (second.data_hash, second.test_hash)
    for name in ("x_train", "y_train", "x_test", "y_test", "client_train", "client_test"):
        np.testing.assert_array_equal(getattr(first.data, name), getattr(second.data, name))


def questions_of(dataset, **settings):
    """The code and the first answer of each question that the data raises."""
    try:
        task_of(dataset, **settings)
    except Unanswered as error:
        return [(question.code, question.fix) for question in error.questions]
    return []

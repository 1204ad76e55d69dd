import json

import numpy as np
import pandas as pd
import pytest

from tasks.encode.encoding import Encoding
from tests.tasks.tables import assert_same_run, noise, source_of, task_of, written
from tff_wide.errors import UserError

TIMES = pd.Series(pd.date_range("2023-12-20 01:30", periods=100, freq="17h"))
DAYS = TIMES.dt.normalize()


@pytest.mark.parametrize(
    ("times", "form"),
    [
        (TIMES, "%Y-%m-%dT%H:%M:%SZ"),
        (TIMES, "%Y-%m-%d %H:%M:%S.0000000"),
        (TIMES, "%d.%m.%Y %H:%M"),
        (TIMES, "%m/%d/%Y %I:%M %p"),
        (TIMES, "%a, %d %b %Y %H:%M:%S +0000"),
        (DAYS, "%d/%m/%Y"),
        (DAYS, "%d-%b-%Y"),
        (DAYS, "%B %d, %Y"),
        (DAYS, "%Y/%m/%d"),
        (DAYS, "%Y%m%d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dates_are_read_as_people_write_them(times, form, tmp_path):
    path = written(tmp_path, noise(t=times.dt.strftime(form)).to_csv(index=False))
    flags = {"date_columns": "t", "time_column": "t"}
    assert list(source_of(path, **flags).x_train[:, 2]) == [time.timestamp() for time in times]
    assert_same_run(task_of(path, **flags), task_of(noise(t=times), **flags))


@pytest.mark.parametrize("flag", ["date_columns", "time_column"])
def test_a_day_that_could_be_a_month_is_asked_about(flag):
    frame = noise(t=["01/02/2024", "02/01/2024"] * 50)
    with pytest.raises(UserError, match="'01/02/2024' could have its day or its month first"):
        source_of(frame, **{flag: "t"})
    for order, sign in (("day_first", -1), ("month_first", 1)):
        source = source_of(frame, **{flag: "t"}, date_order=order)
        seconds = source.x_train[:, 2] if flag == "date_columns" else source.time_train
        assert seconds[1] - seconds[0] == sign * 30 * 86400


@pytest.mark.parametrize("cell", ["10:30", "today", "March", "02/30/2024", "01/25/2024", "17"])
def test_what_is_no_date_like_the_others_is_refused(cell):
    with pytest.raises(UserError, match=f"row 0 .*'{cell}' is not a date with its day first"):
        source_of(noise(t=[cell, *DAYS[1:].dt.strftime("%d/%m/%Y")]), date_columns="t")


@pytest.mark.parametrize("times", [TIMES, DAYS.dt.strftime("%d.%m.%Y"), TIMES.dt.date])
def test_a_column_of_dates_is_called_that(times):
    with pytest.raises(UserError, match=r"(?s)'t' holds dates.*--time_column=t.*--date_columns=t"):
        source_of(noise(t=times))


@pytest.mark.parametrize(
    ("times", "cycles"),
    [(TIMES, 3), (DAYS, 2), (pd.date_range("2020-01-06", periods=100, freq="7D"), 1)],
)
def test_a_date_gives_the_time_and_the_cycles_in_which_it_varies(times, cycles):
    task = task_of(noise(t=times), date_columns="t", input_scaling="none", dtype="float64")
    encoding = Encoding.from_json(json.loads(json.dumps(task.encoding.to_json())))
    (x,) = encoding.inputs({"a": 0, "b": 0, "t": "2024-02-01 06:00"})  # a Thursday
    turns = 2 * np.pi * np.array([0.25, 3.25 / 7, 31.25 / 366])[3 - cycles :]
    np.testing.assert_allclose(x[3:], np.ravel([np.sin(turns), np.cos(turns)], "F"), atol=1e-12)
    assert x[2] == pytest.approx(24 + 1 / 12, abs=0.01)


def test_unlabelled_rows_are_left_out_and_keep_their_numbers(tmp_path):
    frame = noise(label=[None, "ill", "well", "?", "well"] * 20)
    path = written(tmp_path, frame.to_csv(index=False))
    with pytest.raises(UserError, match="--drop_unlabelled"):
        task_of(path)
    task, clean = task_of(path, drop_unlabelled=True), frame[frame.label.isin(["ill", "well"])]
    assert_same_run(task, task_of(clean))
    assert list(task.data.rows_test) == list(clean.index[task_of(clean).data.rows_test])
    assert "40 more left out for lack of a label" in task.summary
    arrays = {"x_train": frame[["a", "b"]], "y_train": frame.label.replace("?", None)}
    source = source_of(arrays, drop_unlabelled=True)
    assert (source.rows, list(source.y_train)) == (100, list(clean.label))

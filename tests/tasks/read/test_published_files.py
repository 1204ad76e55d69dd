"""Files as people publish them give the clean table's run, or a refusal that names the cause."""

import datetime
import gzip
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from tasks.read import images
from tests.tasks.tables import assert_same_run, names_of, noise, source_of, task_of, written
from tff_wide.errors import UserError

CLEAN = noise(40, client=np.repeat(["east", "west"], 20))[["client", "a", "b", "label"]]
CLEAN = CLEAN.assign(a=CLEAN.a + 5, b=CLEAN.b + 9).round(2)
HEADER, ROWS = list(CLEAN), CLEAN.to_numpy().tolist()


def workbook(folder, merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(folder / "d.xlsx")
    return folder / "d.xlsx"


def total(name, rows, of=np.sum):
    return [name, *of([row[1:] for row in rows], axis=0).round(2).tolist()]


EXTRAS = {
    "a total": [*ROWS, total("Total", ROWS)],
    "a total in another word": [*ROWS, total("Yhteensä", ROWS)],
    "a total with no word": [*ROWS, total("", ROWS)],
    "a mean": [*ROWS, total("Average", ROWS, np.mean)],
    "a mean in other words": [*ROWS, total("All sites", ROWS, np.mean)],
    "subtotals": [
        *ROWS[:20],
        total("east total", ROWS[:20]),
        *ROWS[20:],
        total("west total", ROWS[20:]),
        total("Grand total", ROWS),
    ],
    "notes": [*ROWS, [], ["Notes"], ["Checked by", "", "", "the office"]],
    "a source": [*ROWS, ["Source: the ministry", " 2020"]],
    "both": [*ROWS, total("Total", ROWS), [], ["* provisional"]],
}


@pytest.mark.parametrize("case", EXTRAS)
def test_totals_and_notes_are_no_examples(case, tmp_path):
    text = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *EXTRAS[case]])
    for path in (written(tmp_path, text), workbook(tmp_path, Data=[HEADER, *EXTRAS[case]])):
        assert_same_run(task := task_of(path), task_of(CLEAN))
        assert "Left out" in task.summary


def test_what_only_looks_like_a_total_or_a_note_is_not_dropped(tmp_path):
    assert len(source_of(CLEAN.replace("west", "Total Oil")[:25]).x_train) == 25
    rng = np.random.default_rng(0)
    coarse = noise(2000, a=rng.integers(2, size=2000), b=rng.choice(["poor", "average"], 2000))
    assert len(source_of(coarse).x_train) == 2000
    long_cell = CLEAN.assign(c=["x", "two\nlines of text"] * 20).to_csv(index=False)
    assert len(source_of(written(tmp_path, long_cell)).x_train) == 40
    with pytest.raises(UserError, match="row 42 has 2 values"):
        source_of(written(tmp_path, CLEAN.to_csv(index=False) + "west,5.1"))


def test_the_sheets_that_have_the_label_are_read(tmp_path):
    about = [["Field", "Meaning"], ["label", "sold out"], ["a", "people"], ["b", "staff"]]
    assert_same_run(task_of(workbook(tmp_path, About=about, Data=[HEADER, *ROWS])), task_of(CLEAN))
    east, west = ([HEADER[1:], *(row[1:] for row in rows)] for rows in (ROWS[:20], ROWS[20:]))
    path = workbook(tmp_path, east=east, About=about, west=west)
    assert_same_run(task := task_of(path), task_of(CLEAN))
    np.testing.assert_array_equal(task.encoding.inputs(path), task.encoding.inputs(CLEAN))
    np.testing.assert_array_equal(source_of(path, sheet="WEST").x_train, CLEAN[["a", "b"]][20:])
    with pytest.raises(UserError, match=r"no such sheet. It has: east, About, west"):
        source_of(path, sheet="north")
    assert len(source_of(workbook(tmp_path, Train=east, Test=west)).x_test) == 20


def test_a_header_of_two_rows_is_one(tmp_path):
    rows = [["client", "Counts", None, "label"], [None, "a", "b", None], *ROWS]
    path = workbook(tmp_path, ("A1:A2", "B1:C1", "D1:D2"), Data=rows)
    assert_same_run(task_of(path), task_of(CLEAN))
    rows = [["label", "May", None, "June", None], [None, "in", "out", "in", "out"]]
    rows += [[label, a, b, b, a] for _, a, b, label in ROWS]
    path = workbook(tmp_path, ("A1:A2", "B1:C1", "D1:E1"), Data=rows)
    assert names_of(source_of(path)) == ["May in", "May out", "June in", "June out"]


def test_formulas_that_were_never_worked_out_are_refused(tmp_path):
    path = workbook(tmp_path, Data=[[*HEADER, "c"], *([*row, "=B2/C2"] for row in ROWS)])
    with pytest.raises(UserError, match=r"'c' holds formulas with no stored value. Open .* save"):
        source_of(path)
    assert_same_run(task_of(path, ignore_columns="c"), task_of(CLEAN))


def test_a_duration_is_its_hours(tmp_path):
    hours = np.linspace(0.5, 59, 40)
    rows = ([*row, datetime.timedelta(hours=h)] for row, h in zip(ROWS, hours, strict=True))
    path = workbook(tmp_path, Data=[[*HEADER, "c"], *rows])
    for data in (path, CLEAN.assign(c=pd.to_timedelta(hours, "h"))):
        np.testing.assert_allclose(source_of(data).x_train[:, 2], hours, atol=1e-6)


def test_a_stray_cell_is_refused_at_once(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path, Data=[HEADER, *ROWS]))
    book.active["XFD20000"] = "x"
    book.save(path)
    with pytest.raises(UserError, match=r"reaches to XFD20000 .* the limit is"):
        source_of(path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the limit")
def test_a_file_that_unpacks_past_ulimit_is_refused(tmp_path):
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**22, 1) * 64)
    command = 'ulimit -v 2500000; exec "$0" -m binaries.train --dataset=d.csv.gz'
    ended = subprocess.run(["sh", "-c", command, sys.executable], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, b"the limit here is" in ended.stderr) == (2, True)


@pytest.mark.parametrize("name", ["test.csv", "Test_Set.csv", "validation.csv", "test/all.csv"])
def test_a_test_file_beside_the_sites_is_the_test_set(name, tmp_path):
    rows = CLEAN.drop(columns="client")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for file, part in (("east.csv", rows[:20]), ("west.csv", rows[20:34]), (name, rows[34:])):
        part.to_csv(tmp_path / file, index=False)
    for flags in ({}, {"test_dataset": tmp_path / name}):
        task = task_of(tmp_path, **flags)
        assert (task.client_names, len(task.data.x_test)) == (("east", "west"), 6)


def test_a_file_that_may_be_a_client_is_never_skipped_or_tested_on_in_silence(tmp_path):
    for name in ("east.csv", "val_d_oise.csv"):
        CLEAN.drop(columns="client")[:: 1 if name < "f" else -3].to_csv(
            tmp_path / name, index=False
        )
    assert source_of(tmp_path).clients.names == ("east", "val_d_oise")
    for name, cause in (("west.xls", "may be data"), ("test_valley.csv", "client or the test set")):
        written(tmp_path, "a,b,label\n1,2,0\n", name)
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            source_of(tmp_path)
        (tmp_path / name).unlink()


def test_partitioned_parquet_keeps_its_column(tmp_path):
    frame = CLEAN.rename(columns={"client": "hospital"}).replace("west", "west / far")
    frame.to_parquet(tmp_path, partition_cols=["hospital"], index=False)
    flags = {"client_column": "hospital"}
    assert_same_run(task_of(tmp_path, **flags), task_of(frame, **flags))


def test_several_targets():
    frame = CLEAN.assign(heat=np.linspace(0, 1, 40)[::-1] ** 2 % 0.3, cool=CLEAN.a * CLEAN.b)
    task = task_of(frame, label_column="cool,HEAT", ignore_columns="label", dtype="float64")
    given = frame[["cool", "heat"]].to_numpy()[task.data.rows_test]
    np.testing.assert_allclose(task.encoding.targets(task.data.y_test), given, atol=1e-12)
    windows = np.random.default_rng(0).normal(size=(40, 9, 1))
    assert task_of((windows[:, :6], windows[:, 6:]), sequences=True).data.outputs == 3


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((cell, "four digits") for cell in ("15/03/55", "15-Mar-76", "24-01-31", "1.2.03 10:00")),
        ("2024-01-31 14:30 EST", "names a time zone"),
        ("9999-12-31", "outside the years .*--missing_values"),
    ],
)
def test_a_date_that_could_be_several_is_refused(cell, cause):
    with pytest.raises(UserError, match=f"row 0 .*{cause}"):
        source_of(CLEAN.assign(c=[cell] + ["2024-01-31"] * 39), date_columns="c")


def test_an_offset_after_gmt_has_its_usual_sign():
    source = source_of(CLEAN.assign(c="2024-01-31 14:30 GMT+0300"), date_columns="c")
    assert source.x_train[0, 2] == pd.Timestamp("2024-01-31 11:30Z").timestamp()


def test_the_last_day_in_old_parquet_is_not_1816(tmp_path):
    days = pa.array([datetime.datetime(year, 12, 31) for year in [9999] + [2020] * 39])
    table = pa.Table.from_pandas(CLEAN).append_column("c", days)
    pyarrow.parquet.write_table(table, tmp_path / "d.pq", use_deprecated_int96_timestamps=True)
    with pytest.raises(UserError, match="'9999-12-31 00:00:00' is outside the years"):
        source_of(tmp_path / "d.pq", date_columns="c")
    marked = source_of(tmp_path / "d.pq", date_columns="c", missing_values="c:9999-12-31 00:00:00")
    assert np.isnan(marked.x_train[:, 2]).tolist() == [True] + [False] * 39


PIXELS = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (Image.fromarray(PIXELS / np.float32(255)), {}, "no known range"),
        (
            Image.fromarray(PIXELS),
            {"save_all": True, "append_images": [Image.fromarray(PIXELS)]},
            "several pages",
        ),
        (Image.fromarray(PIXELS.astype(np.uint16)), {"tiffinfo": {262: 0}}, "white as 0"),
        (Image.new("RGBX", (3, 2)), {}, "not opacity"),
    ],
)
def test_a_tiff_that_is_no_plain_picture_is_refused(image, options, cause, tmp_path):
    image.save(tmp_path / "a.tif", **options)
    with pytest.raises(UserError, match=cause):
        images.decode([("a.tif", tmp_path / "a.tif")], "scans", None)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_tiff_is_turned_upright_once(orientation, turns, compression, tmp_path):
    path = tmp_path / "a.tif"
    Image.fromarray(PIXELS).save(path, tiffinfo={274: orientation}, compression=compression)
    upright = images.decode([("a.tif", path)], "scans", None)[0, :, :, 0]
    np.testing.assert_array_equal(upright, np.rot90(PIXELS, turns))

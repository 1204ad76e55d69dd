import logging

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tasks.tables import assert_same_run, noise, patients, source_of, task_of, written
from tff_wide.errors import UserError

CLEAN = patients(90).assign(client=np.repeat(["site2", "site10", "zürich"], 30))
CLEAN.loc[:29, ["ward", "label"]] = "day", "well"  # a site that lacks categories and a class
SITES = {name: rows.drop(columns="client") for name, rows in CLEAN.groupby("client", sort=False)}
WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".CSV": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    ".tsv.gz": lambda frame, path: frame.rename(columns=str.upper).to_csv(path, sep="\t"),
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
    ".parquet": lambda frame, path: frame.to_parquet(path),
}


def saved(folder, frames):
    for name, frame in frames.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(folder / name, index=False)
    return folder


@settings(derandomize=True, max_examples=12, deadline=None)
@given(endings=st.tuples(*[st.sampled_from(list(WRITERS))] * 3), order=st.permutations(range(5)))
def test_sites_that_write_differently_give_the_run_of_one_table(tmp_path_factory, endings, order):
    folder = tmp_path_factory.mktemp("sites")
    for (name, frame), ending in zip(SITES.items(), endings, strict=True):
        WRITERS[ending](
            frame if name == "site2" else frame.iloc[:, order], folder / (name + ending)
        )
    task = task_of(folder, partition="natural")
    assert_same_run(task, task_of(CLEAN, partition="natural"))
    np.testing.assert_array_equal(task.encoding.inputs(folder), task.encoding.inputs(CLEAN))


def test_a_pattern_a_dict_and_a_list_are_sites_too(tmp_path):
    saved(tmp_path, {f"{name}/data.csv": frame for name, frame in SITES.items()})
    for dataset in (tmp_path, f"{tmp_path}/*/data.csv", SITES):
        assert source_of(dataset).digest() == source_of(CLEAN).digest()
    assert task_of(list(SITES.values()), partition="natural").client_names == ("0", "1", "2")


def test_a_client_column_comes_before_the_files_names(tmp_path):
    saved(tmp_path, {"a.csv": CLEAN[:50], "b.csv": CLEAN[50:]})
    assert source_of(tmp_path).digest() == source_of(CLEAN).digest()


def test_what_is_skipped_is_counted_or_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    saved(tmp_path, {f"{name}.csv": frame for name, frame in SITES.items()})
    for name in ("README.txt", ".DS_Store", "._site2.csv", "~$site2.xlsx", "plan.docx"):
        written(tmp_path, b"\0\1", name)
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    source = source_of(tmp_path)
    assert source.digest() == source_of(CLEAN).digest()
    assert "READMEs and thumbnails: 4." in caplog.text
    assert source.notes == ("Skipped: loop, plan.docx.",)


@pytest.mark.parametrize("name", ["{1}/{0}.csv", "{0}/{1}.csv", "{0}_{1}.csv", "all/{1}/{0}.csv"])
def test_train_and_test_inside_a_folder_are_the_pair(tmp_path, name):
    for part, rows in (("train", slice(25)), ("test", slice(25, 30))):
        saved(tmp_path, {name.format(site, part): frame[rows] for site, frame in SITES.items()})
    later = np.arange(90) % 30 >= 25
    assert source_of(tmp_path).digest() == source_of((CLEAN[~later], CLEAN[later])).digest()


def test_shards_of_one_table_are_no_clients(tmp_path):
    frame, names = noise(), ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001")
    for name, rows in zip(names, (frame[:40], frame[40:80], frame[80:]), strict=True):
        rows.to_parquet(tmp_path / f"{name}.parquet")
    assert source_of(tmp_path).digest() == source_of((frame[:80], frame[80:])).digest()


def test_each_site_shows_its_own_decimal_mark_and_order_of_dates(tmp_path):
    written(tmp_path, "a;b;t;label\n1.720;2,5;01.02.2024;0\n3;4,25;13.02.2024;1\n", "bonn.csv")
    written(tmp_path, "a;b;t;label\n1.720;2;14.02.2024;0\n", "köln.csv")
    written(tmp_path, "a,b,t,label\n1.720,2.5,01/02/2024,0\n3,4,01/13/2024,1\n", "troy.csv")
    x = source_of(tmp_path, date_columns="t").x_train
    assert list(x[:, 0]) == [1720, 3, 1720, 1.72, 3]
    assert list(pd.to_datetime(x[:, 2], unit="s").dayofyear) == [32, 44, 45, 2, 13]
    written(tmp_path, "a,b,t,label\n1,2,03/04/2024,0\n", "york.csv")
    with pytest.raises(UserError, match=r"york\.csv, row 2, column 't'.*--date_order"):
        source_of(tmp_path, date_columns="t")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (noise().drop(columns="b"), r"column 'b' is lacking in \S*v\.csv"),
        (noise(c=1), r"column 'c' is only in \S*v\.csv"),
        (noise(b=["low", "high"] * 50), r"'b' holds numbers in \S*t\.csv and text in \S*v\.csv"),
        (noise(b=[1, "tall", *range(98)]), r"row 3 of \S*v\.csv, column 'b': 'tall'"),
        (noise()[:0], r"v\.csv: there is no data"),
    ],
    ids=range(5),
)
def test_a_site_that_does_not_fit_is_named_with_its_column(tmp_path, other, message):
    saved(tmp_path, {"t.csv": noise(), "u.csv": noise(), "v.csv": other})
    with pytest.raises(UserError, match=message):
        source_of(tmp_path)


def test_a_site_may_lack_an_ignored_column_or_every_cell_of_one(tmp_path):
    saved(tmp_path, {"u.csv": noise(c="x", note=1), "v.csv": noise(c=None)})
    source = source_of(tmp_path, ignore_columns="note", group_column="none")
    assert np.isnan(source.x_train[:, 2]).sum() == 100


def test_a_folder_that_fits_no_form_is_described(tmp_path):
    for name in ("a.wav", "b.wav", "c.mat"):
        written(tmp_path, "", name)
    with pytest.raises(UserError, match=r"holds 1 \.mat file, 2 \.wav files\. .*CLIENT/CLASS"):
        source_of(tmp_path)
    with pytest.raises(UserError, match="matches no file"):
        source_of(f"{tmp_path}/*.csv")
    with pytest.raises(UserError, match="no such file or folder"):
        source_of(tmp_path / "sites")
    noise().to_parquet(saved(tmp_path, {"u.csv": noise()}) / "u.parquet")
    with pytest.raises(UserError, match="may hold the same rows"):
        source_of(tmp_path)


def test_a_workbook_as_people_keep_it(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(["Trial 7"])
    sheet.append([])
    sheet.append(["client", "Dose\n(mg)", "weight", "label"])
    for row in (["north", 4.864, "2,6", 0], [None, "1,5", "3,25", 1], ["south", "NA", 70, 1]):
        sheet.append(row)
    sheet.merge_cells("A1:D1")
    sheet.merge_cells("A4:A5")
    sheet["XFD1000000"].number_format = "0.0"
    book.create_sheet("notes").append(["a", "label"])
    book.save(tmp_path / "d.xlsx")
    source = source_of(tmp_path / "d.xlsx")
    np.testing.assert_array_equal(source.x_train, [[4.864, 2.6], [1.5, 3.25], [np.nan, 70]])
    assert list(source.client_train) == ["north", "north", "south"]
    sheet["C6"] = "#DIV/0!"
    book.save(tmp_path / "d.xlsx")
    with pytest.raises(UserError, match="row 6, column 'weight': '#DIV/0!'"):
        source_of(tmp_path / "d.xlsx")
    with pytest.raises(UserError, match=r"not a readable \.xlsx"):
        source_of(written(tmp_path, "a,label\n", "d.xlsx"))

import gzip
import hashlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.read import columns, text_files
from tests.tasks.tables import (
    assert_same_run,
    names_of,
    noise,
    patients,
    source_of,
    task_of,
    written,
)
from tff_wide import machine
from tff_wide.errors import UserError

WESTERN = ["Zürich", "São Paulo", "ÀÉÎÕÜ", "Œuvre", "ß", "Ñandú", "€", "“x”", "µg", "½", "a\u00a0b"]
ANY_SCRIPT = [*WESTERN, "東京", "Москва", "Łódź", "😀"]


def lines(header, rows):
    return "".join(f"{line}\n" for line in [header, *rows] if line is not None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("d.csv", {}),
        ("d.tsv", {"sep": "\t"}),
        ("d.data", {"na_rep": "?"}),
        ("d.txt", {"sep": " ", "na_rep": "NA"}),
        ("d.csv.gz", {"index": True}),
        ("D.TSV.GZ", {"sep": ";", "decimal": ",", "compression": "gzip"}),
        ("d.csv", {"encoding": "cp1252", "lineterminator": "\r\n", "quoting": 1}),
        ("d.csv", {"encoding": "utf-16", "lineterminator": "\r"}),
        ("d.parquet", None),
    ],
)
def test_a_table_gives_the_same_run_in_any_form(tmp_path, name, options):
    frame, path = patients(), tmp_path / name
    if options is None:
        frame.to_parquet(path)
    else:
        frame.to_csv(path, **{"index": False} | options)
    assert_same_run(task_of(path, partition="natural"), task_of(frame, partition="natural"))


@given(data=st.data(), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
def test_files_full_of_accents_are_read_as_they_were_written(tmp_path_factory, data, encoding):
    words = st.sampled_from(WESTERN if encoding == "cp1252" else ANY_SCRIPT)
    rows = data.draw(st.lists(st.tuples(words, words), min_size=1, max_size=40))
    content = lines("a;label", map(";".join, rows))
    path = written(tmp_path_factory.mktemp("accents"), content.encode(encoding))
    assert text_files.read_text(path, None) == content


def test_utf8_is_preferred_where_cp1252_looks_more_like_a_language(tmp_path):
    content = lines("x;client;label", ["1;ÀÉÎÕÜ;Ñandú", "2;ÀÉÎÕÜ;a\u00a0b"] * 20)
    assert text_files.read_text(written(tmp_path, content), None) == content


def test_another_encoding_is_named(tmp_path):
    path = written(tmp_path, lines("x,label", ["1,Łódź", "2,Plzeň"]).encode("cp1250"))
    assert list(source_of(path, encoding="cp1250").y_train) == ["Łódź", "Plzeň"]
    with pytest.raises(UserError, match="not text in --encoding=utf-8"):
        source_of(path, encoding="utf-8")
    with pytest.raises(UserError, match="--encoding=base64 is not a text encoding"):
        source_of(path, encoding="base64")


def test_a_plain_table_has_the_hash_of_its_arrays(tmp_path):
    path = written(tmp_path, 'a,b,client,label\n0.1,TRUE,01,1\n"1,200.5",false,é,0\n')
    expected = hashlib.sha256()
    for array in ([[0.1, 1.0], [1200.5, 0.0]], [1.0, 0.0], ["01", "é"]):
        array = np.array(array)
        expected.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
    assert source_of(path).digest() == expected.hexdigest()


def test_a_label_called_y_is_not_taken_for_the_header(tmp_path):
    path = written(tmp_path, lines("age,relapse", [f"{i},{'ny'[i > 7]}" for i in range(30)]))
    with pytest.raises(UserError, match="give --label_column, one of: age, relapse"):
        source_of(path)
    assert list(source_of(path, label_column="relapse").x_train[:, 0]) == list(range(30))


@pytest.mark.parametrize(
    "rows",
    [
        [f"{1 + i // 10},{i / 4},{-i}" for i in range(30)],
        [f"{i % 3},0,0" for i in range(30)],
        [f"{'yn'[i % 2]},{'abc'[i % 3]},{'uvwxz'[i % 5]}" for i in range(30)],
        ["y,?,7"] + [f"{'yn'[i % 2]},{i},{i}" for i in range(29)],
    ],
    ids=["numbers", "zeros", "text", "a missing cell"],
)
def test_a_table_with_no_header_keeps_every_row(tmp_path, rows):
    path = written(tmp_path, lines(None, rows))
    for label in (None, "2"):
        with pytest.raises(UserError, match=r"no header: row 1 .* 3 columns with --column_names"):
            source_of(path, label_column=label)
    assert len(source_of(path, column_names="label,a,b", keep_columns="*").x_train) == 30
    with pytest.raises(UserError, match=r"--column_names has 2 names, but .* 3 columns"):
        source_of(path, column_names="label,a")


@pytest.mark.parametrize(
    ("header", "label"), [("0,1,2", "2"), ("400,410,label", None), ("2018,2019,2020", "2020")]
)
def test_a_header_may_hold_numbers(tmp_path, header, label):
    path = written(tmp_path, lines(header, [f"{i}.5,{i}.25,{i % 2}" for i in range(9)]))
    assert list(source_of(path, label_column=label).y_train) == [i % 2 for i in range(9)]


def test_pandas_may_number_both_the_rows_and_the_columns(tmp_path):
    frame = noise()[["a", "b", "label"]].set_axis(range(3), axis=1)
    source = source_of(written(tmp_path, frame.to_csv()), label_column="2")
    assert source.digest() == source_of(noise()).digest()


@pytest.mark.parametrize("header", ["age,dose,relapse", None])
def test_a_lone_y_in_the_first_row_of_data_makes_no_header(tmp_path, header):
    path = written(tmp_path, lines(header, [f"{40 + i},{50 + i},{'yn'[i > 0]}" for i in range(30)]))
    with pytest.raises(UserError, match="one of: age, dose" if header else "has no header"):
        source_of(path)


def test_data_above_the_header_is_not_dropped_as_a_title(tmp_path):
    path = written(tmp_path, "7,7,1\n" + noise().to_csv(index=False))
    with pytest.raises(UserError, match=r"row 1 looks like data.* delete the data above"):
        source_of(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda f: pd.concat([f[:40], f[40:].reset_index(drop=True)]).to_csv(),
        lambda f: f.to_csv(index_label=False),
        lambda f: f.rename(index="car {}".format).to_csv(),
        lambda f: f[["a", "b", "a", "label"]].to_csv(index=False),
        lambda f: "# " + f.to_csv(index=False, sep=" ").replace(" ", "   "),
    ],
    ids=["joined frames", "R", "names", "a repeated column", "savetxt"],
)
def test_row_names_and_copies_are_no_inputs(tmp_path, write):
    assert source_of(written(tmp_path, write(noise()))).digest() == source_of(noise()).digest()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("age,label", "column 3 has values but no name"),
        (",b,label", "column 1 has values but no name"),
    ],
)
def test_an_input_that_lacks_its_name_is_not_taken_for_row_names(tmp_path, header, message):
    rows = [f"{20 + i * i % 47},{i % 3},{i % 2}" for i in range(40)]
    with pytest.raises(UserError, match=message):
        source_of(written(tmp_path, lines(header, rows)))


def test_column_names_drop_no_header_in_silence(tmp_path):
    path = written(tmp_path, noise().to_csv(index=False))
    assert len(source_of(path, column_names="a,b,label").x_train) == 100
    with pytest.raises(UserError, match="row 1 looks like a header"):
        source_of(path, column_names="u,v,label")


def test_unlike_columns_of_one_name_can_be_ignored(tmp_path):
    path = written(tmp_path, "a,b,a,label\n1,2,3,0\n4,5,6,1\n")
    assert names_of(source_of(path, ignore_columns="a")) == ["b"]


def test_one_odd_cell_decides_no_decimal_mark(tmp_path):
    rows = [f"{i + 1}.720,4,{i % 2}" for i in range(30)]
    with pytest.raises(UserError, match=r"row 32, column 'b': '2,5' is not a finite number"):
        source_of(written(tmp_path, lines("a,b,label", [*rows, '1.720,"2,5",0'])))
    rows = [row.replace(",", ";") for row in rows]
    with pytest.raises(UserError, match=r"row 2, column 'a': '1\.720' could be .*--decimal"):
        source_of(written(tmp_path, lines("a;b;label", [*rows, "1.720;2,5;0"])))
    german = lines("a;b;label", [row.replace(";4;", ";2,5;") for row in rows])
    assert list(source_of(written(tmp_path, german), keep_columns="a").x_train[0]) == [1720, 2.5]


@pytest.mark.parametrize(
    "cells",
    [
        [*range(29), "tall"],
        [*range(10), *["unknown"] * 20],
        [f"{i % 5}%" for i in range(30)],
        [f"${i % 5}.50" for i in range(30)],
        [f"{i % 5},5" for i in range(30)],
    ],
    ids=["one stray", "mostly stray", "shares", "amounts", "the other mark"],
)
def test_numbers_never_become_categories_unasked(cells):
    frame = noise(30, c=cells).astype(str)
    with pytest.raises(UserError, match=r"row \d+ .*, column 'c'.*--categorical_columns"):
        source_of(frame)
    assert len(source_of(frame, categorical_columns="c").schema.levels[2]) == len(set(cells))


def test_one_message_lists_every_problem(tmp_path):
    frame = noise(30, name=[f"person {i % 22}" for i in range(30)]).astype(str)
    frame.loc[3, "a"], frame.loc[[5, 6], "b"], frame.loc[7, "label"] = "tall", "inf", ""
    with pytest.raises(UserError) as refusal:
        source_of(written(tmp_path, frame.to_csv(index=False) + "1,2\n"), ignore_columns="nme")
    found = [line for line in str(refusal.value).splitlines() if not line.startswith("    --")]
    expected = [
        "5 problems and 1 question",
        "row 32 has 2 values",
        "--ignore_columns=nme",
        "row 5, column 'a': 'tall'",
        "row 7, column 'b': 'inf' is not a finite number with a decimal point (and 1 more cell)",
        "row 9, column 'label'",
        "column 'name' has 22 values in 30 cells",
    ]
    assert [part in line for part, line in zip(expected, found, strict=True)] == [True] * 7


def test_rows_are_counted_as_lines_after_a_cell_that_spans_them(tmp_path):
    content = 'a,note,label\n1,"two\nlines",0\n\n2,x,1\ntall,x,0\n3,x,1\n'
    with pytest.raises(UserError, match="row 6, column 'a'"):
        source_of(written(tmp_path, content))


def test_an_open_quote_in_the_last_column_swallows_no_rows(tmp_path):
    with pytest.raises(UserError, match="row 3 has a quote that is not closed"):
        source_of(written(tmp_path, 'a,label\n1,no\n2,"yes\n3,no\n4,yes\n'))


def test_missing_values_go_to_every_column_or_to_one():
    frame = pd.DataFrame({"a": [-9.0, 0, 1], "b": ["-9", "0", "."], "label": [0, 1, 0]})
    x = source_of(frame, missing_values="-9,.,b:0", keep_columns="b").x_train
    np.testing.assert_array_equal(x, [[np.nan, np.nan], [0, np.nan], [1, np.nan]])
    with pytest.raises(UserError, match=r"column 'label'.*--missing_values=COLUMN:VALUE"):
        source_of(frame, missing_values="0,.")
    with pytest.raises(UserError, match="--missing_values=c: there is no such column"):
        source_of(frame, missing_values="c:0,.")


def test_na_is_a_clients_name_or_a_missing_one_as_the_user_says(tmp_path):
    path = written(tmp_path, noise(client=["NA", "EU"] * 50).to_csv(index=False))
    assert task_of(path, keep_columns="client").client_names == ("EU", "NA")
    assert task_of(path, missing_values="client:NA", drop_unlabelled=True).client_names == ("EU",)


def test_the_limits_on_categories(monkeypatch):
    many = [f"c{i % 1001}" for i in range(3003)]
    with pytest.raises(UserError, match=r"(?s)1,001 values.* limit is 1,000 .*--ignore_columns"):
        source_of(noise(3003, c=many))
    monkeypatch.setattr(columns, "MOST_ONE_HOT_COLUMNS", 7)
    with pytest.raises(UserError, match="would make 8 columns, and the limit is 7"):
        source_of(noise(c=list("abcd") * 25, d=list("efgh") * 25))


def test_a_second_table_is_the_test_set(tmp_path):
    train, test = patients(), patients(20, seed=1).assign(extra=1)
    test.loc[0, "ward"] = "unseen"
    test.iloc[:, ::-1].to_csv(tmp_path / "test.tsv", sep="\t", index=False, decimal=",")
    task = task_of(train, test_dataset=tmp_path / "test.tsv", partition="natural")
    assert_same_run(task, task_of((train, test), partition="natural"))
    np.testing.assert_array_equal(task.data.x_test, task.encoding.inputs(test))
    assert [task.client_names[client] for client in task.data.client_test] == list(test.client)
    assert "unseen" not in str(task.encoding.to_json())
    with pytest.raises(UserError, match=r"test DataFrame.*the input columns 'age' are lacking"):
        task_of(train, test_dataset=test.drop(columns="age"))


def test_a_table_of_pixels_takes_a_shape():
    images = np.random.default_rng(0).integers(256, size=(20, 3, 5, 5))
    frame = pd.DataFrame(images.reshape(20, -1)).assign(label=np.arange(20) % 2)
    channels_last = source_of(frame, input_shape="3,5,5").x_train
    np.testing.assert_array_equal(channels_last, np.moveaxis(images, 1, 3))
    assert source_of(frame, input_shape=(15, 5)).x_train.shape == (20, 15, 5, 1)
    assert source_of(frame, input_shape=(15, 5), sequences=True).x_train.shape == (20, 15, 5)
    with pytest.raises(UserError, match=r"--input_shape=8,8 holds 64 values, but .* has 75"):
        source_of(frame, input_shape="8,8")
    with pytest.raises(UserError, match=r"--input_shape needs a number .* 'dose', 'ward'"):
        source_of(patients(), input_shape="2,2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", b"{}", "is not LEAF.*--dataset=module:function"),
        ("d.xls", b"", "format is not read.*--dataset=module:function"),
        ("d.csv", b"PK\x03\x04\x00\x00\x81", "is not text.*--encoding"),
        ("d.csv.gz", gzip.compress(b"a,label\n" * 99)[:-9], "not a readable gzip file"),
        ("d.parquet", b"PAR1", "not a readable Parquet file"),
    ],
    ids=["json", "xls", "binary", "gzip", "parquet"],
)
def test_a_file_that_cannot_be_read_is_explained(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        source_of(written(tmp_path, content, name))


def test_a_gzip_that_unpacks_past_memory_is_refused(tmp_path, monkeypatch):
    path = written(tmp_path, gzip.compress(b"1,1\n" * 10**6), "d.csv.gz")
    monkeypatch.setattr(machine, "memory_limit", lambda: 10**6)
    with pytest.raises(UserError, match=r"Reading .* limit here is 1\.0 MB"):
        source_of(path)


def test_a_path_may_begin_at_home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    noise().to_csv(tmp_path / "d.csv", index=False)
    assert len(source_of("~/d.csv", test_dataset="~/d.csv", group_column="none").x_test) == 100


def test_what_follows_each_number_is_dropped_or_named(tmp_path):
    log = noise()[["label", "a", "b"]].to_csv(index=False, header=False, lineterminator=";\r\n")
    source = source_of(written(tmp_path, log), column_names="label,a,b")
    assert source.digest() == source_of(noise()).digest()
    with pytest.raises(UserError, match=r"column 'c' .* '0\.5 kg'.* as plain numbers"):
        source_of(noise(c=[f"{i}.5 kg" for i in range(100)]))


def test_classes_that_only_the_test_set_has_can_be_left_out(tmp_path):
    train = noise(label=["u", "v"] * 50)
    path = written(tmp_path, noise(8, label=list("uvwx") * 2).to_csv(index=False))
    with pytest.raises(UserError, match=r"d\.csv: example 3 .*'w'.*'x'.*--classes=u,v\."):
        task_of(train, test_dataset=path)
    assert list(task_of(train, test_dataset=path, classes="u,v").data.rows_test) == [0, 1, 4, 5]

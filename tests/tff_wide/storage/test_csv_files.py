import pandas as pd

from tff_wide.storage import csv_files


def test_rows_go_under_their_columns_and_a_new_column_loses_no_row(tmp_path):
    path = tmp_path / "metrics.csv"
    csv_files.append_rows(path, [{"round": 0, "a": 0.1}])
    csv_files.append_rows(path, [{"a": 1 / 3, "round": 1}])
    csv_files.append_rows(path, [{"round": 2, "b": 5.0}])
    assert csv_files.read_rows(path) == [
        {"round": 0, "a": 0.1, "b": None},
        {"round": 1, "a": 1 / 3, "b": None},
        {"round": 2, "a": None, "b": 5.0},
    ]


def test_a_name_stays_text(tmp_path):
    csv_files.write_rows(tmp_path / "t.csv", [{"name": name} for name in ("=1+1", 'a,"b"\nc')])
    assert list(pd.read_csv(tmp_path / "t.csv")["name"]) == ["'=1+1", 'a,"b"\nc']
    assert csv_files.count_rows(tmp_path / "t.csv") == 2

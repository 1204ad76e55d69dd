"""A value that has a type is not guessed at again."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.tasks.tables import names_of, noise, source_of, task_of
from tff_wide.errors import UserError


def from_parquet(folder, columns, **flags):
    pq.write_table(pa.table({"label": [0, 1] * 3} | columns), folder / "d.parquet")
    return source_of(folder / "d.parquet", **flags)


def test_codes_with_the_type_of_categories_are_categories(tmp_path):
    zips = noise(99, c=pd.Categorical(["01067", "20095", "80331"] * 33))
    codes = pa.array([7, 8, None] * 2).dictionary_encode()
    in_pandas = noise(6, c=pd.arrays.ArrowExtensionArray(codes))
    assert len(source_of(zips).schema.levels[2]) == 3
    assert source_of(in_pandas).schema.levels == {2: ("7", "8")}
    assert from_parquet(tmp_path, {"c": codes}).schema.levels == {0: ("7", "8")}


def test_another_columns_decimal_comma_changes_no_typed_number(tmp_path):
    commas, exact = ["2,6", "3,1"] * 3, [decimal.Decimal("4.864")] * 6
    assert list(from_parquet(tmp_path, {"c": exact, "d": commas}).x_train[0]) == [4.864, 2.6]
    mixed = noise(6, c=[4.864, "?", "1,5"] * 2, d=commas, e=pd.Categorical(exact, ordered=True))
    x = source_of(mixed, decimal="comma").x_train
    np.testing.assert_array_equal(x[:3, 2], [4.864, np.nan, 1.5])
    assert x[0, 4] == 4.864


def test_long_ids_stay_apart(tmp_path):
    ids = [2**60 + i for i in (0, 1, 2, 3, 3)]
    source = from_parquet(tmp_path, {"c": [*ids, None]}, categorical_columns="c")
    assert len(source.schema.levels[0]) == 4
    assert task_of(noise(label=ids * 20)).class_names == tuple(map(str, ids[:4]))


def test_a_float32_marker_matches_and_an_ignored_column_may_have_any_type(tmp_path):
    columns = {"v": pa.array([-99.9, 1.5] * 3, pa.float32()), "t": pa.array(range(6), "time64[ns]")}
    columns["m"] = pa.array([[("k", 1)]] * 6, pa.map_(pa.string(), pa.int8()))
    columns["raw"] = [b"\xff\0"] * 6
    source = from_parquet(tmp_path, columns, missing_values="v:-99.9", ignore_columns="t,m,raw")
    np.testing.assert_array_equal(source.x_train[:2, 0], [np.nan, 1.5])


def test_lists_of_numbers_are_inputs(tmp_path):
    lists = [[1, 2], [3, None], None] * 2
    source = from_parquet(tmp_path, {"v": lists, "c": [9] * 6})
    assert names_of(source) == ["v[0]", "v[1]", "c"]
    np.testing.assert_array_equal(source.x_train[:3, :2], [[1, 2], [3, np.nan], [np.nan] * 2])
    encoding = task_of(tmp_path / "d.parquet", input_scaling="none", folds=2, clients=1).encoding
    one = encoding.inputs([{"v": [1, 2], "c": 9}])
    np.testing.assert_array_equal(encoding.inputs(tmp_path / "d.parquet")[:1], one)
    for cells in (np.arange(24).reshape(6, 2, 2).tolist(), [[1, 2]] * 5 + [[1]]):
        with pytest.raises(UserError, match=r"'v' holds several values .* equally long lists"):
            from_parquet(tmp_path, {"v": cells})


def test_an_index_level_holds_the_clients_if_it_is_named_so():
    joined = pd.concat({"north": noise(), "south": noise(50)}, names=["client", "row"])
    assert task_of(joined).client_names == ("north", "south")
    with pytest.raises(UserError, match="--client_column=site"):
        task_of(joined.rename_axis(["site", "row"]), partition="natural")

"""FLamby's Fed-Heart-Disease, as a data function and a model function.

It reads the four `processed.*.data` files of UCI's Heart Disease (Janosi, Steinbrunn, Pfisterer and
Detrano; CC BY 4.0) from the current folder.
"""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from tff_wide.backend import tf

_HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
_LEFT_OUT, _CATEGORIES = ["slope", "ca", "thal"], ["cp", "restecg"]


def patients() -> pd.DataFrame:
    """All 920, under UCI's names for the columns. `num` grades the disease from 0 to 4."""
    names = _COLUMNS.split()
    tables = (
        pd.read_csv(f"processed.{name}.data", names=names, na_values="?").assign(hospital=name)
        for name in _HOSPITALS
    )
    return pd.concat(tables, ignore_index=True)


def by_hospital() -> dict[str, np.ndarray]:
    """Each hospital standardizes its training rows by their own statistics."""
    return _arrays(by_hospital=True)


def pooled() -> dict[str, np.ndarray]:
    """All training rows are standardized together."""
    return _arrays(by_hospital=False)


def logistic(width_factor: int, input_shape: tuple[int, ...], outputs: int) -> tf.keras.Model:
    return tf.keras.Sequential([tf.keras.Input(input_shape), tf.keras.layers.Dense(1, "sigmoid")])


def _arrays(by_hospital: bool) -> dict[str, np.ndarray]:
    table = patients().drop(columns=_LEFT_OUT).dropna()
    ill, hospital = table.pop("num") > 0, table.pop("hospital")
    x = pd.get_dummies(table, columns=_CATEGORIES, drop_first=True).astype(float)
    is_test = pd.Series(False, table.index)
    for rows in x.groupby(hospital).groups.values():
        strata = ill[rows] if ill[rows].value_counts().min() > 2 else None
        _, test = train_test_split(rows, train_size=0.66, random_state=43, stratify=strata)
        is_test[test] = True
    # FLamby's pooled test set has the pooled statistics, whatever a model was trained on.
    x = _standardized(x, x[~is_test])
    own = pd.concat(_standardized(g, g[~is_test[g.index]]) for _, g in x.groupby(hospital))
    arrays: dict[str, np.ndarray] = {}
    for part, rows in (("train", ~is_test), ("test", is_test)):
        inputs = own.loc[x.index] if by_hospital and part == "train" else x
        columns = {"x": inputs.to_numpy(), "y": ill.to_numpy(int), "client": hospital.to_numpy(str)}
        arrays |= {f"{name}_{part}": values[rows] for name, values in columns.items()}
    return arrays


def _standardized(x: pd.DataFrame, by: pd.DataFrame) -> pd.DataFrame:
    return (x - by.mean()) / by.std().where(by.nunique() > 1, 1)

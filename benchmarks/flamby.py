"""FLamby's Fed-Heart-Disease, as a data function and a model function.

It reads `heart_disease.csv` in the current folder: the 920 patients of UCI's Heart Disease (Janosi,
Steinbrunn, Pfisterer and Detrano; CC BY 4.0) in one table, with the column names below.
"""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from tff_wide.backend import tf

_LABEL, _CLIENT = "heart_disease_status", "dataset_location"
_LEFT_OUT = ["id", "slope_of_st_segmant", "chest_angina_type", "thallium_stress_test"]
_CATEGORIES = ["sex", "chest_pain_type", "fasting_blood_sugar", "resting_ecg", "exertional_angina"]


def by_hospital() -> dict[str, np.ndarray]:
    """Each hospital standardizes its training rows by their own statistics."""
    return _arrays(by_hospital=True)


def pooled() -> dict[str, np.ndarray]:
    """All training rows are standardized together."""
    return _arrays(by_hospital=False)


def logistic(width_factor: int, input_shape: tuple[int, ...], outputs: int) -> tf.keras.Model:
    return tf.keras.Sequential([tf.keras.Input(input_shape), tf.keras.layers.Dense(1, "sigmoid")])


def _arrays(by_hospital: bool) -> dict[str, np.ndarray]:
    table = pd.read_csv("heart_disease.csv").drop(columns=_LEFT_OUT).dropna()
    ill, hospital = table.pop(_LABEL) > 0, table.pop(_CLIENT)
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

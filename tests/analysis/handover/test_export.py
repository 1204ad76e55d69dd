import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis import Settings, UserError
from tff_wide.backend import tf

# Neither imports tff-wide. Each takes the model's file, the rows' and that of its results.
RUNNERS = {
    "onnx": """
import json, onnxruntime
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    results = dict(zip(names, session.run(names, rows(path))))
    classes = json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "[]"))
    save(path, results, classes)
""",
    "keras": """
import keras, tensorflow as tf
for path in sys.argv[1:]:
    model = keras.models.load_model(path)
    results = model({name: tf.constant(cells) for name, cells in rows(path).items()})
    results = {name: tensor.numpy() for name, tensor in results.items()}
    has_classes = "probabilities" in results
    save(path, results, model.get_layer("classes").get_vocabulary() if has_classes else [])
""",
}
PRELUDE = """
import pickle, sys
def rows(path):
    return pickle.load(open(path + ".rows", "rb"))
def save(path, results, classes):
    assert not {"analysis", "tasks", "tff_wide", "tests"} & set(sys.modules)
    pickle.dump((results, [str(name) for name in classes]), open(path + ".results", "wb"))
"""


def table(rows, seed):
    rng = np.random.default_rng(seed)
    site = rng.choice(["north", "south", "west"], rows)
    frame = pd.DataFrame(
        {
            "site": site,
            "body mass (kg/m²)": (1000 + rng.normal(size=rows)).astype(np.float32),
            "dose": rng.choice([-9, 1, 2.5, 4, np.nan], rows).astype(np.float32),
            "ward": rng.choice(["Süd", "b", "3", None], rows),
            "seen": pd.Timestamp("2019-06-01") + pd.to_timedelta(rng.integers(9e7, size=rows), "s"),
        }
    )
    score = frame.iloc[:, 1] - 1000 + (site == "north") + (frame["ward"] == "b")
    score += rng.normal(size=rows)
    return frame.assign(amount=200 + 30 * score, state=np.where(score > 1, "ill", "wöll"))


TRAIN, NEW = table(300, 0), table(40, 1).assign(site="north")
NEW.loc[:4, "ward"] = ["unseen", "B", "3.0", "NA", "süd"]
DAYS = "2021-01-01", "2000-03-01", "2100-12-31", "1969-01-01", None
NEW.loc[:5, "seen"] = [pd.Timestamp("2020-12-31 23:59:59"), *pd.to_datetime(DAYS)]
NEW.loc[6, "body mass (kg/m²)"] = 1e6
TABLE = Settings(dataset=TRAIN, client_column="site", date_columns="seen", rounds=5)
TABLE = TABLE.replace(missing_values="dose:-9", label_column="state", ignore_columns="amount")
AMOUNT = TABLE.replace(label_column="amount", ignore_columns="state", task="regression")
SOLVED = {"solver": "newton", "personalize": "all", "rounds": 100}
PIXELS = np.random.default_rng(0).integers(256, size=(60, 3, 8, 8)).astype(np.uint8)
IMAGES = Settings(dataset=(PIXELS, np.arange(60) % 3), clients=2, rounds=2, width_factor=1)


def one_sigmoid(k, shape, outputs):
    layers = tf.keras.layers
    hidden = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    return tf.keras.Sequential([tf.keras.Input(shape), *hidden, layers.Dense(1, "sigmoid")])


def of_keras_itself(k, shape, outputs):
    import keras

    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(outputs), keras.layers.Softmax()]
    return keras.Sequential([keras.Input(shape), *layers])


CASES = {
    "weighted_personal": TABLE.replace(personalize="head", class_weight="ill:3", folds=3),
    "solved_kernel": AMOUNT.replace(**SOLVED, width_factor="inf"),
    "images": IMAGES.replace(model="cnn", activation="erf"),
}
MORE_CASES = {
    "mse": TABLE.replace(loss="mse", calibration="0.7,0.2,-0.2", dtype="float64"),
    "alone": AMOUNT.replace(algorithm="local", input_scaling="unit_norm"),
    "solved_linear": TABLE.replace(**SOLVED, model="linear"),
    "solved_erf": TABLE.replace(**SOLVED, width_factor="inf", activation="erf"),
    "two_targets": AMOUNT.replace(label_column="amount,body mass (kg/m²)"),
    "resnet": IMAGES.replace(model="resnet"),
    "one_sigmoid": TABLE.replace(model=one_sigmoid, dtype="float64"),
    "keras": TABLE.replace(model=of_keras_itself),
}


def raw(settings):
    if settings.client_column is None:
        return PIXELS[:9], {"inputs": PIXELS[:9].astype(np.float32)}
    seconds = (NEW["seen"] - pd.Timestamp(0)).dt.total_seconds()
    columns = NEW.iloc[:, 1:5].assign(seen=seconds, ward=NEW["ward"].fillna(""))
    return NEW, {n: c.to_numpy() for n, c in columns.items() if n not in settings.label_column}


@pytest.mark.parametrize(
    "cases", [CASES, pytest.param(MORE_CASES, marks=pytest.mark.slow)], ids=["some", "more"]
)
def test_a_file_predicts_as_its_run_does_in_a_process_without_tff_wide(cases, tmp_path):
    models = {}
    for name, settings in cases.items():
        analysis.train(settings, tmp_path / name)
        has_own = settings.personalize or settings.algorithm == "local"
        models[name] = analysis.load_model(tmp_path / name, client="north" if has_own else None)
    for suffix, runner in RUNNERS.items():
        paths = {name: str(tmp_path / f"{name}.{suffix}") for name in cases}
        for name, path in paths.items():
            models[name].export(path)
            pd.to_pickle(raw(cases[name])[1], f"{path}.rows")
        script = [sys.executable, "-c", PRELUDE + runner, *paths.values()]
        subprocess.run(script, cwd=tmp_path, check=True)
        for name, path in paths.items():
            (results, classes), model = pd.read_pickle(f"{path}.results"), models[name]
            expected = model.predict(rows := raw(cases[name])[0])
            if not classes:
                np.testing.assert_allclose(results["prediction"], expected, 1e-5, err_msg=path)
                continue
            probabilities, tiny = model.predict_proba(rows), 1e-7 * (name == "mse")
            np.testing.assert_allclose(
                results["probabilities"], probabilities, 1e-5, tiny, True, path
            )
            assert classes == list(map(str, model.classes))
            texts = [p.decode() if isinstance(p, bytes) else p for p in results["prediction"]]
            assert texts == list(map(str, expected))


def test_a_file_holds_one_clients_model_and_nothing_of_the_others(tmp_path):
    import onnx

    rare = TRAIN.assign(ward=["Jane Roe", *TRAIN["ward"][1:]])
    settings = TABLE.replace(dataset=rare, model="linear", personalize="all", test_fraction=0)
    analysis.train(settings, tmp_path / "run")
    with pytest.raises(UserError, match=r"a file holds one.*north, south, west"):
        analysis.load_model(tmp_path / "run").export(tmp_path / "model.onnx")
    analysis.load_model(tmp_path / "run", client="south").export(tmp_path / "model.onnx")
    content, stacked = (
        (tmp_path / "model.onnx").read_bytes(),
        np.load(tmp_path / "run/personal_weights.npz"),
    )
    assert [kernel[0, :1].tobytes() in content for kernel in stacked["arr_0"]] == [
        False,
        True,
        False,
    ]
    assert not any(text.encode() in content for text in ("Jane", "north", str(tmp_path)))
    stored = {fact.key: fact.value for fact in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(stored.pop("classes")) == ["ill", "wöll"] and stored == {"client": "south"}


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(blobs, tmp_path):
    from tests.user_models import Subclassed

    settings = Settings(dataset=blobs, rounds=1)
    analysis.train(settings.replace(width_factor="inf", eta0=1), tmp_path / "limit")
    with pytest.raises(UserError, match="training rows as its landmarks"):
        analysis.load_model(tmp_path / "limit").export(tmp_path / "model.onnx")
    analysis.train(settings.replace(model=Subclassed), tmp_path / "own")
    model = analysis.load_model(tmp_path / "own", Subclassed)
    for name, cause in (("model.keras", "code of yours"), ("model.h5", "must end in")):
        with pytest.raises(UserError, match=cause):
            model.export(tmp_path / name)
    model.export(tmp_path / "own.onnx")
    (mine := tmp_path / "own.onnx").write_bytes(b"another model")
    with pytest.raises(UserError, match="exists"):
        model.export(mine)
    assert mine.read_bytes() == b"another model"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["limit", "own", "own.onnx"]

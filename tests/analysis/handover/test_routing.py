import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.special
from PIL import Image

import analysis
from analysis import Settings, UserError
from analysis.handover.apply import apply

LEVELS = {"north": 200, "St Mary": 600, "07": 400}


def table(rows, seed, levels=LEVELS):
    """Each site adds its own level to one rule."""
    rng = np.random.default_rng(seed)
    site, x = rng.choice(list(levels), rows), rng.normal(size=rows).round(3)
    amount = pd.Series(site).map(levels) + 30 * x + rng.normal(size=rows)
    return pd.DataFrame({"site": site, "x": x, "ward": rng.choice(["a", "b"], rows), "y": amount})


TRAIN, NEW = table(240, 0), table(30, 1)
SITES = Settings(dataset=TRAIN, client_column="site", model="linear", solver="newton")
SITES = SITES.replace(personalize="all", test_fraction=0, dtype="float64")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    analysis.train(SITES, folder := tmp_path_factory.mktemp("sites"))
    return folder


def test_each_row_gets_its_clients_model_however_the_id_is_spelt(run):
    model = analysis.load_model(run)
    predicted = model.predict(NEW.drop(columns="y"))
    np.testing.assert_allclose(predicted, NEW["y"], atol=4)
    for site, rows in NEW.groupby("site"):
        own = analysis.load_model(run, client=site).predict(rows)
        np.testing.assert_allclose(own, predicted[rows.index], rtol=1e-12)
    respelt = NEW.replace({"site": {"north": "NORTH", "St Mary": "st_mary", "07": "7"}})
    by_site = dict(list(NEW.drop(columns="site").groupby(NEW["site"])))
    for rows in (respelt, NEW.set_index("site"), NEW.rename(columns={"site": "Site"})):
        assert list(model.predict(rows)) == list(predicted)
    np.testing.assert_allclose(
        model.predict(by_site), predicted[NEW["site"].argsort(kind="stable")]
    )


def test_rows_with_no_client_or_with_another_are_asked_about(run):
    anonymous = NEW.drop(columns="site")
    with pytest.raises(UserError, match=r"no column 'site'.*--client.*north.*--shared"):
        analysis.load_model(run).predict(anonymous)
    north = analysis.load_model(run, client="north")
    with pytest.raises(UserError, match=r"model of the client 'north'.*'St Mary'"):
        north.predict(NEW)
    assert north.predict(anonymous).mean() == pytest.approx(200, abs=15)


def test_an_unseen_client_gets_the_shared_model_and_is_counted(run, caplog):
    model, rows = analysis.load_model(run), NEW[:4].assign(site=["east", "north", "east", None])
    predicted, shared = model.predict(rows), model.shared.predict(rows)
    assert list(np.isclose(predicted, shared)) == [True, False, True, True]
    assert "3 rows of 2 clients that the model has not seen ('east', '')" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"width_factor": "inf", "model": "fnn", "personalize": "bias"},
        {"solver": "descent", "model": "fnn", "batch_size": 0, "rounds": 3, "personalize": "head"},
        {"solver": "descent", "algorithm": "local", "batch_size": 0, "rounds": 12},
        {"algorithm": "local"},
    ],
    ids=str,
)
def test_a_client_that_adapts_with_its_training_rows_gets_its_own_model_again(changes, tmp_path):
    train = TRAIN.assign(y=np.where(TRAIN["y"] % 90 > 35, "ill", "well"))
    analysis.train(SITES.replace(dataset=train, class_weight="ill:2", **changes), tmp_path)
    rows = train[train["site"] == "north"]
    adapted = analysis.load_model(tmp_path).adapt(rows.assign(site="new", y=rows["y"].str.upper()))
    own = analysis.load_model(tmp_path, client="north").predict_proba(rows)
    np.testing.assert_allclose(adapted.predict_proba(rows.drop(columns="site")), own, atol=1e-7)
    with pytest.raises(UserError, match="model of the client 'new'"):
        adapted.predict(rows)


def test_a_new_client_learns_its_level_and_bad_rows_are_named(run):
    model, rows = analysis.load_model(run), table(60, 2, {"east": 520})
    own, later = model.adapt(rows[:20]), rows[20:]
    assert np.abs(own.predict(later) - later["y"]).max() < 5
    assert np.abs(model.predict(later) - later["y"]).min() > 50
    faults = {"one client's rows": NEW, "needs its labels": rows.drop(columns="y")}
    for cause, bad in (faults | {"missing value": rows.assign(y=np.nan)}).items():
        with pytest.raises(UserError, match=cause):
            model.adapt(bad)


def test_class_weights_change_the_labels_and_not_the_probabilities(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    truth = scipy.special.expit(x - 2)
    rows = pd.DataFrame({"x": x, "y": rng.random(4000) < truth})
    settings = Settings(dataset=rows, model="linear", solver="newton", class_weight="balanced")
    analysis.train(settings, tmp_path)
    model = analysis.load_model(tmp_path)
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], truth, atol=0.06)
    assert model.predict(rows).mean() > 0.3 > 2 * rows["y"].mean() - 0.05


@pytest.fixture
def scored(here, run):
    def score(dataset, output, status=0):
        return here(
            "apply", f"--run={run}", f"--dataset={dataset}", f"--output={output}", status=status
        )

    return score


def test_a_scored_file_keeps_its_rows_its_columns_and_its_form(scored, tmp_path):
    lines = [";id;site;x;ward;note;note", "0;007;north;-1,5;a;=1+1;x", "1;008;07;;b;-;@a", ";;;;;;"]
    (given := tmp_path / "new.csv").write_text("\n".join(["Export of May", *lines, ""]))
    scored(given, tmp_path / "out/scored.csv")
    header, *rows = (tmp_path / "out/scored.csv").read_text().splitlines()
    assert header == "column 1;id;site;x;ward;note;note (column 7);prediction"
    cells, predictions = zip(*(row.rsplit(";", 1) for row in rows), strict=True)
    assert cells == ("0;007;north;-1,5;a;'=1+1;x", "1;008;07;;b;-;'@a", ";;;;;;")
    assert float(predictions[0].replace(",", ".")) == pytest.approx(155, abs=2)


def test_apply_writes_over_nothing(scored, tmp_path):
    (tmp_path / "sites").mkdir()
    NEW.to_csv(given := tmp_path / "sites/all.csv", index=False)
    NEW.assign(prediction=1).to_csv(other := tmp_path / "other.csv")
    (tmp_path / "link.csv").symlink_to(given)
    before = given.read_bytes(), other.read_bytes()
    for dataset, output, cause in (
        (given, given, "is in --dataset"),
        (given, tmp_path / "link.csv", "is in --dataset"),
        (given.parent, given.parent / "scored.csv", "is in --dataset"),
        (given.parent / "*.csv", given.parent / "scored.csv", "is in --dataset"),
        (given, other, "exists"),
        (given, tmp_path / "scored.xlsx", "must end in .csv"),
    ):
        assert cause in scored(dataset, output, status=2).stderr
    assert (given.read_bytes(), other.read_bytes()) == before


def test_every_form_of_a_table_gets_the_same_predictions(run, tmp_path):
    rows, model = NEW.drop(columns="y").sort_values("site"), analysis.load_model(run)
    (tmp_path / "sites").mkdir(), (tmp_path / "months").mkdir()
    with pd.ExcelWriter(tmp_path / "new.xlsx") as book:
        for site, some in rows.groupby("site"):
            some.drop(columns="site").to_csv(tmp_path / f"sites/{site}.csv", index=False)
            some.drop(columns="site").to_excel(book, sheet_name=site, index=False)
    rows[:9].to_csv(tmp_path / "months/1.csv.gz", index=False)
    rows[9:].to_csv(tmp_path / "months/2.tsv", sep="\t", index=False)
    rows.to_parquet(tmp_path / "new.parquet", index=False)
    for name in ("sites", "sites/*.csv", "months", "new.xlsx", "new.parquet"):
        assert apply(model, str(tmp_path / name), tmp_path / "scored.csv") == len(rows)
        result = pd.read_csv(tmp_path / "scored.csv", dtype={"site": str})
        assert list(result["site"]) == list(rows["site"]), name
        np.testing.assert_allclose(result["prediction"], model.predict(rows), rtol=1e-12)
        (tmp_path / "scored.csv").unlink()


def test_arrays_and_images_are_scored_by_their_clients_models(blobs, tmp_path):
    analysis.train(Settings(dataset=blobs, rounds=1), tmp_path / "arrays")
    assert apply(analysis.load_model(tmp_path / "arrays"), blobs, tmp_path / "scored.csv") == 60
    result = pd.read_csv(tmp_path / "scored.csv")
    assert list(result["set"]) == ["train"] * 45 + ["test"] * 15
    np.testing.assert_allclose(result.filter(like="probability_").sum(axis=1), 1)
    for i in range(24):  # the sites give the same pictures opposite names
        folder = tmp_path / "images" / "ab"[i % 2] / ("cat", "dog")[(i + i // 2) % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 200 * (i // 2 % 2) + i).save(folder / f"{i}.png")
    images = str(tmp_path / "images")
    analysis.train(Settings(dataset=images, model="linear", algorithm="local"), tmp_path / "run")
    apply(analysis.load_model(tmp_path / "run"), images, tmp_path / "pictures.csv")
    result = pd.read_csv(tmp_path / "pictures.csv")
    assert list(result["prediction"]) == [path.split("/")[-2] for path in result["file"]]


def test_the_encoded_rows_are_never_all_in_memory(tmp_path):
    wide = table(3000, 0).assign(ward=lambda t: "w" + (t.index % 300).astype(str))
    analysis.train(Settings(dataset=wide, ignore_columns="site", rounds=1), tmp_path)
    model, rows = analysis.load_model(tmp_path), pd.concat([wide] * 20)
    model.predict(wide[:5])
    tracemalloc.start()
    model.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(rows) * 300 * 4 / 5


def test_a_study_of_clients_best_left_alone_delivers_a_shared_model_too(
    tmp_path, one_worker, undrawn
):
    grid = {"width_factor": [1], "rounds": [10], "learning_rate": [0.1], "local_steps": [5]}
    grid |= {"folds": [1], "algorithm": ["fedavg"], "personalize": ["none"]}
    settings = Settings(dataset=TRAIN, client_column="site")
    (advice,) = analysis.study(settings, tmp_path, grid=grid, seeds=2, workers=1).answers
    chosen, model = advice.recommendation, analysis.load_model(tmp_path)
    assert chosen.method == "alone" and "all 240 rows" in chosen.use and chosen.calibration is None
    assert f"apply --run={tmp_path} --dataset" in chosen.use
    analysis.train(SITES.replace(algorithm="local", dtype="float32"), tmp_path / "again")
    assert list(model.predict(NEW)) == list(analysis.load_model(tmp_path / "again").predict(NEW))
    shared = analysis.load_model(tmp_path / chosen.model / "shared").predict(NEW)
    assert list(model.predict(NEW.assign(site="east"))) == list(shared)


def test_columns_that_are_unlike_the_training_rows_are_named(run, caplog):
    model = analysis.load_model(run)
    model.predict(NEW)
    assert not caplog.text
    model.predict(NEW.assign(x=NEW["x"] + 5, ward=None))
    model.predict(NEW[:2].assign(x=[90, np.nan]))
    for said in ("'x' lies about 4.8", "'ward' is empty in 30 rows", "1 wild number", "in 1 row,"):
        assert said in caplog.text

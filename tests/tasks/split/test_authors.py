"""`--protocol=authors`: the facts of the code behind Fig. 1."""

import numpy as np
import pandas as pd
import pytest

import analysis
from tasks.split.partitions import authors_partition
from tasks.task import load_task
from tff_wide.errors import UserError

MNIST = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]


@pytest.mark.parametrize(
    ("classes", "scheme", "sizes"),
    [
        (MNIST, "dirichlet", [14690, 389, 436, 6825, 1038, 4847, 10061, 7480, 5163, 8972]),
        ([5000] * 10, "dirichlet", [12182, 298, 365, 5632, 844, 4468, 8421, 5826, 4357, 7504]),
        (MNIST, "iid", [5420] * 10),
        ([5000] * 10, "iid", [5000] * 10),
    ],
)
def test_the_clients_have_the_authors_sizes_and_rows_in_file_order(classes, scheme, sizes):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(10), classes))
    owners = authors_partition(scheme, labels, 10, 0.1)
    assert np.bincount(owners[owners >= 0]).tolist() == sizes
    own = owners[labels == 3]
    dealt = own[: np.count_nonzero(own >= 0)].tolist()
    assert dealt == sorted(dealt, reverse=scheme == "iid") and -1 not in dealt
    assert scheme != "iid" or len(set(np.bincount(labels[owners == 9]))) == 1


@pytest.fixture
def colour(tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(400, 4, 4, 3), dtype="u1"),
        np.arange(400) % 2,
    )
    np.savez(
        tmp_path / "colour.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:]
    )
    return analysis.Settings(
        dataset=tmp_path / "colour.npz", protocol="authors", dtype="float64"
    ), x


def test_the_test_images_are_the_first_and_scaled_by_constants_for_any_seed(colour):
    settings, x = colour
    tasks = [load_task(settings.replace(test_per_class=5, seed=seed)) for seed in (0, 1)]
    expected = (x[300:310] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for task in tasks:
        np.testing.assert_allclose(task.data.x_test, expected, rtol=0, atol=1e-14)
    assert np.array_equal(*(task.data.client_train for task in tasks))


def test_a_crop_is_padded_with_black(colour):
    from tff_wide.backend import tf
    from tff_wide.federated.batches import flip_and_crop

    settings, x = colour
    scale, draws = load_task(settings).encoding.inputs, tf.range(162)
    raw = flip_and_crop(tf.constant(x[:162], tf.float64), draws).numpy()
    ours = flip_and_crop(tf.constant(scale(x[:162])), draws, black=True)
    np.testing.assert_allclose(ours, scale(raw), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"partition": "shards"}, "only the iid and the dirichlet"),
        ({"input_scaling": "none"}, "its own --input_scaling"),
        ({"dataset": (np.random.default_rng(0).random((99, 3)), np.arange(99) % 2)}, "images"),
        ({"train_per_class": 8, "partition": "dirichlet"}, "leaves no example"),
    ],
)
def test_what_the_protocol_does_not_cover_is_refused(colour, changes, cause):
    with pytest.raises(UserError, match=cause):
        load_task(colour[0].replace(**changes))


def test_the_report_has_the_last_clients_drop_over_the_last_100_rounds(tmp_path):
    settings = analysis.Settings(
        protocol="authors",
        width_factor=1,
        rounds=120,
        local_steps=1,
        test_per_class=10,
        eval_every=10,
    )
    for partition in ("iid", "dirichlet"):
        analysis.train(settings.replace(partition=partition), tmp_path / partition)
    assert " 17.40 " in analysis.report(tmp_path).gaps
    rows = (pd.read_csv(tmp_path / name / "client_metrics.csv") for name in ("iid", "dirichlet"))
    iid, split = (own.query("client == 9 and round > 20")["test_accuracy"].mean() for own in rows)
    (row,) = pd.read_csv(tmp_path / "authors.csv").itertuples()
    assert (row.drop, row.relative, row.paper) == pytest.approx(
        (iid - split, 1 - split / iid, 0.174)
    )

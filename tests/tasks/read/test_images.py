import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tasks.encode.encoding import Encoding
from tasks.read import images
from tests.tasks.tables import assert_same_run, source_of, task_of, written
from tff_wide import machine
from tff_wide.errors import UserError

X = np.random.default_rng(0).integers(256, size=(24, 6, 8, 1), dtype=np.uint8)
Y, CLIENTS = np.tile(np.repeat(["bus", "train"], 6), 2), np.repeat(["c2", "c10"], 12)
ARRAYS = {"x_train": X, "y_train": Y, "client_train": CLIENTS}


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels.squeeze()).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def saved(folder, name="{client}/{label}/{row}.png", rows=range(24)):
    for row in rows:
        path = folder / name.format(client=CLIENTS[row], label=Y[row], row=row)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(X[row]))
    return folder


def stored(task):
    return Encoding.from_json(json.loads(json.dumps(task.encoding.to_json())))


def test_folders_name_clients_and_classes(tmp_path):
    saved(tmp_path / "unpacked")
    for name in ("Thumbs.db", "0_thumb.png", "._0.png"):
        written(tmp_path / "unpacked/c2/bus", b"\0", name)
    task = task_of(tmp_path, partition="natural")
    assert_same_run(task, task_of(ARRAYS, partition="natural"))
    assert source_of(tmp_path / "unpacked/c2").client_train is None
    assert "new clients" in task_of(tmp_path, group_column="client", partition="natural").held_out
    expected = task.encoding.inputs(X)
    np.testing.assert_array_equal(stored(task).inputs(tmp_path), expected)
    files = [tmp_path / f"unpacked/c2/bus/{row}.png" for row in (3, 1, 3)]
    np.testing.assert_array_equal(stored(task).inputs(files), expected[[3, 1, 3]])
    with pytest.raises(UserError, match="trained on arrays"):
        stored(task_of(ARRAYS)).inputs(files[0])


def test_train_and_test_folders_are_the_pair(tmp_path):
    saved(tmp_path, "train/{label}/{row}.png", range(12))
    saved(tmp_path, "test/{label}/{row}.png", range(12, 24))
    expected = source_of(((X[:12], Y[:12]), (X[12:], Y[12:]))).digest()
    assert source_of(tmp_path).digest() == expected
    assert source_of(tmp_path / "train", test_dataset=tmp_path / "test").digest() == expected


def test_images_may_differ_in_colour_depth_format_and_orientation():
    grey, turned = X[0], Image.Exif()
    turned[0x0112] = 6  # a camera held upright
    ink = np.concatenate([np.zeros((6, 8, 3), np.uint8), 255 - grey], axis=-1)
    files = {
        "grey": encoded(grey),
        "colour": encoded(grey.repeat(3, axis=-1)),
        "16 bits": encoded(grey.astype(np.uint16) * 257),
        "black on nothing": encoded(ink),
        "turned": encoded(np.rot90(grey), exif=turned),
        "JPEG": encoded(np.rot90(grey), "JPEG", quality=100, exif=turned),
    }
    errors = np.abs(images.decode(files.items(), "them", None) - grey.repeat(3, axis=-1)).max(
        (1, 2, 3)
    )
    assert list(errors <= [0, 0, 0, 0, 0, 2]) == [True] * 6


def test_mixed_sizes_need_an_image_size(tmp_path):
    odd = written(saved(tmp_path) / "c2/bus", encoded(np.full((9, 5, 3), 7, np.uint8)), "odd.png")
    with pytest.raises(UserError, match=r"odd\.png is 5 × 9.*--image_size"):
        source_of(tmp_path)
    task = task_of(tmp_path, image_size=4, input_scaling="none")
    np.testing.assert_array_equal(stored(task).inputs(odd), np.full((1, 4, 4, 3), 7))
    assert stored(task).inputs(tmp_path / "c10").shape == (12, 4, 4, 3)


def test_a_damaged_image_is_named_and_too_many_are_not_decoded(tmp_path, monkeypatch):
    written(saved(tmp_path) / "c2/bus", encoded(X[0])[:60], "cut.png")
    with pytest.raises(UserError, match=r"1 image that cannot be read: \S*cut\.png"):
        source_of(tmp_path)
    monkeypatch.setattr(machine, "memory_limit", lambda: 10_000)
    with pytest.raises(UserError, match=r"Reading the 25 images .*--image_size"):
        source_of(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["{row}.png"], "in no folders of classes"),
        (["train/{row}.png", "test/{row}.png"], "in no folders of classes"),
        (["{row}/{client}/{label}/a.png"], "too many folders deep"),
        (["{label}/{row}.png", "preview.png"], r"preview\.png, lie deeper or less deep"),
    ],
)
def test_other_layouts_are_explained(tmp_path, names, message):
    for name in names:
        saved(tmp_path, name)
    with pytest.raises(UserError, match=message):
        source_of(tmp_path)


@pytest.mark.parametrize("wrap", [lambda c: c, lambda c: {"bytes": c, "path": None}])
def test_parquet_may_hold_images(tmp_path, wrap):
    cells = [wrap(encoded(x)) for x in X]
    frame = pd.DataFrame({"image": cells, "label": Y, "client": CLIENTS, "batch": 1})
    frame.to_parquet(path := tmp_path / "d.parquet")
    with pytest.raises(UserError, match=r"'image' holds images.*--ignore_columns=batch"):
        source_of(path)
    task = task_of(path, ignore_columns="batch", test_dataset=frame[:3], group_column="none")
    tested = {"x_test": X[:3], "y_test": Y[:3].astype("U3"), "client_test": ["c2"] * 3}
    assert_same_run(task, task_of(ARRAYS | tested, group_column="none"))
    np.testing.assert_array_equal(stored(task).inputs(path), task.data.x_train)
    with pytest.raises(UserError, match="only one of the training and the test set has images"):
        source_of(path, ignore_columns="batch", test_dataset=frame.assign(image=1))


def test_leaf_users_are_clients(tmp_path):
    def write(name, rows, inputs=X.reshape(24, -1)):  # noqa: B008
        users = list(dict.fromkeys(CLIENTS[rows].tolist()))
        own = {user: [row for row in rows if CLIENTS[row] == user] for user in users}
        data = {user: {"x": inputs[r].tolist(), "y": Y[r].tolist()} for user, r in own.items()}
        return written(tmp_path, json.dumps({"users": users, "user_data": data}), name)

    write("all_data_0.json", range(12))
    last = write("all_data_1.json", range(12, 24))
    task = task_of(tmp_path, input_shape="6,8,1")
    assert_same_run(task, task_of(ARRAYS | {"x_train": X.astype(float)}, input_shape="6,8,1"))
    np.testing.assert_array_equal(stored(task).inputs(last), task.encoding.inputs(X[12:]))
    with pytest.raises(UserError, match="user 'c2' is not numbers of one shape"):
        source_of(write("text.json", range(12), Y))

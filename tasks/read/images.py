"""Decodes images into one array. Their folders name their classes and, above those, clients."""

import collections
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import tqdm
from PIL import Image, ImageOps

from tasks.read.reading import Examples, Files, Reading, require_room
from tasks.wording import counted, listed
from tff_wide.errors import UserError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
_PHOTOMETRIC, _BANDS, _EXTRA_BANDS = 262, 277, 338  # tags of a TIFF
_T = TypeVar("_T")


def read(files: Files, reading: Reading) -> Examples:
    """The images at CLIENT/CLASS/* or CLASS/*; or, to predict from, wherever they lie."""
    arrays = {} if reading.predicting else _labels_and_clients(files, reading)
    named = [(str(path), path) for path in files.names]
    arrays["x_train"] = decode(named, files.where, reading.settings.image_size)
    return Examples(files.where, arrays, decoded=True, notes=files.notes, files=tuple(files.names))


def _labels_and_clients(files: Files, reading: Reading) -> dict[str, np.ndarray]:
    folders = [names[:-1] for names in files.names.values()]
    depth = collections.Counter(map(len, folders)).most_common(1)[0][0]
    layout = "Images are read as CLIENT/CLASS/* or CLASS/*, and all at one depth"
    if odd := [path for path, names in files.names.items() if len(names) != depth + 1]:
        raise UserError(
            f"{files.where}: {counted(len(odd), 'image')}, such as {odd[0]}, lie deeper or less "
            f"deep than the others. {layout}."
        )
    # Folders that hold everything say nothing. But a test set may be of one client.
    kept = 2 if files.is_test or reading.flag == "test_dataset" else 1
    telling = max(depth - files.shared_folders, min(depth, kept))
    if depth and {"train", "test"} <= {names[-1].lower() for names in folders}:
        telling = 0  # they are no classes
    if telling not in (1, 2):
        raise UserError(
            f"{files.where} holds {counted(len(folders), 'image')} "
            f"{'too many folders deep' if telling else 'in no folders of classes'}, such as "
            f"{next(iter(files.names))}. {layout}. For labels in a table or in the files' names, "
            "load them in a function, and give --dataset=module:function."
        )
    columns = np.array(folders).T
    narrow = [np.array(column.tolist()) for column in columns[::-1][:telling]]
    return dict(zip(("y_train", "client_train"), narrow, strict=False))


def is_image(content: bytes) -> bool:
    """Whether some bytes begin as an image file does."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS):
            return True
    except Exception:
        return False


def decode(files: Sequence[tuple[str, Path | bytes]], where: str, size: int | None) -> np.ndarray:
    """[images, height, width, 1 or 3], from 0 to 255, upright, and in colour if any image is.

    Each file is a name for messages, and a path or the content. `size` is `--image_size`.
    """
    headers = dict(_each(files, where, lambda image: (image.size, image.mode)))
    modes = {mode for _, mode in headers.values()}
    channels = 1 if all(map(_is_grey, modes)) else 3
    pixels = len(files) * size**2 if size else sum(w * h for (w, h), _ in headers.values())
    remedy = "Give a smaller --image_size, or fewer images."
    what = f"the {counted(len(files), 'image')} of {where}"
    require_room(what, 5 * channels * pixels, arrays=True, remedy=remedy)  # as bytes and as floats
    if not size:  # an orientation may still turn a side
        _require_one_size({name: tuple(sorted(sides)) for name, (sides, _) in headers.items()})
    x, first = np.empty(0), ""
    decoded = _each(files, where, lambda image: _pixels(image, size))
    for row, (name, image) in enumerate(decoded):
        if not row:
            dtype = np.float32 if any(map(_is_deep, modes)) else np.uint8
            x, first = np.empty((len(files), *image.shape[:2], channels), dtype), name
        _require_one_size({first: x.shape[2:0:-1], name: image.shape[1::-1]})
        x[row] = image
    return x


def with_channels(x: np.ndarray, channels: int) -> np.ndarray:
    """Decoded images in grey (1) or in colour (3)."""
    if x.shape[-1] == channels:
        return x
    return np.repeat(x, 3, axis=-1) if channels == 3 else np.round(x @ _LUMINANCE)[..., np.newaxis]


def alike(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two sets of decoded images, in colour if either is."""
    _require_one_size({"a training image": train.shape[2:0:-1], "a test image": test.shape[2:0:-1]})
    channels = max(train.shape[-1], test.shape[-1])
    return with_channels(train, channels), with_channels(test, channels)


def _each(
    files: Sequence[tuple[str, Path | bytes]], where: str, take: Callable[[Image.Image], _T]
) -> Iterator[tuple[str, _T]]:
    """Something of each image. All those that fail are named at the end."""
    damaged = []
    progress = tqdm.tqdm(files, "Reading", unit="image", delay=2, leave=False, disable=None)
    for name, file in progress:
        try:
            # Given a path, Pillow maps a plain TIFF into memory, and then turns it wrongly.
            content = io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")
            with content, Image.open(content, formats=_FORMATS) as image:
                _require_plain(image)
                taken = take(image)
        except Image.UnidentifiedImageError:
            damaged.append(f"{name} (no known format)")
        except Exception as error:  # Pillow's decoders raise many kinds
            damaged.append(f"{name} ({getattr(error, 'strerror', None) or error})")
        else:
            yield name, taken
    if damaged:
        raise UserError(
            f"{where} has {counted(len(damaged), 'image')} that cannot be read: {listed(damaged)}. "
            "Replace or remove each, or load them in a function and give --dataset=module:function."
        )


def _require_plain(image: Image.Image) -> None:
    """Refuses what is not one picture with pixels from black to white."""
    tags = getattr(image, "tag_v2", {})  # a TIFF's
    faults = {
        "several pages or frames": image.format != "MPO" and getattr(image, "n_frames", 1) > 1,
        "pixels of no known range": image.mode == "F" or (image.mode == "I" and bool(tags)),
        "white as 0 at 16 bits": _is_deep(image.mode) and tags.get(_PHOTOMETRIC) == 0,
        "a band that is not opacity": tags.get(_PHOTOMETRIC) in (1, 2)
        and tags.get(_BANDS) in (2, 4)
        and tags.get(_EXTRA_BANDS) not in ((1,), (2,)),
    }
    for fault in (fault for fault, applies in faults.items() if applies):
        raise ValueError(fault)


def _pixels(image: Image.Image, size: int | None) -> np.ndarray:
    mode = "L" if _is_grey(image.mode) else "RGB"
    ImageOps.exif_transpose(image, in_place=True)
    if _is_deep(image.mode):  # Pillow would cut 16 bits off at 255
        image = Image.fromarray(np.asarray(image, np.float32) / 257)
    elif image.has_transparency_data:  # a drawing may be black on nothing
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA")).convert(mode)
    elif image.mode != mode:
        image = image.convert(mode)
    if size:
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def _is_deep(mode: str) -> bool:
    return mode.startswith(("I", "F"))


def _is_grey(mode: str) -> bool:
    return mode in ("1", "L", "LA") or _is_deep(mode)


def _require_one_size(sizes: Mapping[str, tuple[int, ...]]) -> None:
    (first, usual), *others = sizes.items()
    for name, sides in others:
        if sides != usual:
            raise UserError(
                f"The images differ in size: {first} is {usual[0]} × {usual[1]}, and {name} is "
                f"{sides[0]} × {sides[1]}. Give one size for all, such as --image_size=64."
            )

"""One record for each form of `--dataset`: what it matches, and what reads it."""

import dataclasses
import functools
import importlib.util
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tasks.reading import Files, Reading
from tff_wide.errors import UserError
from tff_wide.fields import InMemory

FORMS = (
    "a table (.csv, .tsv, .data, .txt, their .gz, .xlsx or .parquet), a folder or a quoted pattern "
    "of tables, a folder of images as CLIENT/CLASS/* or CLASS/*, LEAF's .json, a .npz, mnist5k, a "
    "tensorflow-datasets name, or package.module:function"
)
TEXT_FLAGS = ("column_names", "encoding")
TABLE_FLAGS = (
    *("label_column", "client_column", "group_column", "time_column", "date_columns", "date_order"),
    *("ignore_columns", "categorical_columns", "missing_values", "decimal", *TEXT_FLAGS),
)


def _real_path(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


@dataclasses.dataclass(frozen=True)
class Reader:
    """A form of data.

    Attributes:
        matches: Whether a name or an object has this form. It opens nothing.
        function: In `tasks.readers`, as `module:function`, so that pandas loads only when it is
            needed. It takes the name or the object and a `Reading`. It gives a `Table`,
            `Examples`, a `Source`, a `Pair`, or data in another form, which is read in turn.
        kind: What a file of this form counts as in a folder.
        ignores: Flags that have no effect on it.
        refuses: Flags that show that the user meant other data.
        place: The same text for all spellings of its name.
    """

    matches: Callable[[Any], bool]
    function: str
    kind: str | None = None
    ignores: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()
    place: Callable[[str], str] = _real_path

    def read(self, given: object, reading: Reading) -> object:
        """What `function` gives. A path that cannot be opened is the user's error."""
        read = pkgutil.resolve_name(f"tasks.readers.{self.function}")
        if not isinstance(given, str):
            return read(given, reading)
        try:
            return read(given, reading)
        except OSError as error:
            absent = isinstance(error, FileNotFoundError)
            cause = "there is no such file" if absent else error.strerror or error
            raise UserError(
                f"{reading.named(error.filename or given)} cannot be read: {cause}."
            ) from error


def _named(test: Callable[[str], object]) -> Callable[[Any], bool]:
    return lambda given: isinstance(given, str) and bool(test(given))


def _ends(*suffixes: str) -> Callable[[Any], bool]:
    return _named(lambda name: name.lower().endswith(suffixes))


def _files(kind: str) -> Callable[[Any], bool]:
    return lambda given: isinstance(given, Files) and given.kind == kind


def _is_public(name: str) -> bool:
    """Whether TFDS ships a set of this name, without its slow import. A folder is ./NAME then."""
    found = re.fullmatch(r"(\w+)(/[\w.=,-]+)?(:[\d.*]+)?", name)
    if not found or (found[2] and os.path.exists(name)) or _is_file_name(name):
        return False
    return found[1] in _public_names()


@functools.cache
def _public_names() -> set[str]:
    spec = importlib.util.find_spec("tensorflow_datasets")
    package = Path(spec.origin if spec and spec.origin else "").parent
    return {path.stem for f in ("url_checksums", "datasets") for path in package.glob(f"{f}/*")}


def _is_file_name(name: str) -> bool:
    return bool(re.search(r"\.[A-Za-z]\w*$", name))


def _is_pattern(name: str) -> bool:
    unversioned = re.sub(r":[\d.*]+$", "", name)  # as TFDS takes name:3.*.*
    return bool(re.search(r"[*?[]", unversioned)) and not os.path.exists(os.path.expanduser(name))


def is_function(name: str) -> bool:
    module, _, function = name.rpartition(":")
    return bool(module) and function.isidentifier()


def _place_of_function(reference: str) -> str:
    module, _, function = reference.rpartition(":")
    file = module if module.endswith(".py") else module.replace(".", "/") + ".py"
    return f"{_real_path(file)}:{function}"


def _is_path(name: str) -> bool:
    looks_like_one = _is_file_name(name) or name.startswith((".", "/", "~")) or name.endswith("/")
    return looks_like_one or (os.path.isfile(name) and not name.isidentifier())


def is_frame(given: object) -> bool:
    """Whether it is a pandas DataFrame, without importing pandas."""
    return hasattr(given, "iloc") and getattr(given, "ndim", 0) == 2


def _is_sites(given: object) -> bool:
    if isinstance(given, Mapping):
        arrays = "x_train" in (str(name).lower() for name in given)
        return bool(given) and not arrays and all(map(is_frame, given.values()))
    return (
        isinstance(given, list | tuple) and len(given) not in (0, 2) and all(map(is_frame, given))
    )


def _is_pair(given: object) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2


_TEXT = [end + gz for end in (".csv", ".tsv", ".data", ".test", ".txt") for gz in ("", ".gz")]
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_IDLE_ON_CELLS = ("data_dir", "sequences", "image_size")

EMBEDDED = Reader(
    _named(lambda name: name == "mnist5k"),
    "public_sets:read_mnist5k",
    ignores=_IDLE_ON_CELLS,
    refuses=(*TABLE_FLAGS, "test_dataset"),
    place=str,
)
# Any name may be that of a set which the user's program has registered with TFDS.
REGISTERED = Reader(
    _named(lambda _: True), "public_sets:read_tfds", ignores=("sequences", "image_size"), place=str
)
PUBLIC = dataclasses.replace(REGISTERED, matches=_named(_is_public), refuses=EMBEDDED.refuses)
TEXT = Reader(_ends(*_TEXT), "text_files:read", "tables", _IDLE_ON_CELLS)
FUNCTION = Reader(_named(is_function), "python_objects:load", place=_place_of_function)
OTHER_FILE = Reader(_named(_is_path), "folders:refuse_path")
ARCHIVE = Reader(
    _ends(".npz"),
    "arrays:read_archive",
    ignores=("data_dir", "image_size"),
    refuses=tuple(flag for flag in TABLE_FLAGS if flag != "group_column"),
)

# The first that matches reads it.
READERS = (
    EMBEDDED,
    PUBLIC,
    Reader(_named(lambda name: os.path.isdir(os.path.expanduser(name))), "folders:read_folder"),
    Reader(_named(_is_pattern), "folders:read_pattern"),
    TEXT,
    Reader(_ends(".xlsx", ".xlsm"), "workbooks:read", "tables", (*_IDLE_ON_CELLS, "encoding")),
    Reader(
        _ends(".parquet", ".pq"), "dataframes:read_parquet", "tables", ("data_dir", *TEXT_FLAGS)
    ),
    ARCHIVE,
    Reader(_ends(".json"), "leaf_files:read", "LEAF", ("data_dir", "image_size")),
    Reader(_ends(*_IMAGES), "folders:read_one_image", "images"),
    FUNCTION,
    OTHER_FILE,
    REGISTERED,
    Reader(_files("tables"), "sites:read_files"),
    Reader(_files("images"), "image_folders:read"),
    Reader(_files("LEAF"), "leaf_files:read"),
    Reader(lambda given: isinstance(given, os.PathLike), "python_objects:spell_path"),
    Reader(callable, "python_objects:call"),
    Reader(is_frame, "dataframes:read_frame"),
    Reader(_is_sites, "sites:read_frames"),
    Reader(lambda given: isinstance(given, Mapping), "python_objects:read_dict"),
    Reader(_is_pair, "python_objects:read_pair"),
    Reader(
        lambda given: hasattr(given, "create_tf_dataset_for_client"), "tf_datasets:read_clients"
    ),
    Reader(lambda given: hasattr(given, "element_spec"), "tf_datasets:read_dataset"),
    Reader(lambda _: True, "python_objects:refuse"),
)
_HELD = Reader(lambda _: True, "python_objects:unwrap", place=str)


def reader_of(given: object) -> Reader:
    """The record of a setting's value, or of what a reader gave."""
    if isinstance(given, InMemory):
        return _HELD
    return next(reader for reader in READERS if reader.matches(given))


def kind_of(file_name: str) -> str | None:
    """What a file counts as in a folder, by its name alone."""
    return next((r.kind for r in READERS if r.kind and r.matches(file_name)), None)

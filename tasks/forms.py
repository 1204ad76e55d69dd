"""Tells the form of `--dataset` by its name, and the flags that suit it. It opens no file."""

import enum
import functools
import importlib.util
import os
import re
from pathlib import Path

from tff_wide.fields import InMemory

FORMS = (
    "a table (.csv, .tsv, .data, .txt, their .gz, .xlsx or .parquet), a folder or a quoted pattern "
    "of tables, a folder of images as CLIENT/CLASS/* or CLASS/*, LEAF's .json, a .npz, mnist5k, a "
    "tensorflow-datasets name, file.py:function or module:function"
)
TEXT_FLAGS = ("column_names", "encoding")
TABLE_FLAGS = (
    *("label_column", "client_column", "group_column", "time_column", "date_columns", "date_order"),
    *("ignore_columns", "categorical_columns", "missing_values", "decimal", "sheet", *TEXT_FLAGS),
)
ARRAY_FLAGS = ("group_column", "ignore_columns")  # those of a table that arrays take too


class Form(enum.Enum):
    """What a name stands for."""

    OBJECT = "a Python object"
    FUNCTION = "package.module:function"
    EMBEDDED = "mnist5k"
    PUBLIC = "a set that TFDS ships"
    REGISTERED = "any other bare name, which the user's program may have registered with TFDS"
    FOLDER = "a folder, or a pattern such as sites/*.csv"
    UNKNOWN = "a path with none of these endings"
    TEXT = r"\.(csv|tsv|data|test|txt)(\.gz)?"
    WORKBOOK = r"\.xls[xm]"
    PARQUET = r"\.(parquet|pq)"
    ARCHIVE = r"\.npz"
    LEAF = r"\.json"
    IMAGE = r"\.(png|jpe?g|bmp|gif|tiff?|webp|p[gp]m)"


TABLES = (Form.TEXT, Form.WORKBOOK, Form.PARQUET)
PUBLIC_SETS = (Form.EMBEDDED, Form.PUBLIC, Form.REGISTERED)
# The flags that have no effect on a form, and those which show that the user meant other data.
IGNORED = {
    Form.EMBEDDED: ("data_dir", "sequences", "image_size"),
    Form.PUBLIC: ("sequences", "image_size"),
    Form.REGISTERED: ("sequences", "image_size"),
    Form.TEXT: ("data_dir", "sequences", "image_size", "sheet"),
    Form.WORKBOOK: ("data_dir", "sequences", "image_size", "encoding"),
    Form.PARQUET: ("data_dir", "sheet", *TEXT_FLAGS),
    Form.ARCHIVE: ("data_dir", "image_size"),
    Form.LEAF: ("data_dir", "image_size"),
}
REFUSED = {
    Form.EMBEDDED: (*TABLE_FLAGS, "test_dataset"),
    Form.PUBLIC: (*TABLE_FLAGS, "test_dataset"),
    Form.ARCHIVE: tuple(flag for flag in TABLE_FLAGS if flag not in ARRAY_FLAGS),
}


def form_of(name: str) -> Form:
    """The form of a setting's value. A public set's name comes before a folder's."""
    if isinstance(name, InMemory):
        return Form.OBJECT
    if name == Form.EMBEDDED.value:
        return Form.EMBEDDED
    path, has_ending = os.path.expanduser(name), re.search(r"\.[A-Za-z]\w*$", name)
    public = re.fullmatch(r"(\w+)(/[\w.=,-]+)?(:[\d.*]+)?", name)  # TFDS's name/config:version
    is_path = has_ending or ("/" in name and os.path.exists(name))
    if public and not is_path and public[1] in _public_names():
        return Form.PUBLIC
    if os.path.isdir(path) or (
        not public and re.search(r"[*?[]", name) and not os.path.exists(path)
    ):
        return Form.FOLDER
    if form := by_ending(name):
        return form
    if is_function(name):
        return Form.FUNCTION
    return Form.REGISTERED if public and not is_path else Form.UNKNOWN


def by_ending(name: str) -> Form | None:
    """The form of a file, if its name has a known ending."""
    files = (*TABLES, Form.ARCHIVE, Form.LEAF, Form.IMAGE)
    return next((form for form in files if re.search(f"{form.value}$", name.lower())), None)


def is_function(name: str) -> bool:
    """Whether a name reads as `package.module:function` or `file.py:function`."""
    module, _, function = name.rpartition(":")
    return bool(module) and function.isidentifier()


def place(name: str) -> str:
    """The same text for all spellings of a path, or of a function's module."""
    form = form_of(name)
    if form is Form.FUNCTION:
        module, _, function = name.rpartition(":")
        file = module if module.endswith(".py") else module.replace(".", "/") + ".py"
        return f"{os.path.realpath(os.path.expanduser(file))}:{function}"
    has_no_path = form in (Form.OBJECT, *PUBLIC_SETS)
    return str(name) if has_no_path else os.path.realpath(os.path.expanduser(name))


@functools.cache
def _public_names() -> set[str]:
    """The sets that TFDS ships, without its slow import."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    package = Path(spec.origin if spec and spec.origin else "").parent
    return {path.stem for f in ("url_checksums", "datasets") for path in package.glob(f"{f}/*")}

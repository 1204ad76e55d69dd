"""Reads images whose folders name their classes and, above those, their clients."""

import collections

import numpy as np

from tasks import images
from tasks.reading import Examples, Files, Reading
from tasks.wording import counted
from tff_wide.errors import UserError


def read(files: Files, reading: Reading) -> Examples:
    """The images at CLIENT/CLASS/* or CLASS/*; or, to predict from, wherever they lie."""
    arrays = {} if reading.predicting else _labels_and_clients(files, reading)
    named = {str(path): path for path in files.names}
    arrays["x_train"] = images.decode(named, files.where, reading.settings.image_size)
    return Examples(files.where, arrays, decoded=True, warnings=files.warnings)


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

"""Reads the JSON of the LEAF benchmark (Caldas et al. 2018), whose users are clients."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tasks.read.reading import Examples, Files, Reading, require_room
from tff_wide.errors import UserError


def read(given: Files, reading: Reading) -> Examples:
    """The examples of one file or of several, in the order of their users."""
    xs: list[np.ndarray] = []
    ids: list[str] = []
    ys, size = [], 0
    for path in given.names:
        require_room(path, size / 4 + path.stat().st_size, remedy="Sample fewer users.")
        for user, x, y in _users(path, reading):
            if xs and x.shape[1:] != xs[0].shape[1:]:
                raise UserError(
                    f"{path}: an example of the user {user!r} has the shape {x.shape[1:]}, and "
                    f"one of {ids[0]!r} has {xs[0].shape[1:]}."
                )
            xs.append(x)
            ys += y
            ids += [user] * len(x)
            size += x.nbytes
    if not xs:
        raise UserError(f"{given.where} holds no examples.")
    try:
        labels = np.array([np.nan if label is None else label for label in ys])
    except ValueError as error:
        raise UserError(f"{given.where}: the labels are not of one shape.") from error
    arrays = {"x_train": np.concatenate(xs), "y_train": labels, "client_train": np.array(ids)}
    return Examples(given.where, arrays, warnings=given.warnings)


def _users(path: Path, reading: Reading) -> Iterator[tuple[str, np.ndarray, list]]:
    try:
        content = json.loads(path.read_bytes())
        data = content["user_data"]
        users = {str(user): data[str(user)] for user in content.get("users", data)}
        pairs = {user: (list(of["x"]), list(of.get("y", ()))) for user, of in users.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not LEAF's JSON, which has the x and y of each user in user_data "
            f"({cause}). Load other JSON in a function, and give --dataset=module:function."
        ) from error
    for user, (inputs, y) in pairs.items():
        if len(inputs) != len(y) and not reading.predicting:
            raise UserError(f"{path}: the user {user!r} has {len(inputs)} of x and {len(y)} of y.")
        try:
            x = np.array(inputs, float)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{path}: the x of the user {user!r} is not numbers of one shape, but begins "
                f"{str(inputs[0])[:60]!r}. Turn text or file names into numbers in a function of "
                "your own, and give --dataset=module:function."
            ) from error
        if len(x):
            yield user, x, y

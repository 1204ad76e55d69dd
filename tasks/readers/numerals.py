"""Reads numbers as people write them, and refuses those that could mean two things."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from tff_wide.errors import UserError

_MARKS = {"point": ".", "comma": ","}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_BOOLEANS = {"true": "1", "false": "0"}
_GROUPERS = " '\u2019"


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def decimal_mark(cells: pd.DataFrame, separator: str, path: Path) -> str:
    """Point or comma, from a number that can be read in only one way."""
    marked = [text for text in pd.unique(cells.to_numpy().ravel()) if "." in text or "," in text]
    unclear = None
    for text in marked:
        readable = [name for name in _MARKS if np.isfinite(_number(text, name))]
        if len(readable) == 1:
            return readable[0]
        # In a comma-separated file, 1.234 is what it seems.
        if readable and ("," in text or separator != ","):
            unclear = unclear or text
    if unclear:
        column = next(name for name in cells if (cells[name] == unclear).any())
        raise UserError(
            f"{path}, row {(cells[column] == unclear).idxmax()}, column {column!r}: {unclear!r} "
            "could be a fraction or thousands. Give --decimal=point or --decimal=comma."
        )
    return "point"


def parse(cells: pd.Series, decimal: str, *, booleans: bool = False) -> pd.Series:
    """Floats, with NaN for each cell that is no number."""
    joined = "".join(cells)
    if "_" not in joined and (decimal == "point" or "." not in joined):
        try:  # plain numbers, many times faster
            return cells.astype(float)
        except ValueError:
            pass
    texts = cells.str.lower().replace(_BOOLEANS) if booleans else cells
    return texts.map({text: _number(text, decimal) for text in texts.unique()})


def _number(text: str, decimal: str) -> float:
    mark = _MARKS[decimal]
    groupers = re.escape(_GROUPERS + ".,".replace(mark, ""))
    text = text.replace("\u2212", "-")
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{groupers}]\d{{3}})+({re.escape(mark)}\d*)?", text):
        text = re.sub(f"[{groupers}]", "", text)
    if re.search(f"[_{groupers}]", text):
        return np.nan
    try:
        return float(text.replace(mark, "."))
    except ValueError:
        return np.nan

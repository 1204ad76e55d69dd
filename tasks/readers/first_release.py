"""The reading of version 0.1, with which its stored runs resume.

A run's data hash vouches for the result, so the checks of that reading are not repeated here.
"""

import collections
import contextlib
import csv
import itertools
import re
from pathlib import Path

import numpy as np

from tasks.columns import numerals
from tasks.columns.cells import key, tidy
from tasks.readers import arrays, text_encoding, text_header
from tasks.schema import CLIENT_NAMES, LABEL_NAMES, Column, Schema
from tasks.settings import TaskSettings
from tasks.source import EXAMPLE_ARRAYS, Source
from tff_wide.errors import UserError


def read(settings: TaskSettings, data_hash: str) -> Source | None:
    """The file as version 0.1 read it, if that gives `data_hash`."""
    path = Path(settings.dataset).expanduser()
    with contextlib.suppress(UserError, OSError, csv.Error, ValueError, LookupError):
        if path.suffix.lower() == ".npz":
            known = (EXAMPLE_ARRAYS[:-1], EXAMPLE_ARRAYS)  # to versions 0.1 and 0.2
            named = (arrays.read_npz(path, names) for names in known)
            readings = (arrays.from_arrays(given, str(path), settings) for given in named)
        else:
            separator, cells = _cells(text_encoding.read_text(path, None), settings)
            readings = (_source(cells, separator, mark, settings) for mark in ("point", "comma"))
        return next((source for source in readings if source.digest() == data_hash), None)
    return None


def _cells(content: str, settings: TaskSettings) -> tuple[str, dict[str, list[str]]]:
    """The header was the first row that had the label's name and was as wide as the data."""
    labels = set(map(key, [settings.label_column] if settings.label_column else LABEL_NAMES))

    def rows(separator: str, limit: int | None) -> list[list[str]]:
        tidied = (list(map(tidy, row.cells)) for row in text_header.read_rows(content, separator))
        return list(itertools.islice(filter(any, tidied), limit))

    found = []
    for separator in ("\t", ";", "|", ",", " "):
        sample = rows(separator, 200)
        widths = collections.Counter(map(text_header.filled, sample[len(sample) // 2 :]))
        agreeing, width = max((count, width) for width, count in widths.items())
        for position, row in enumerate(sample):
            if text_header.filled(row) >= max(width, 2) and labels & set(map(key, row)):
                found.append((agreeing if width > 1 else 0, separator, position))
                break
    _, separator, position = max(found, key=lambda candidate: candidate[0])
    names, *body = rows(separator, None)[position:]
    return separator, {
        name: [row[i] for row in body if row != names]
        for i, name in enumerate(names)
        if name and not re.fullmatch(r"Unnamed: \d+(\.\d+)?", name)
    }


def _source(
    cells: dict[str, list[str]], separator: str, mark: str, settings: TaskSettings
) -> Source:
    def named(given: str | None, usual: tuple[str, ...]) -> list[str]:
        return [name for name in cells if key(name) in map(key, [given] if given else usual)]

    def numbers(texts: list[str]) -> np.ndarray:
        known = {text: numerals.number(text, mark) for text in set(texts)}
        return np.array([known[text] for text in texts])

    label, clients = (
        named(settings.label_column, LABEL_NAMES),
        named(settings.client_column, CLIENT_NAMES),
    )
    others = set(map(key, [*label, *clients, *settings.ignore_columns]))
    inputs = [name for name in cells if key(name) not in others]
    booleans = {"true": "1", "false": "0"}
    x = [numbers([booleans.get(text.lower(), text) for text in cells[name]]) for name in inputs]
    y = numbers(cells[label[0]])
    return Source(
        np.column_stack(x),
        np.array(cells[label[0]]) if np.isnan(y).any() else y,
        client_train=np.array(cells[clients[0]]) if clients else None,
        schema=Schema(tuple(map(Column, inputs)), mark, separator),
    )

"""The data sets of a sweep's cells, each read once."""

import functools

from analysis.settings import Settings
from tasks.source import Source
from tasks.task import read_source

READER_SETTINGS = (
    "dataset",
    "data_dir",
    "label_column",
    "client_column",
    "ignore_columns",
    "decimal",
    "sequences",
)


class Sources:
    def __init__(self) -> None:
        self._read: dict[tuple[object, ...], Source] = {}
        self.digest = functools.cache(Source.digest)

    def of(self, cell: Settings) -> Source:
        key = tuple(getattr(cell, name) for name in READER_SETTINGS)
        if key not in self._read:
            self._read[key] = read_source(cell)
        return self._read[key]

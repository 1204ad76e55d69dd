"""The data sets of a sweep's cells, each read once."""

from analysis.settings import Settings
from tasks.settings import READER_SETTINGS
from tasks.source import Source
from tasks.task import read_source


class Sources:
    def __init__(self) -> None:
        self._read: dict[tuple[object, ...], dict[str | None, Source]] = {}

    def of(self, cell: Settings, data_hash: str | None = None) -> Source:
        """The cell's data. With a stored run's hash, it is read as it was when that run began."""
        key = tuple(getattr(cell, name) for name in READER_SETTINGS)
        readings = self._read.setdefault(key, {})
        if data_hash not in readings:
            source = read_source(cell, data_hash)
            readings[data_hash] = readings.setdefault(source.digest(), source)
        return readings[data_hash]

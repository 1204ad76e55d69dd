"""TensorBoard events that mirror metrics.csv."""

import time
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from tff_wide.storage.csv_files import Row
from tff_wide.storage.run_folder import EVENTS


class EventFile:
    """Replaces a folder's events with `rows`, so that a resumed run shows no round twice."""

    def __init__(self, folder: Path, rows: Iterable[Row]) -> None:
        for old in folder.glob(EVENTS):
            old.unlink()
        self._path = folder / EVENTS.replace("*", str(int(time.time())))
        self._write(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=int(row["round"] or 0))
        for name, value in row.items():
            if name != "round" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._write(event)

    def _write(self, event: event_pb2.Event) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

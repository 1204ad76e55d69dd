"""Joins a table for each client into the one table that they would be if all were written alike."""

import collections
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import tqdm

from tasks import forms
from tasks.columns import dates, input_columns, numerals, roles
from tasks.columns.cells import Cells, Table, as_text, is_text, key, require_sound
from tasks.readers import dataframes
from tasks.reading import Files, Reading
from tasks.settings import ReadSettings
from tasks.source import CLIENT_NAMES
from tasks.wording import listed
from tff_wide import machine
from tff_wide.errors import UserError

_SHARD = re.compile(
    r"(.*-)?\d+-of-\d+.*|part-\d+.*|"
)  # of one table, as Hugging Face or Spark save it
_MEMORY_PER_BYTE = 6  # of the cells: joined, and as numbers


def read_files(files: Files, reading: Reading) -> Table:
    """A client for each file, unless the files have a column of clients."""
    tables, size = [], 0
    for path in tqdm.tqdm(files.names, "Reading", unit="file", delay=2, leave=False, disable=None):
        table = forms.reader_of(str(path)).read(str(path), reading)
        assert isinstance(table, Table)
        tables.append(table)
        size += sum(cells.nbytes for cells in table.columns.values())
        if len(tables) % 50 == 0:
            machine.require_memory(_MEMORY_PER_BYTE * size, f"Reading {files.where}", "Keep fewer.")
    joined = _joined(files.where, tables, _clients(files), reading)
    joined.warnings += files.warnings
    return joined


def read_frames(frames: Mapping[object, pd.DataFrame] | Sequence, reading: Reading) -> Table:
    """A client for each DataFrame of a dict or a list."""
    named = dict(frames.items() if isinstance(frames, Mapping) else enumerate(frames))
    if not reading.predicting and set(map(str, named)) == {"train", "test"}:
        raise UserError(
            "A dict of DataFrames has one for each client. Give a training and a test set as the "
            "pair (train, test)."
        )
    tables = [
        dataframes.read_frame(frame, reading, f"The DataFrame {name!r}")
        for name, frame in named.items()
    ]
    return _joined("The DataFrames", tables, list(map(str, named)), reading)


def _clients(files: Files) -> list[str] | None:
    """The stems; or, where those do not tell the files apart, their paths."""
    paths = [(*f, "" if _SHARD.fullmatch(stem) else stem) for *f, stem in files.names.values()]
    stems = [path[-1] for path in paths]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    shared = files.shared_folders
    end = -1 if len(set(stems)) == 1 else None
    names = ["/".join(filter(None, path[shared:end])) for path in paths]
    seen: dict[tuple[str, ...], object] = {}
    for file, own in files.names.items():
        if (other := seen.setdefault(own, file)) != file:
            raise UserError(
                f"{other} and {file} would be one client, and may hold the same rows. Remove one, "
                "or give a pattern such as '*.csv'."
            )
    return names if all(names) else None


def _joined(where: str, sites: list[Table], clients: list[str] | None, reading: Reading) -> Table:
    settings = reading.settings
    sizes = [len(site.rows) for site in sites]
    table = Table(where, np.concatenate([site.rows for site in sites]))
    table.sites = np.repeat(np.array([site.where for site in sites], object), sizes)
    spellings = {key(name): name for site in reversed(sites) for name in site.columns}
    names = list(dict.fromkeys(spellings[key(name)] for site in sites for name in site.columns))
    for site in sites:
        site.rename(spellings)
    table.columns = dict.fromkeys(names, pa.chunked_array([], pa.string()))
    ignored = table.find(*settings.ignore_columns)
    used = table.find(*reading.wanted) if reading.predicting else names
    used = [name for name in used if name not in ignored]
    _require_everywhere(table, used, sites)
    require_sound(table, *sites)
    _write_alike(table, sites, used, settings, reading.predicting)
    require_sound(table, *sites)
    for name in names:
        _join_column(table, name, sites)
    for site in sites:
        table.declared += [name for name in site.declared if name not in table.declared]
        table.flaws |= {name: f"in {site.where}, {flaw}" for name, flaw in site.flaws.items()}
    if all(site.frame is not None for site in sites):
        labels = [name for name in table.find(*reading.wanted) if name in used]
        frames = [pd.DataFrame(site.frame) for site in sites]  # for the labels' own types
        table.frame = pd.concat([f.loc[:, ~f.columns.duplicated()][labels] for f in frames])
    usual = key(settings.client_column or CLIENT_NAMES[0]) == CLIENT_NAMES[0]
    if clients and usual and not table.find(*CLIENT_NAMES):
        table.columns[CLIENT_NAMES[0]] = pa.chunked_array([np.repeat(clients, sizes).tolist()])
    return table


def _require_everywhere(table: Table, names: list[str], sites: list[Table]) -> None:
    by_lack = collections.defaultdict(list)
    for name in names:
        if lacking := tuple(site.where for site in sites if name not in site.columns):
            by_lack[lacking].append(repr(name))
    for lacking, columns in by_lack.items():
        having = sorted({site.where for site in sites} - set(lacking))
        fewer = len(having) < len(lacking)
        which = f"only in {listed(having)}" if fewer else f"lacking in {listed(lacking)}"
        subject = (
            f"column {columns[0]} is" if len(columns) == 1 else f"columns {listed(columns)} are"
        )
        table.problems.append(
            f"the {subject} {which}. Give all the same columns, or leave those that differ out "
            "with --ignore_columns"
        )


def _write_alike(
    table: Table, sites: list[Table], used: list[str], settings: ReadSettings, predicting: bool
) -> None:
    """Gives each site's numbers a decimal point and its dates the year first, by its own habits."""
    ids = table.find(*filter(None, (settings.client_column, settings.group_column)), *CLIENT_NAMES)
    dated = table.find(*settings.date_columns, *filter(None, [settings.time_column]))
    declared = {*table.find(*settings.categorical_columns), *(n for s in sites for n in s.declared)}
    markers = roles.markers(table, settings.missing_values)
    numeric: list[list[str]] = [[] for _ in sites]
    for name in (name for name in used if name not in ids):
        kinds: dict[str, str] = {}
        for site, own in zip(sites, numeric, strict=True):
            if name in dated:
                dates.write_year_first(site, name, settings.date_order)
            kind = input_columns.kind_of(site.columns[name], markers[name])
            kinds[kind] = kinds.get(kind) or site.where
            own += [name] if kind == "numbers" else []
        if {"numbers", "text"} <= set(kinds) and not (predicting or name in declared):
            table.problems.append(
                f"the column {name!r} holds numbers in {kinds['numbers']} and text in "
                f"{kinds['text']}. Write it one way, or name it in --categorical_columns or "
                "--ignore_columns"
            )
    voters = [[name for name in own if name not in declared] for own in numeric]
    shown = [numerals.shown_mark(site, own) for site, own in zip(sites, voters, strict=True)]
    habits: dict[str, set[str]] = {site.separator: set() for site in sites}
    for site, mark in zip(sites, shown, strict=True):
        habits[site.separator].update([mark] if mark else [])
    for site, own, voting, mark in zip(sites, numeric, voters, shown, strict=True):
        alike = habits[site.separator]
        usual = settings.decimal or (min(alike) if len(alike) == 1 else None)
        numerals.write_with_point(site, own, mark or numerals.decimal_mark(site, voting, usual))


def _join_column(table: Table, name: str, sites: list[Table]) -> None:
    def cells(site: Table) -> Cells:
        return site.columns.get(name) or pa.chunked_array([[""] * len(site.rows)])

    def typed(site: Table) -> np.ndarray:
        return site.pointed.get(name, np.full(len(site.rows), not is_text(cells(site))))

    parts = list(map(cells, sites))
    if len({part.type for part in parts}) > 1:
        parts = list(map(as_text, parts))
    table.columns[name] = pa.chunked_array([pa.concat_arrays([c for p in parts for c in p.chunks])])
    table.pointed[name] = np.concatenate(list(map(typed, sites)))
    if any(name in site.nested for site in sites):
        nothing = (site.nested.get(name, np.full(len(site.rows), None)) for site in sites)
        table.nested[name] = np.concatenate(list(nothing))

"""Joins a table for each client into the one table that they would be if all were written alike."""

import collections
import dataclasses
import re
import urllib.parse
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from tasks.read import columns, dataframes, dates, numerals, roles
from tasks.read.reading import Files, Reading
from tasks.read.table import TEXT, Table, as_text, require_sound
from tasks.source import CLIENT_NAMES
from tasks.wording import key, listed
from tff_wide.errors import UserError

_SHARD = r"(.*-)?\d+-of-\d+.*|part-\d+.*"  # of one table, as Hugging Face and Spark save it
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_frames(frames: Mapping[object, pd.DataFrame], reading: Reading) -> Table:
    """A client for each DataFrame of a dict."""
    if not reading.predicting and set(map(str, frames)) == {"train", "test"}:
        raise UserError(
            "A dict of DataFrames has one for each client. Give a training and a test set as the "
            "pair (train, test)."
        )
    tables = [dataframes.read_frame(f, reading, f"The DataFrame {n!r}") for n, f in frames.items()]
    ids = list(map(str, frames))
    return join("The DataFrames", tables, ids, dataclasses.replace(reading, clients=tuple(ids)))


def clients_of(files: Files) -> list[str] | None:
    """The files' stems; or, where those do not tell them apart, their paths. Shards are none."""
    if repeated := [
        names for names, n in collections.Counter(files.names.values()).items() if n > 1
    ]:
        twins = " and ".join(str(path) for path in files.names if files.names[path] == repeated[0])
        raise UserError(
            f"{twins} would be one client, and may hold the same rows. Remove one, or give a "
            "pattern such as '*.csv'."
        )
    paths = [(*f, "" if re.fullmatch(_SHARD, stem) else stem) for *f, stem in files.names.values()]
    stems, shared = [path[-1] for path in paths], files.shared_folders
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    end = -1 if len(set(stems)) == 1 else None
    names = ["/".join(filter(None, path[shared:end])) for path in paths]
    return names if all(names) else None


def add_partition(site: Table, folders: Sequence[str]) -> None:
    """Gives a table the columns that its folders hold, as in hospital=north/ of Parquet."""
    for name, equals, value in (map(urllib.parse.unquote, f.partition("=")) for f in folders):
        if name and equals and not site.find(name):
            site.frame[name] = pd.Series(value.removeprefix(_HIVE_NULL), site.frame.index, TEXT)


def join(where: str, sites: list[Table], clients: list[str] | None, reading: Reading) -> Table:
    """The sites' rows in one table. Unless it has a column of clients, it gets `clients` as one."""
    settings, sizes = reading.settings, [len(site.rows) for site in sites]
    spellings = {key(name): name for site in reversed(sites) for name in site.frame}
    for site in sites:
        _respell(site, spellings)
    names = list(dict.fromkeys(name for site in sites for name in site.frame))
    table = Table(where, np.concatenate([site.rows for site in sites]), pd.DataFrame(columns=names))
    table.sites = np.repeat(np.array([site.where for site in sites], object), sizes)
    table.declared = list(dict.fromkeys(name for site in sites for name in site.declared))
    table.flaws = {n: f"in {s.where}, {flaw}" for s in sites for n, flaw in s.flaws.items()}
    table.notes = [note for site in sites for note in site.notes]
    ignored, wanted = table.find(*settings.ignore_columns), table.find(*reading.wanted)
    used = [name for name in (wanted if reading.predicting else names) if name not in ignored]
    for name in used:
        lacking = [site.where for site in sites if name not in site.frame]
        having = [site.where for site in sites if name in site.frame]
        which = (
            f"only in {listed(having)}"
            if len(having) < len(lacking)
            else f"lacking in {listed(lacking)}"
        )
        if lacking:
            table.problems.append(
                f"the column {name!r} is {which}. Give it to all, or to --ignore_columns"
            )
    require_sound(table, *sites)
    _write_alike(table, sites, used, reading)
    require_sound(table, *sites)
    table.fill((name, _joined_column(name, sites)) for name in names)
    if all(site.given for site in sites):
        table.nested = [name for name in used if any(name in site.nested for site in sites)]
        kept = [name for name in used if name in (*wanted, *table.nested)]
        kept = [name for name in kept if all(name in site.given for site in sites)]
        table.given = {name: pd.concat([site.given[name] for site in sites]) for name in kept}
    if clients and (name := _column_for(clients, table, reading)):
        ids = pd.Series(clients, dtype=TEXT).repeat(sizes).reset_index(drop=True)
        table.fill([*table.frame.items(), (name, ids)])
    return table


def _column_for(sites: list[str], table: Table, reading: Reading) -> str | None:
    """The name of the column that the sites' names become, if they become one.

    To a model that knows none of them they are no clients, as a file for each month is none.
    """
    if not reading.predicting:
        usual = key(reading.settings.client_column or CLIENT_NAMES[0]) == CLIENT_NAMES[0]
        return CLIENT_NAMES[0] if usual and not table.find(*CLIENT_NAMES) else None
    are_known = columns.positions(sites, reading.clients).max() >= 0
    if reading.client_columns and are_known and not table.find(*reading.client_columns):
        return reading.client_columns[0]
    return None if table.find("file") else "file"


def _respell(site: Table, spellings: Mapping[str, str]) -> None:
    def spelled(name: str) -> str:
        return spellings.get(key(name), name)

    site.frame.columns = site.frame.columns.map(spelled)
    site.flaws, site.given = (
        {spelled(n): v for n, v in d.items()} for d in (site.flaws, site.given)
    )
    site.declared, site.nested = list(map(spelled, site.declared)), list(map(spelled, site.nested))


def _write_alike(table: Table, sites: list[Table], used: list[str], reading: Reading) -> None:
    """Gives each site's numbers a decimal point and its dates the year first, by its own habits."""
    settings = reading.settings
    ids = table.find(settings.client_column, settings.group_column, *CLIENT_NAMES)
    dated = table.find(settings.time_column, *settings.date_columns)
    declared = {*table.find(*settings.categorical_columns), *table.declared}
    markers = roles.markers(table, settings.missing_values)
    numeric: list[list[str]] = [[] for _ in sites]
    for name in (name for name in used if name not in ids):
        kinds: dict[str, str] = {}  # a site that shows each
        for site, names in zip(sites, numeric, strict=True):
            if name in dated:
                dates.write_year_first(site, name, settings.date_order)
            kinds.setdefault(kind := columns.kind_of(site.frame[name], markers[name]), site.where)
            names += [name] if kind == "numbers" else []
        if {"numbers", "text"} <= set(kinds) and not (reading.predicting or name in declared):
            table.problems.append(
                f"the column {name!r} holds numbers in {kinds['numbers']} and text in "
                f"{kinds['text']}. Write it one way, or name it in --categorical_columns or "
                "--ignore_columns"
            )
    voters = [[name for name in names if name not in declared] for names in numeric]
    shown = list(map(numerals.shown_mark, sites, voters))
    habits: dict[str, set[str]] = collections.defaultdict(set)  # for sites that show no mark
    for site, mark in zip(sites, shown, strict=True):
        habits[site.separator] |= {mark} if mark else set()
    for site, names, voting, mark in zip(sites, numeric, voters, shown, strict=True):
        alike = habits[site.separator]
        usual = settings.decimal or (min(alike) if len(alike) == 1 else None)
        if (mark or numerals.decimal_mark(site, voting, usual)) == "comma":
            for name in names:
                site.frame[name] = numerals.with_point(site.frame[name])


def _joined_column(name: str, sites: list[Table]) -> pd.Series:
    parts = [
        s.frame[name] if name in s.frame else pd.Series("", s.frame.index, TEXT) for s in sites
    ]
    alike = len({part.dtype for part in parts}) == 1
    return pd.concat(parts if alike else map(as_text, parts), ignore_index=True)

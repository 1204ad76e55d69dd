"""Finds the columns that flags name: the label, the ids, the time, and the ignored ones."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tasks.columns.cells import Table
from tasks.settings import ReadSettings
from tasks.source import CLIENT_NAMES, LABEL_NAMES, Column
from tasks.wording import listed
from tff_wide.errors import UserError


class Roles(NamedTuple):
    """The columns that are no inputs; but `--date_columns` may make one of the time."""

    label: Column | None
    client: Column | None
    group: Column | None
    time: Column | None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self if column]

    def within(self, table: Table) -> "Roles":
        """Those that another table has too, as it spells them."""

        def own(column: Column | None) -> Column | None:
            found = table.find(column.name) if column else []
            return dataclasses.replace(column, name=found[0]) if column and found else None

        return Roles(*map(own, self))


def find(table: Table, settings: ReadSettings) -> Roles:
    """The roles in a table, which is given a problem for each that is lacking or unclear."""
    label = table.label or _role(table, "label_column", settings.label_column, LABEL_NAMES, [])
    client = _role(table, "client_column", settings.client_column, CLIENT_NAMES, [label])
    group = _role(table, "group_column", settings.group_column, (), [])
    time = _role(table, "time_column", settings.time_column, (), [])
    if label is None and not settings.label_column and not table.find(*LABEL_NAMES):
        table.problems.append(f"give --label_column, one of: {listed(list(table.columns))}")
    for flag, name in (("client", client), ("group", group), ("time", time)):
        if label and label == name:
            raise UserError(f"--label_column and --{flag}_column both name {label!r}.")
    missing = markers(table, settings.missing_values)

    def column(name: str | None, date_order: str | None = None) -> Column | None:
        return Column(name, markers=missing[name], date_order=date_order) if name else None

    return Roles(column(label), column(client), column(group), column(time, settings.date_order))


def named(table: Table, flag: str, names: Sequence[str]) -> list[str]:
    """The columns that a flag names, as the table spells them."""
    if unknown := [name for name in names if not table.find(name)]:
        table.problems.append(
            f"--{flag}={','.join(unknown)}: there is no such column. The columns are: "
            f"{listed(list(table.columns))}"
        )
    return table.find(*names)


def _role(
    table: Table, flag: str, given: str | None, usual: Sequence[str], taken: Sequence[str | None]
) -> str | None:
    """The column that a flag names, or else the one with a usual name that is not `taken`."""
    if given:
        return next(iter(named(table, flag, [given])), None)
    found = [name for name in table.find(*usual) if name not in taken]
    if len(found) > 1:
        table.problems.append(f"give --{flag}, as it could be {found[0]!r} or {found[1]!r}")
    return found[0] if len(found) == 1 else None


def markers(table: Table, missing_values: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """`--missing_values` by column. COLUMN:VALUE goes to that column alone."""
    found: dict[str, tuple[str, ...]] = dict.fromkeys(table.columns, ())
    for item in missing_values:
        prefix, _, value = item.rpartition(":")
        if prefix and not prefix[0].isdigit() and not table.find(prefix):
            named(table, "missing_values", [prefix])
        own = table.find(prefix) if prefix else []
        for name in own or table.columns:
            found[name] += (value.strip() if own else item,)
    return found

"""What the input columns of a table are, and how their cells are read."""

import dataclasses

LABEL_NAMES = ("label", "target", "class", "y")
CLIENT_NAMES = ("client", "client_id")


@dataclasses.dataclass(frozen=True)
class Column:
    """An input column, of numbers, of categories or of dates."""

    name: str
    levels: tuple[str, ...] | None = None  # the categories; None for numbers
    markers: tuple[str, ...] = ()  # what `--missing_values` adds for this column
    date_order: str | None = None  # for dates: day_first, month_first or open

    @property
    def is_numeric(self) -> bool:
        return self.levels is None and not self.date_order


@dataclasses.dataclass(frozen=True)
class Schema:
    """All that is needed to read more rows as a table's own were read."""

    columns: tuple[Column, ...]
    decimal: str | None = None  # the mark, if a flag or the table's numbers showed one
    separator: str = ","  # a table with the same one is taken to have the same mark
    encoding: str | None = None
    column_names: tuple[str, ...] = ()

    @property
    def dates(self) -> list[int]:
        """The positions of the columns of dates."""
        return [i for i, column in enumerate(self.columns) if column.date_order]

    @property
    def levels(self) -> dict[int, tuple[str, ...]]:
        """The levels of each column of categories, by its position."""
        return {i: c.levels for i, c in enumerate(self.columns) if c.levels is not None}

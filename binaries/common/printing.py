"""Plans and reports as terminal text."""

import textwrap
from typing import TYPE_CHECKING

from tff_wide.machine import cores, format_bytes, memory_limit

if TYPE_CHECKING:
    import pandas as pd

    from analysis.reporting.page import Report


def plan(cells: "pd.DataFrame", workers: int) -> None:
    formats = {"parameters": "{:,}".format, "memory": format_bytes, "seconds": _duration}
    header = [*cells.columns[:-1], "time"]
    print(cells.to_string(index=False, formatters=formats, header=header, na_rep="-"))
    left, limit = cells.dropna(), memory_limit()
    fitting = left[left["memory"] <= limit]
    seconds = max([fitting["seconds"].sum() / min(workers, cores()), *fitting["seconds"]])
    print(f"{len(left)} of {len(cells)} to run, in roughly {_duration(seconds)} on this machine.")
    if refused := len(left) - len(fitting):
        print(f"{refused} would be refused: the memory limit is {format_bytes(limit)}.")
    together = fitting["memory"].nlargest(workers).cumsum()
    if (together > limit).any():
        print(
            f"With --workers={workers} the largest cells need {format_bytes(together.iloc[-1])} "
            f"at once, and the limit is {format_bytes(limit)}. "
            f"Use --workers={(together <= limit).sum()}."
        )


def report(result: "Report") -> None:
    if result.gaps:
        print(f"\n{result.gaps}")
    print()
    for sentence in result.findings:
        print(textwrap.fill(f"- {sentence}", 100, subsequent_indent="  ", break_on_hyphens=False))
    print(f"\nReport: {result.path}\nFigures (PNG, PDF) and tables (CSV) are beside it.")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"

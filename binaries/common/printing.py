"""Plans and reports as terminal text."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tff_wide.errors import UserError
from tff_wide.machine import cores, format_bytes, memory_limit

if TYPE_CHECKING:
    import pandas as pd

    from analysis.reporting.page import Report


def plan(cells: "pd.DataFrame", workers: int) -> None:
    plans([cells], workers)


def plans(tables: Sequence["pd.DataFrame"], workers: int) -> None:
    """Prints what `plan_runs` gave. If no run with work left would start, that is an error."""
    refusals = [refusal for cells in tables for refusal in _plan(cells, workers)]
    if refusals and all(refusals):
        raise UserError(refusals[0])


def _plan(cells: "pd.DataFrame", workers: int) -> list[str]:
    """Prints a plan, and returns for each run with work left its refusal, or no text."""
    formats = {"parameters": "{:,}".format, "memory": format_bytes, "seconds": _duration}
    shown = cells.drop(columns="refusal")
    header = [*shown.columns[:-1], "time"]
    print(shown.to_string(index=False, formatters=formats, header=header, na_rep="-"))
    left, limit = cells.dropna(subset="seconds"), memory_limit()
    fitting = left[left["refusal"] == ""]
    seconds = max([fitting["seconds"].sum() / min(workers, cores()), *fitting["seconds"]])
    print(f"{len(left)} of {len(cells)} to run, in roughly {_duration(seconds)} on this machine.")
    if refused := len(left) - len(fitting):
        print(f"{refused} would be refused:")
        for refusal in left["refusal"].drop(fitting.index).unique():
            print(_item(refusal))
    together = fitting["memory"].nlargest(workers).cumsum()
    if (together > limit).any():
        print(
            f"With --workers={workers} the largest cells need {format_bytes(together.iloc[-1])} "
            f"at once, and the limit is {format_bytes(limit)}. "
            f"Use --workers={(together <= limit).sum()}."
        )
    return list(left["refusal"])


def report(result: "Report") -> None:
    """Prints a report with its answers first. A command stays on one line, to be pasted."""
    count = len(result.answers)
    for answer, verdict in zip(result.answers, result.findings, strict=False):
        texts = [verdict]
        if chosen := answer.recommendation:
            again = f"\nTo train it again: {chosen.command}" if chosen.command else ""
            again = "" if "mirrored_labels" in answer.cautions else again  # other rows by now
            use = f"{chosen.text}\nIts first run is {chosen.run}{again}"
            texts = [use, verdict] if answer.complete else [verdict, use]
        for line in (line for text in texts for line in ("", *text.splitlines())):
            text, start, command = line.partition(" tff-wide ")
            print(textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False))
            if command:
                print(f"   {start}{command}")
    if result.gaps:
        print(f"\n{result.gaps}")
    print()
    for sentence in result.findings[count:]:
        print(_item(sentence))
    print(f"\nReport: {result.path}\nFigures (PNG, PDF) and tables (CSV) are beside it.")


def _item(sentence: str) -> str:
    return textwrap.fill(f"- {sentence}", 100, subsequent_indent="  ", break_on_hyphens=False)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"

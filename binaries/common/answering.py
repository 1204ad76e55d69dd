"""What the commands share: the flags of a question, and printing its answer."""

import textwrap
from typing import TYPE_CHECKING

from absl import flags

from tff_wide.metrics import METRICS

if TYPE_CHECKING:
    from analysis.reporting.page import Report


def question_flags(values: flags.FlagValues, max_gap: float | None = None) -> None:
    """The flags that say what is asked. `max_gap` is that flag's default."""
    text = "Name the smallest width whose gap is under this; 0.01 is one point."
    flags.DEFINE_float("max_gap", max_gap, text, flag_values=values)
    text = "Whose gap --max_gap bounds: aggregate, local or last_client. A study keeps its own."
    flags.DEFINE_string("gap_of", "aggregate", text, values)
    text = f"The score: {', '.join(METRICS)}. Default: accuracy; auc if a label is rare; for "
    text += "regression, r2 in a study and else the loss."
    flags.DEFINE_string("metric", None, text, values)


def print_report(result: "Report") -> None:
    """Prints a report with its answers first. A command stays on one line, to be pasted."""
    count = len(result.answers)
    for answer, verdict in zip(result.answers, result.findings, strict=False):
        texts = [verdict]
        if chosen := answer.recommendation:
            use = f"{chosen.text}\n\n{chosen.use}"
            texts = [use, verdict] if answer.complete else [verdict, use]
        for line in (line for text in texts for line in ("", *text.splitlines())):
            text, start, command = line.partition(" tff-wide ")
            print(textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False))
            if command:
                print(f"   {start}{command}")
    if result.gaps:
        print(f"\n{result.gaps}")
    for note in result.notes:
        print(f"\n{textwrap.fill(note, 100)}")
    print()
    for sentence in result.findings[count:]:
        print(textwrap.fill(f"- {sentence}", 100, subsequent_indent="  ", break_on_hyphens=False))
    print(f"\nReport: {result.path}\nFigures (PNG, PDF) and tables (CSV) are beside it.")

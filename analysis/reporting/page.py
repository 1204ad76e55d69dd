"""Rebuilds figures, tables and report.html from stored runs. It never imports TensorFlow."""

import base64
import dataclasses
import html
import importlib.resources
import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from analysis.inference.conclusions import Conclusions
from analysis.reporting import advice, advice_tables, sweep_tables
from analysis.reporting.advice import Advice
from analysis.reporting.figures import gallery, of_answer, style
from analysis.reporting.sweep_tables import Table
from analysis.reporting.text import (
    commands,
    next_steps,
    of_cautions,
    of_clients,
    of_options,
    of_study,
    of_sweep,
    of_width,
)
from analysis.results import group, load, publish, question
from analysis.results.group import Section
from analysis.results.load import Run
from analysis.results.question import OWN_OR_AGGREGATE
from tff_wide import fields
from tff_wide.errors import UserError

_MOST_DRAWN = 8  # answers in a section
_IN_THE_ANSWER = (
    "gap",
    "gaps",
    "clients",
    "costs",
    "traffic",
)  # figures and tables that it shows its own way
_WRITERS = (
    advice_tables,
    commands,
    next_steps,
    of_cautions,
    of_clients,
    of_options,
    of_study,
    of_width,
)


@dataclasses.dataclass(frozen=True)
class Report:
    """A report that was written. A notebook displays it.

    Attributes:
        path: Where report.html is.
        findings: Its findings as sentences, beginning with the answers.
        gaps: Its tables of gaps and of options as plain text.
        answers: The content of answer.json.
    """

    path: Path
    findings: list[str]
    gaps: str
    answers: Sequence[Advice] = ()

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:48rem;border:0"></iframe>'


class Image(NamedTuple):
    name: str
    caption: str
    png: str  # in base 64


@dataclasses.dataclass(frozen=True)
class Part:
    """A section on the page. `answers` has each setting's conclusions, with its figures by name."""

    section: Section
    answers: dict[Conclusions, dict[str, Image]]
    findings: list[str]
    shortfall: list[str]
    images: list[Image]
    tables: dict[str, Table]
    unfinished: list[Run]
    settings: dict[str, str]


def report(
    output_dir: str | Path,
    *,
    max_gap: float | None = None,
    gap_of: str = OWN_OR_AGGREGATE,
    metric: str | None = None,
    target: float | None = None,
) -> Report:
    """Writes report.html, figures (PNG, PDF) and tables (CSV) for the runs in or under a folder.

    Args:
        output_dir: A run, a sweep, a study or a folder of them, finished or not.
        max_gap: With it, the findings begin with the answers of `recommend_width`, which also go
            to answer.json. A study is otherwise asked its own question.
        gap_of: Whose gap `max_gap` bounds: aggregate, local or last_client. Default: a study's
            own, or else the aggregate's.
        metric: The score. Default: a study's own, or else accuracy, or the loss for regression.
        target: A test score, such as 0.97. The report then says when each run reaches it.
    """
    question.check(max_gap, gap_of)
    if target is not None and not (isinstance(target, int | float) and math.isfinite(target)):
        raise UserError(f"--target must be a finite number, not {target!r}.")
    root = fields.folder(output_dir)
    runs, sections = group.sections(root, metric)
    contents = {"results.csv": sweep_tables.as_csv(load.tidy(runs))} if runs else {}
    parts = [
        _part(section, advice.conclude(section, max_gap, gap_of), target, contents)
        for section in sections
    ]
    answers = [advice.advise(found) for part in parts for found in part.answers]
    if answers:
        content = {"answers": [answer.to_json() for answer in answers]}
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        contents["answer.json"] = text.encode()
    template = importlib.resources.files(__package__).joinpath("report.html.j2").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    names = {"title": root.resolve().name, "parts": parts, "words": _words}
    names |= {module.__name__.rpartition(".")[2]: module for module in _WRITERS}
    contents["report.html"] = page.render(names).encode()
    path = publish.publish(root, contents)["report.html"]
    sentences = [f"{a.setting}: {a.text}" if a.setting and answers[1:] else a.text for a in answers]
    sentences += [sentence for part in parts for sentence in _sentences(part)]
    return Report(path, sentences, "\n\n".join(filter(None, map(_tables_text, parts))), answers)


def _words(command: str) -> list[str]:
    """A command's words as a shell has them, so that a page breaks its line only between them."""
    return list(map(shlex.quote, shlex.split(command)))


def _part(
    section: Section, answers: list[Conclusions], target: float | None, contents: dict[str, bytes]
) -> Part:
    """A section's part of the page. Its files are added to `contents`."""
    prefix = section.name.replace("/", "_") + "_" if section.name else ""

    def image(name: str, caption: str, figure: Figure, number: int = 1) -> Image:
        rendered, stem = style.render(figure), f"{prefix}{name}{f'_{number}' * (number > 1)}"
        contents.update({f"{stem}.{suffix}": data for suffix, data in rendered.items()})
        return Image(name, caption, base64.b64encode(rendered["png"]).decode())

    numbers = sweep_tables.numbers(section, target)
    for name, table in (numbers | {"summary": section.summary}).items():
        if table.size:
            contents[f"{prefix}{name}.csv"] = sweep_tables.as_csv(table)
    drawn = [found for found in answers if found.verdict.focus][:_MOST_DRAWN]
    pictures = {
        found: {item[0]: image(*item, number) for item in of_answer.draw(found)}
        for number, found in enumerate(drawn, 1)
    }
    images = [image(*item) for item in gallery.draw(section, numbers)]
    findings = list(of_sweep.targets(section, numbers["targets"]))
    if not answers and any(run.config.mirrors_labels for run in section.runs):
        findings.append(of_cautions.MIRRORED)
    hidden = _IN_THE_ANSWER if section.study else _IN_THE_ANSWER[:2] if drawn else ()
    return Part(
        section,
        {found: pictures.get(found, {}) for found in answers},
        findings + ([] if section.study else of_sweep.sentences(section, numbers, not drawn)),
        [] if section.study else of_sweep.unfinished(section),
        [item for item in images if item.name not in hidden],
        {
            name: sweep_tables.readable(name, table, section.metric)
            for name, table in numbers.items()
            if table.size and name not in hidden
        },
        [run for run in (*section.runs, *section.beside) if not run.finished],
        _settings(section),
    )


def _sentences(part: Part) -> list[str]:
    """What `Report.findings` has of a section, after the answers."""
    said = []
    for found in part.answers:
        own = [f"Caution: {caution}" for caution in of_cautions.cautions(found)]
        own += [of_width.held_out(found), of_width.effect(found), *of_clients.gains(found)]
        if stored := found.setting.stored:
            own += [of_width.passed_over(found), *of_width.remains(found)[1:]]
            own += of_clients.differences(found)
            own += of_study.notes(stored)
        lead = f"{found.setting.name}: " if len(part.answers) > 1 else ""
        said += [lead + sentence for sentence in own if sentence]
    lead = f"{part.section.name}: " if part.section.name else ""
    return said + [lead + sentence for sentence in part.findings + part.shortfall]


def _tables_text(part: Part) -> str:
    """Each answer's widths and options, or a sweep's table of gaps."""
    named = [
        (found.setting.name * (len(part.answers) > 1) or part.section.name, table(found))
        for found in part.answers
        for table in (advice_tables.widths, advice_tables.options)
    ]
    if own := [part.tables[name].cells for name in ("gaps", "traffic") if name in part.tables]:
        named = [(part.section.name, cells) for cells in own]
    texts = ((name, cells.to_string(index=False)) for name, cells in named if len(cells))
    return "\n\n".join(f"{name}:\n{text}" if name else text for name, text in texts)


def _settings(section: Section) -> dict[str, str]:
    """Each setting with the values that it takes."""
    table = pd.DataFrame([run.settings for run in section.started or section.runs], dtype=object)
    found = {name: {v for v in table[name] if v not in (None, "")} for name in table}
    values = {k: sorted(own, key=lambda v: (isinstance(v, str), v)) for k, own in found.items()}
    return {name: "; ".join(map(str, taken)) for name, taken in values.items() if taken}

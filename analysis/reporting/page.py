"""Rebuilds figures, tables and report.html from stored runs. It never imports TensorFlow."""

import base64
import dataclasses
import importlib.resources
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from analysis.reporting import advice, advice_tables, publish, sweep_tables
from analysis.reporting.advice import Advice, Answer
from analysis.reporting.figures import gallery, gap_and_score, style
from analysis.reporting.sweep_tables import Table
from analysis.reporting.text import findings, story
from analysis.reporting.text.next_steps import Step
from analysis.results import group, load, question
from analysis.results.group import Section
from analysis.results.load import Run
from tff_wide import fields
from tff_wide.errors import UserError

_MOST_ANSWER_FIGURES = 8  # in a section


@dataclasses.dataclass(frozen=True)
class Report:
    """A report that was written.

    Attributes:
        path: Where report.html is.
        findings: Its findings as sentences, beginning with the answers.
        gaps: Its gap tables as plain text.
        answers: The content of answer.json.
    """

    path: Path
    findings: list[str]
    gaps: str
    answers: Sequence[Advice] = ()


class Image(NamedTuple):
    name: str
    caption: str
    png: str  # in base 64


@dataclasses.dataclass(frozen=True)
class AnswerPart:
    """An answer on the page. The fields after `answer` are in the order of the page."""

    answer: Answer
    subject: str
    headline: list[str]
    cautions: list[str]
    steps: list[Step]
    image: Image | None
    remains: list[str]
    remedies: pd.DataFrame
    widths: pd.DataFrame
    on_clients: str
    clients: pd.DataFrame
    costs: pd.DataFrame
    search: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class Part:
    """A section on the page."""

    section: Section
    answers: list[AnswerPart]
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
    gap_of: str = "aggregate",
    metric: str | None = None,
    target: float | None = None,
) -> Report:
    """Writes report.html, figures (PNG, PDF) and tables (CSV) for the runs in or under a folder.

    Args:
        output_dir: A run, a sweep, a study or a folder of them, finished or not.
        max_gap: With it, the findings begin with the answers of `recommend_width`, which also go
            to answer.json. A study is otherwise asked its own question.
        gap_of: Whose gap `max_gap` bounds: aggregate, local or last_client.
        metric: The score. Default: a study's own, or else accuracy, or the loss for regression.
        target: A test score, such as 0.97. The report then says when each run reaches it.
    """
    question.check(max_gap, gap_of)
    if target is not None and not (isinstance(target, int | float) and math.isfinite(target)):
        raise UserError(f"--target must be a finite number, not {target!r}.")
    root = fields.folder(output_dir)
    runs, found = group.sections(root, metric)
    contents = {"results.csv": sweep_tables.as_csv(load.tidy(runs))} if runs else {}
    parts = [
        _part(section, advice.answers(section, max_gap, gap_of), target, contents)
        for section in found
    ]
    answers = [item.answer.advice for part in parts for item in part.answers]
    if answers:
        content = {"answers": [answer.to_json() for answer in answers]}
        contents["answer.json"] = (
            json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        ).encode()
    template = importlib.resources.files(__package__).joinpath("report.html.j2").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    contents[publish.PAGE] = page.render(title=root.resolve().name, parts=parts).encode()
    path = publish.publish(root, contents)[publish.PAGE]
    sentences = [f"{a.setting}: {a.text}" if a.setting else a.text for a in answers]
    sentences += [sentence for part in parts for sentence in _sentences(part)]
    return Report(path, sentences, "\n\n".join(filter(None, map(_gap_text, parts))), answers)


def _part(
    section: Section, answers: list[Answer], target: float | None, contents: dict[str, bytes]
) -> Part:
    """A section's part of the page. Its files are added to `contents`."""
    prefix = section.name.replace("/", "_") + "_" if section.name else ""

    def image(name: str, caption: str, figure: Figure) -> Image:
        rendered = style.render(figure)
        contents.update({f"{prefix}{name}.{suffix}": data for suffix, data in rendered.items()})
        return Image(name, caption, base64.b64encode(rendered["png"]).decode())

    numbers = sweep_tables.numbers(section, target)
    for name, table in (numbers | {"summary": section.summary}).items():
        if table.size:
            contents[f"{prefix}{name}.csv"] = sweep_tables.as_csv(table)
    drawn = [answer for answer in answers if answer.assessment.finite][:_MOST_ANSWER_FIGURES]
    pictures = {
        answer: image(f"answer_{i}" if i > 1 else "answer", _CAPTION, gap_and_score.draw(answer))
        for i, answer in enumerate(drawn, 1)
    }
    images = [image(*item) for item in gallery.draw(section, numbers)]
    sentences = list(findings.targets(section, numbers["targets"]))
    return Part(
        section,
        [_answer_part(answer, pictures.get(answer)) for answer in answers],
        sentences if section.study else sentences + findings.sentences(section, numbers),
        [] if section.study else findings.unfinished(section),
        [item for item in images if not (drawn and item.name == "gap")],  # the answer shows it
        {
            name: sweep_tables.readable(name, t, section.metric)
            for name, t in numbers.items()
            if t.size
        },
        [run for run in (*section.runs, *section.beside) if not run.finished],
        _settings(section),
    )


_CAPTION = (
    "Above: the score at each width, among the baselines. Below: the gap, with its interval. A "
    "width meets the bound if its whole interval is in the shaded area."
)


def _answer_part(answer: Answer, image: Image | None) -> AnswerPart:
    assessment = answer.assessment
    return AnswerPart(
        answer,
        story.subject(answer),
        story.headline(answer),
        story.cautions(assessment),
        answer.steps,
        image,
        story.remains(answer),
        advice_tables.remedies(answer),
        advice_tables.widths(assessment),
        story.clients(answer),
        advice_tables.clients(answer),
        advice_tables.costs(assessment),
        advice_tables.search(assessment),
    )


def _sentences(part: Part) -> list[str]:
    """What `Report.findings` has of a section, after the answers."""
    found = []
    for item in part.answers:
        comparison = item.answer.assessment.comparison
        own = [f"Caution: {caution}" for caution in item.cautions]
        if comparison.inquiry:
            own = [*item.headline[1:], *own, *item.remains, item.on_clients]
            own += comparison.inquiry.notes
        lead = f"{comparison.setting}: " if len(part.answers) > 1 else ""
        found += [lead + sentence for sentence in own if sentence]
    lead = f"{part.section.name}: " if part.section.name else ""
    return found + [lead + sentence for sentence in part.findings + part.shortfall]


def _gap_text(part: Part) -> str:
    """A study's table of widths for each setting, or a sweep's table of gaps."""
    if part.section.study:
        named = [(item.answer.advice.setting, item.widths) for item in part.answers]
    else:
        named = [(part.section.name, part.tables["gaps"].cells)] if "gaps" in part.tables else []
    texts = ((name, cells.to_string(index=False)) for name, cells in named if len(cells))
    return "\n\n".join(f"{name}:\n{text}" if name else text for name, text in texts)


def _settings(section: Section) -> dict[str, str]:
    """Each setting with the values that it takes."""
    table = pd.DataFrame([run.settings for run in section.started or section.runs], dtype=object)
    values = {name: sorted({v for v in table[name] if v not in (None, "")}) for name in table}
    return {name: "; ".join(map(str, taken)) for name, taken in values.items() if taken}

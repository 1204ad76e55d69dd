"""Rebuilds figures, tables and report.html from stored runs. It never imports TensorFlow."""

import base64
import dataclasses
import html
import json
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from analysis.inference import reliability, sweep_frames
from analysis.inference.conclusions import Conclusions, conclude
from analysis.reporting import tables
from analysis.reporting.advice import Advice, advise
from analysis.reporting.figures import gallery, style
from analysis.reporting.text import commands, of_the_model, paths, phrases, sentences
from analysis.results import coefficients, group, load, publish, question
from analysis.settings import NAMES
from tff_wide import fields
from tff_wide.errors import UserError
from tff_wide.storage.csv_files import as_text

_MOST_DRAWN = 8  # answers in a section
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    finalize=jinja2.pass_context(lambda context, value: context["names"].alone(value)),
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(commands=commands, phrases=phrases, sentences=sentences, tables=tables)
_TEMPLATES.globals.update(captions=gallery.CAPTIONS, of_the_model=of_the_model, shlex=shlex)


@dataclasses.dataclass(frozen=True)
class Report:
    """A report that was written. A notebook displays it.

    Attributes:
        path: Where report.html is.
        findings: Its findings as sentences, beginning with the answers.
        gaps: Its main tables as plain text, such as the gaps and the options.
        answers: The content of answer.json.
        tables: Its CSV files as DataFrames, by name: `tables["gaps"]` has the gaps.
        notes: How to read the tables of `gaps`.
    """

    path: Path
    findings: list[str]
    gaps: str
    answers: Sequence[Advice] = ()
    tables: dict[str, pd.DataFrame] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    notes: Sequence[str] = ()

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:48rem;border:0"></iframe>'


class Part(NamedTuple):
    """A section on the page. Its images, and each answer's, are PNGs in base 64 by name."""

    section: group.Section
    answers: dict[Conclusions, dict[str, str]]
    findings: list[str]
    images: dict[str, str]
    tables: dict[str, pd.DataFrame]

    @property
    def settings(self) -> dict[str, list[object]]:
        """Each setting with the values that it takes."""
        runs = self.section.started or self.section.runs
        taken = {name: {run.settings[name] for run in runs} - {None, ""} for name in NAMES}
        return {n: sorted(v, key=lambda x: (isinstance(x, str), x)) for n, v in taken.items() if v}


def report(
    output_dir: str | Path,
    *,
    max_gap: float | None = None,
    gap_of: str | None = None,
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
        metric: The score. Default: a study's own, or else accuracy, AUC where a label is rare, or
            the loss for regression.
        target: A test score, such as 0.97. The report then says when each run reaches it.
    """
    question.check(max_gap, gap_of)
    if target is not None and not (isinstance(target, int | float) and math.isfinite(target)):
        raise UserError(f"--target must be a finite number, not {target!r}.")
    root = fields.folder(output_dir)
    runs, sections = group.sections(
        root, metric, gap_of in (None, question.AGGREGATE) and not target
    )
    frames, contents = {"results": load.tidy(runs)} if runs else {}, dict[str, bytes]()
    parts = [_part(s, conclude(s, max_gap, gap_of), target, frames, contents) for s in sections]
    contents |= {f"{name}.csv": _as_csv(table) for name, table in frames.items()}
    answers = [advise(answer) for part in parts for answer in part.answers]
    if answers:
        content = {"answers": [answer.to_json() for answer in answers]}
        contents["answer.json"] = f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode()
    template = _TEMPLATES.get_template("report.html.j2")
    page = template.render(
        title=root.resolve().name, parts=parts, names=paths.FileNames(root, sections)
    )
    path = publish.publish(root, contents | {"report.html": page.encode()})["report.html"]
    findings = [_led_by(a.setting if len(answers) > 1 else "", a.text) for a in answers]
    findings += [sentence for part in parts for sentence in _sentences(part)]
    notes = [text for name, text in tables.NOTES.items() if any(name in p.tables for p in parts)]
    printed = "\n\n".join(text for part in parts for text in _printed(part))
    return Report(path, findings, printed, answers, frames, notes)


def _as_csv(table: pd.DataFrame) -> bytes:
    """A CSV file in which no text is run as a formula."""
    texts = {name: table[name].map(as_text) for name in table.select_dtypes(object)}
    kept = {name: column for name, column in texts.items() if column.dtype == object}
    return table.assign(**kept).rename(columns=as_text).to_csv(index=False).encode()


def _part(
    section: group.Section,
    answers: list[Conclusions],
    target: float | None,
    frames: dict,
    contents: dict,
) -> Part:
    """Returns a section's part of the page, and adds its tables and its files to those."""
    prefix = section.name.replace("/", "_") + "_" if section.name else ""

    def image(stem: str, figure: Figure) -> str:
        rendered = style.render(figure)
        contents.update({f"{prefix}{stem}.{suffix}": data for suffix, data in rendered.items()})
        return base64.b64encode(rendered["png"]).decode()

    def add_coefficients(run: load.Run | None, ending: str = "") -> None:
        if run and (table := coefficients.table(run)) is not None:
            frames[f"{prefix}coefficients{ending}"] = table

    numbers = sweep_frames.tables(section, target)
    frames.update({prefix + name: table for name, table in numbers.items()})
    drawn = [answer for answer in answers if answer.runs][:_MOST_DRAWN]
    pictures: dict[Conclusions, dict[str, str]] = {answer: {} for answer in answers}
    for i, answer in enumerate(drawn):
        ending = f"_{i + 1}" if i else ""
        pictures[answer] = {
            name: image(name + ending, f) for name, f in gallery.draw_answer(answer)
        }
        add_coefficients(answer.delivered, ending)
    is_predicted = "predicted_train_loss" in numbers.get("centralized", ())
    is_of_theory = "gaps" not in numbers and ("slopes" in numbers or is_predicted)
    said = sentences.findings(
        section,
        answered=bool(drawn) or "privacy" in numbers,
        scored="traffic" in numbers and not section.only_run,
    )
    findings = [] if section.study or is_of_theory else list(said)
    if not answers:  # an answer has these among its cautions
        findings += [sentences.MIRRORED] * any(run.config.mirrors_labels for run in section.runs)
        findings += sentences.shortfall(section)
    for name in ("gaps", "clients", "costs", "traffic") if section.study else ():
        numbers.pop(name, None)  # its answers show these
    for name in ("gaps", "costs") if "privacy" in numbers else ():
        numbers.pop(name, None)  # which have a line for each rate
    images = {name: image(name, figure) for name, figure in gallery.draw(section, numbers)}
    findings += [] if section.study else of_the_model.privacy_of(section.finished)
    if run := section.only_run:
        add_coefficients(run)
        if found := reliability.assess([run], bool(run.outputs(personal=True)), may_fit=False):
            findings.append(of_the_model.calibration(found))
            images["reliability"] = image("reliability", gallery.reliability(found))
    shown = (n for n in numbers if n in tables.HEADINGS and not (drawn and n == "gaps"))
    cells = {name: tables.readable(numbers[name], phrases.Units(section.metric)) for name in shown}
    cells = {name: table for name, table in cells.items() if len(table)}
    return Part(section, pictures, findings, images, cells)


def _led_by(name: str, text: str, space: str = " ") -> str:
    return f"{name}:{space}{text}" if name else text


def _sentences(part: Part) -> list[str]:
    """What `Report.findings` has of a section, after the answers."""
    findings = []
    for answer in part.answers:
        said = [f"Caution: {caution}" for caution in sentences.cautions(answer)]
        said += [sentences.cost_of_apart(answer), sentences.new_client(answer)]
        said += [of_the_model.calibration(answer.reliability)]
        said += [sentences.held_out(answer), *sentences.effect(answer)]
        said += [*sentences.client_tallies(answer), *sentences.differences(answer)]
        said += sentences.left_out(answer)
        name = answer.problem.name if len(part.answers) > 1 else ""
        findings += [_led_by(name, sentence) for sentence in said if sentence]
    return findings + [_led_by(part.section.name, sentence) for sentence in part.findings]


def _printed(part: Part) -> list[str]:
    """Each answer's widths and options, and a sweep's main tables, as text."""
    named = [
        (answer.problem.name if len(part.answers) > 1 else part.section.name, table(answer))
        for answer in part.answers
        for table in (tables.widths, tables.options)
    ]
    printed = [name for name in part.tables if name not in ("clients", "costs")]
    named += [(part.section.name, part.tables[name]) for name in printed]
    return [
        _led_by(name, cells.to_string(index=False), "\n") for name, cells in named if len(cells)
    ]

"""Rebuilds figures, tables and report.html from stored runs. It never imports TensorFlow."""

import base64
import dataclasses
import importlib.resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from analysis.reporting import findings, gallery, style
from analysis.results import advice, comparisons, loading, sections
from analysis.results.sections import Section
from tff_wide.storage import files
from tff_wide.storage.tables import as_text

_TABLES = {
    "gaps": (comparisons.gap_table, "The non-IID gap, over the last 5% of rounds"),
    "slopes": (comparisons.slope_table, "Exponents of the width"),
    "centralized": (comparisons.centralized_table, "FedAvg against centralized training"),
    "costs": (comparisons.cost_table, "Test score at equal cost, each with its best rate"),
}


@dataclasses.dataclass(frozen=True)
class Report:
    """Where report.html is, its findings as sentences, and its gap tables as plain text."""

    path: Path
    findings: list[str]
    gaps: str


def report(
    output_dir: str | Path, *, max_gap: float | None = None, gap_of: str = "aggregate"
) -> Report:
    """Writes report.html, figures (PNG, PDF) and tables (CSV) for the runs in or under a folder.

    With `max_gap`, the findings begin with the answer of `recommend_width`.
    """
    advice.check_question(max_gap, gap_of)
    root = Path(output_dir)
    runs = loading.load_runs(root)
    with files.writing_to(root):
        _write_csv(root / "results.csv", loading.tidy(runs))
        parts = [_build(section, root, max_gap, gap_of) for section in sections.group(runs)]
        template = (
            importlib.resources.files(__package__).joinpath("report.html.j2").read_text("utf-8")
        )
        page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        files.write_bytes(
            root / "report.html", page.render(title=root.resolve().name, parts=parts).encode()
        )
    return Report(
        root / "report.html",
        [sentence for part in parts for sentence in part["answers"] + part["findings"]],
        "\n\n".join(part["gaps"] for part in parts if part["gaps"]),
    )


def _build(section: Section, root: Path, max_gap: float | None, gap_of: str) -> dict[str, Any]:
    prefix = section.name.replace("/", "_") + "_" if section.name else ""
    tables = {name: make(section) for name, (make, _) in _TABLES.items()}
    readable = {name: findings.readable(section, name, t) for name, t in tables.items() if t.size}
    for name, table in (tables | {"summary": section.summary}).items():
        if table.size:
            _write_csv(root / f"{prefix}{name}.csv", table)
    images = [
        (caption, base64.b64encode(style.save(figure, root / (prefix + name))).decode())
        for name, caption, figure in gallery.draw(section, tables)
    ]
    answers = advice.advise(section, max_gap, gap_of) if max_gap else []
    lead = f"{section.name}: " if section.name else ""
    gaps = readable["gaps"].to_string(index=False) if "gaps" in readable else ""
    return {
        "name": section.name,
        "answers": [f"{a.setting}: {a.text}" if a.setting else a.text for a in answers],
        "findings": [lead + sentence for sentence in findings.sentences(section, tables)],
        "gaps": f"{section.name}:\n{gaps}" if section.name and gaps else gaps,
        "images": images,
        "tables": [(_TABLES[name][1], table) for name, table in readable.items()],
        "unfinished": [run for run in section.runs if run.state != "finished"],
        "settings": _settings(section),
    }


def _settings(section: Section) -> dict[str, str]:
    """Each setting with the values that it takes."""
    table = pd.DataFrame([run.settings for run in section.started or section.runs], dtype=object)
    values = {name: sorted({v for v in table[name] if v not in (None, "")}) for name in table}
    return {name: "; ".join(map(str, taken)) for name, taken in values.items() if taken}


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    texts = {name: table[name].map(as_text) for name in table.select_dtypes(object)}
    files.write_bytes(path, table.assign(**texts).to_csv(index=False).encode())

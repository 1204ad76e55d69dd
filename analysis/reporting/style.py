"""The look of every figure, and the two that need no stored run."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tff_wide.storage import files

# Paul Tol's colour-blind-safe "muted" scheme and black, for width factors 1, 2, 4, ..., 512.
_PALETTE = (
    "#CC6677",
    "#DDCC77",
    "#117733",
    "#88CCEE",
    "#332288",
    "#AA4499",
    "#44AA99",
    "#882255",
    "#999933",
    "#000000",
)
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 4)))
MARKERS = ("o", "s", "^", "D", "v", "P")
GREY, ORANGE = "#666666", "#EE7733"  # for what is not a width


def width_colours(factors: Iterable[int]) -> dict[int, str]:
    """A power of two has the same colour everywhere. Other widths take the colours left over."""
    factors = sorted(set(factors))
    fixed = {2**i: colour for i, colour in enumerate(_PALETTE) if 2**i in factors}
    spare = [colour for colour in _PALETTE if colour not in fixed.values()] or [GREY]
    others = [factor for factor in factors if factor not in fixed]
    return fixed | {factor: spare[i % len(spare)] for i, factor in enumerate(others)}


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((max(4.0 * columns, 5.5), 3.0 * rows + 0.5), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.5)
    return figure, axes


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def label(panel: Axes, x: str, y: str, title: str = "") -> None:
    panel.set(xlabel=x, ylabel=y)
    panel.set_title(literal(textwrap.fill(title, 46)), fontsize=10)


def legend(figure: Figure) -> None:
    """One legend under all panels, with each entry once."""
    entries: dict[str, object] = {}
    for panel in figure.axes:
        handles, names = panel.get_legend_handles_labels()
        entries |= dict(zip(map(literal, names), handles, strict=True))
    fits = int(figure.get_figwidth() / (0.8 + 0.075 * max(map(len, entries), default=0)))
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=max(fits, 1),
        frameon=False,
        fontsize=9,
    )


def save(figure: Figure, stem: Path) -> bytes:
    """Writes stem.png and stem.pdf, and returns the PNG."""
    rendered = {"png": io.BytesIO(), "pdf": io.BytesIO()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and empty log axes
        figure.savefig(rendered["png"], format="png", dpi=130)
        figure.savefig(rendered["pdf"], format="pdf", metadata={"CreationDate": None})
    for suffix, content in rendered.items():
        files.write_bytes(stem.with_name(f"{stem.name}.{suffix}"), content.getvalue())
    return rendered["png"].getvalue()


def spectrum(eigenvalues: Mapping[str, np.ndarray]) -> Figure:
    figure, (panel,) = panels(1)
    for (kind, values), dashes in zip(eigenvalues.items(), DASHES, strict=False):
        positive = values[values > 0][::-1]
        panel.loglog(
            np.arange(1, len(positive) + 1), positive, linestyle=dashes, color="black", label=kind
        )
    label(panel, "rank", "eigenvalue of the NTK")
    legend(figure)
    return figure


def prediction(table: pd.DataFrame) -> Figure:
    figure, axes = panels(3)
    table = table.where(table.abs() < 1e100)  # an unstable rate overflows the axes
    names = {"fedavg": "FedAvg", "centralized": "centralized GD", "flow": "gradient flow (Eq. 39)"}
    for panel, part in zip(axes, ("train", "test"), strict=False):
        for (key, name), dashes in zip(names.items(), DASHES, strict=False):
            panel.semilogy(
                table["round"],
                table[f"{key}_{part}_loss"],
                linestyle=dashes,
                color="black",
                label=name,
            )
        label(panel, "round", f"predicted {part} loss")
    for column, name, colour in (
        ("local_step_error", "this kernel", _PALETTE[4]),
        ("limit_local_step_error", "limit kernel", _PALETTE[0]),
    ):
        if column in table:
            axes[2].plot(table["round"], table[column], color=colour, label=name)
    label(axes[2], "round", "RMS of FedAvg − GD outputs")
    legend(figure)
    return figure

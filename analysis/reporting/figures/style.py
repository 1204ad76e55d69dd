"""The look of every figure, and the two that need no stored run."""

import io
import math
import textwrap
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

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
GREY, ORANGE = "#666666", "#EE7733"  # for what is not a finite width


def width_colours(factors: Iterable[float]) -> dict[float, str]:
    """A power of two has the same colour everywhere. Other widths take the colours left over."""
    factors = sorted(set(factors))
    fixed: dict[float, str] = {2**i: tint for i, tint in enumerate(_PALETTE) if 2**i in factors}
    fixed[math.inf] = ORANGE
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


def drawable(name: str, stand_in: str) -> str:
    """A user's name for something, shortened; or `stand_in` if the font lacks its letters."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if not all(font.get_char_index(ord(letter)) for letter in name):
        return stand_in
    return literal(name if len(name) <= 16 else name[:15] + "…")


def limit_name(kernel: str | None) -> str:
    """The legend's entry for infinite width."""
    return textwrap.fill(f"infinite width: {kernel}", 60)


def label(panel: Axes, x: str, y: str, title: str = "") -> None:
    panel.set(xlabel=x, ylabel=y)
    panel.set_title(literal(textwrap.fill(title, 46)), fontsize=10)


def width_axis(panel: Axes, widths: Collection[float]) -> dict[float, float]:
    """Makes x a log axis of widths, with infinity apart behind a rule. Returns each one's place."""
    finite = sorted({width for width in widths if math.isfinite(width)})
    places = {width: width for width in finite}
    narrowest, widest = (finite[0], finite[-1]) if finite else (1, 1)
    step = max((widest / narrowest) ** 0.25, 1.5)
    if math.inf in set(widths):
        places[math.inf] = widest * step**1.5
        panel.axvline(widest * step**0.75, color=GREY, linewidth=0.6)
    panel.set_xscale("log")
    panel.set_xticks(list(places.values()), [f"{w:.0f}".replace("inf", "∞") for w in places])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlim(narrowest / step**0.5, max(places.values(), default=1) * step**0.5)
    return places


def legend(figure: Figure) -> None:
    """One legend under all panels, with each entry once."""
    entries: dict[str, object] = {}
    for panel in figure.axes:
        handles, names = panel.get_legend_handles_labels()
        entries |= dict(zip(map(literal, names), handles, strict=True))
    if not entries:
        return
    fits = int(
        figure.get_figwidth()
        / (0.8 + 0.075 * max(len(line) for name in entries for line in name.splitlines()))
    )
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=max(fits, 1),
        frameon=False,
        fontsize=9,
    )


def render(figure: Figure) -> dict[str, bytes]:
    """A figure's files by suffix: png and pdf."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and empty log axes
        if engine := figure.get_layout_engine():  # saving would lay out and draw twice for each
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(png, format="png", dpi=130)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def save(figure: Figure, stem: Path) -> None:
    """Writes stem.png and stem.pdf."""
    for suffix, content in render(figure).items():
        files.write_bytes(stem.with_name(f"{stem.name}.{suffix}"), content)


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

"""The look of every figure, and the two that need no stored run."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Paul Tol's colour-blind-safe "muted" scheme, and black.
PALETTE = ["#332288", "#CC6677", "#117733", "#88CCEE", "#DDCC77"]
PALETTE += ["#AA4499", "#44AA99", "#882255", "#999933", "#000000"]
BLUE, GREEN, GREY, ORANGE = PALETTE[0], PALETTE[2], "#666666", "#EE7733"
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (1, 4)))
_LONGEST_NAME = 16


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((max(4.0 * columns, 5.5), 3.0 * rows + 0.5), layout="constrained")
    for i in range(count):
        panel = figure.add_subplot(rows, columns, i + 1)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.5)
    return figure, figure.axes


def width_colours(factors: Sequence[float]) -> dict[float, object]:
    """For rising widths, from light to dark. Infinite width is black."""
    finite = [factor for factor in factors if math.isfinite(factor)]
    shades = colormaps["viridis"](np.linspace(0.05, 0.78, len(finite))[::-1])
    return dict(zip(finite, map(tuple, shades), strict=True)) | {math.inf: "black"}


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def drawable(names: Mapping[int, str]) -> list[str]:
    """Users' names, shortened: by the words that all begin or end with, and then in the middle.

    A name whose letters the font lacks is replaced by its number.
    """
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    words = [name.split(" ") for name in names.values()]
    crowded = len(names) > 1 and max(map(len, names.values())) > _LONGEST_NAME
    for end in (0, -1) if crowded else ():
        while min(map(len, words)) > 1 and len({each[end] for each in words}) == 1:
            for each in words:
                del each[end]

    def short(number: int, name: str) -> str:
        if not all(font.get_char_index(ord(letter)) for letter in name):
            return f"no. {number}"
        return literal(name if len(name) <= _LONGEST_NAME else f"{name[:8]}…{name[-7:]}")

    return list(map(short, names, map(" ".join, words)))


def label(panel: Axes, x: str, y: str, title: str = "") -> None:
    panel.set(xlabel=literal(x), ylabel=literal(y))
    panel.set_title(literal(textwrap.fill(title, 46)), fontsize=10)


def against_width(panel: Axes, table: pd.DataFrame, y: str, names: Iterable[str]) -> None:
    """Draws a line with intervals for each of `names`, on a log axis with infinity apart.

    The table has the columns `line` (a name), `x` (a width) and `y`, with its `_low` and `_high`.
    """
    finite = sorted({x for x in table["x"] if math.isfinite(x)})
    places = {x: math.log(x) for x in finite}
    step = max(np.ptp([*places.values()] or [0]) / 4, 0.4)
    if math.inf in set(table["x"]):
        places[math.inf] = max(places.values(), default=0) + 1.5 * step
        panel.axvline(places[math.inf] - 0.75 * step, color=GREY, linewidth=0.6)
    names = sorted(set(names))
    looks = zip(names, itertools.cycle(PALETTE), itertools.cycle("os^DvPX"))
    for i, (name, colour, marker) in enumerate(looks):
        rows = table[table["line"] == name]
        aside = step * min(0.06, 0.6 / len(names)) * (i - (len(names) - 1) / 2)
        x = np.array([places[width] + aside for width in rows["x"]])
        value, low, high = rows[[y, f"{y}_low", f"{y}_high"]].to_numpy(float).T
        joined = rows["x"].isin(finite)
        panel.plot(x[joined], value[joined], color=colour, linewidth=1)
        entry = textwrap.fill(name, 70) if np.isfinite(value).any() else None
        panel.plot(x, value, marker, color=colour, markersize=5, label=entry)
        panel.vlines(x, low, high, colour, linewidth=1.2)
    panel.set_xticks(list(places.values()), [f"{x:.0f}".replace("inf", "∞") for x in places])
    panel.set_xlim(min(places.values()) - step / 2, max(places.values()) + step / 2)


def render(figure: Figure) -> dict[str, bytes]:
    """Adds one legend under all panels, and returns the figure's files by suffix: png and pdf."""
    entries: dict[str, object] = {}
    for handles, names in (panel.get_legend_handles_labels() for panel in figure.axes):
        entries |= dict(zip(map(literal, names), handles, strict=True))
    if entries:
        longest = max(len(line) for name in entries for line in name.splitlines())
        columns = max(int(figure.get_figwidth() / (0.8 + 0.075 * longest)), 1)
        look = {"loc": "outside lower center", "frameon": False, "fontsize": 9}
        figure.legend(entries.values(), entries, ncols=columns, **look)
        figure.set_figheight(figure.get_figheight() + 0.2 * (len(entries) // columns))
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and empty log axes
        figure.get_layout_engine().execute(figure)  # saving would lay out and draw twice for each
        figure.set_layout_engine(None)
        figure.savefig(png, format="png", dpi=130)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def spectrum(eigenvalues: Mapping[str, np.ndarray]) -> Figure:
    figure, (panel,) = panels(1)
    for (kind, values), dashes in zip(eigenvalues.items(), DASHES, strict=False):
        positive = values[values > 0][::-1]
        panel.loglog(range(1, len(positive) + 1), positive, ls=dashes, color="black", label=kind)
    label(panel, "rank", "eigenvalue of the NTK")
    return figure


def prediction(table: pd.DataFrame) -> Figure:
    figure, axes = panels(3)
    table = table.where(table.abs() < 1e100).set_index("round")  # an unstable rate overflows
    names = {"fedavg": "FedAvg", "centralized": "centralized GD", "flow": "gradient flow (Eq. 39)"}
    for panel, part in zip(axes, ("train", "test"), strict=False):
        for (key, name), dashes in zip(names.items(), DASHES, strict=False):
            panel.semilogy(table[f"{key}_{part}_loss"], ls=dashes, color="black", label=name)
        label(panel, "round", f"predicted {part} loss")
    axes[2].plot(table["local_step_error"], color=BLUE, label="this kernel")
    if "limit_local_step_error" in table:
        axes[2].plot(table["limit_local_step_error"], color=ORANGE, label="limit kernel")
    label(axes[2], "round", "RMS of FedAvg − GD outputs")
    return figure

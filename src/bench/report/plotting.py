"""What all figures share. A figure is Plotly's JSON, written directly: its Python objects are slow."""

import html
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench.report.formatting import rate
from bench.results.metrics import METRICS
from bench.results.ranking import Group
from bench.results.schema import Result

type Json = dict[str, Any]

LABEL_WIDTH = 38  # Characters in one line of a case's label. So many fit a phone.
LEGEND_WIDTH = 30  # And of a legend's entry, or of an axis' title.

# By the ratio of an axis' largest value to its smallest: above the first it is logarithmic, and from the second on it
# has ticks only at powers of ten.
_LOG_RATIO, _DECADES_RATIO = 30, 1000
# The pixels of a figure with a row for each case: around the rows, between two rows, and for one line of a label.
_FRAME_HEIGHT, _ROW_GAP, _LINE_HEIGHT = 100, 28, 15
_LEGEND_LINE_HEIGHT = 20

# Okabe and Ito's colours, then Paul Tol's, both made for colour blindness. Shapes tell loaders apart too.
_COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#D55E00",
    "#56B4E9",
    "#332288",
    "#999933",
    "#882255",
    "#777777",
    "#44AA99",
    "#AA4499",
    "#000000",
    "#CC6677",
    "#117733",
    "#DDCC77",
    "#88CCEE",
    "#EE3377",
)
INK, GRID, PAPER, MUTED = "#222222", "#e6e6e6", "#ffffff", "#555555"
SLOWEST, FASTEST = "#eef3f8", "#6fb1e0"  # The ends of a heat map's scale. Ink can be read on both.
# What the page puts in the place of these colours when it is dark.
DARK = {
    INK: "#e4e6e9",
    GRID: "#33373d",
    PAPER: "#16181c",
    MUTED: "#a9afb7",
    SLOWEST: "#252c36",
    FASTEST: "#17639e",
    "#0072B2": "#3d9be0",
    "#332288": "#9d8cff",
    "#882255": "#d9629e",
    "#000000": "#f5f5f5",
    "#117733": "#5fbf6b",
}
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot", "2px,8px", "9px,2px,2px,2px,2px,2px")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "star")
# The built-in loaders take the first colours and shapes, so that each looks the same in every report.
_BUILT_IN_LOADERS = (
    "annbatch", "scdataset", "mapped_collection", "anndata_backed", "tiledb_ml", "deeplake", "memory",
    "cellstream", "scdl", "scvi", "slaf", "soma", "direct", "hf_datasets", "homeobox", "cell_load",
)  # fmt: skip


@dataclass(frozen=True)
class Figure:
    """`name` is its id on the page. `data`, a list of traces, and `layout` go to Plotly.

    `group` is the title of the group that it shows, if it shows just one. On a screen that is narrower than
    `least_width` pixels, it scrolls. `export.draw` fills in `file_name`.
    """

    name: str
    title: str
    note: str
    data: list[Json]
    layout: Json
    group: str = ""
    least_width: int = 0
    file_name: str = ""


class Palette:
    """A colour and a shape for each loader."""

    def __init__(self, loaders: Iterable[str]) -> None:
        others = sorted(set(loaders) - set(_BUILT_IN_LOADERS))
        self._index = {name: index for index, name in enumerate([*_BUILT_IN_LOADERS, *others])}

    def colour(self, loader: str) -> str:
        return _COLOURS[self._index[loader] % len(_COLOURS)]

    def marker(self, loader: str, size: int = 10, variant: int = 0) -> Json:
        """Each `variant` has another shape."""
        symbol = _SYMBOLS[(self._index[loader] + variant) % len(_SYMBOLS)]
        return {"color": self.colour(loader), "symbol": symbol, "size": size}


def text(words: object, width: int = 1000) -> str:
    """A label, wrapped to lines of `width` characters. It is escaped, because Plotly reads tags and links in labels."""
    lines = textwrap.wrap(str(words), width)
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def axis(title: str, **options: Any) -> Json:
    """An axis with Plotly's `options`. If `title` is a metric's name, it shows that metric's label and unit."""
    if metric := METRICS.get(title):
        title = f"{metric.label} ({metric.unit})" if metric.unit else metric.label
    return {
        "title": {"text": text(title, LEGEND_WIDTH), "standoff": 10},
        "automargin": True,
        "gridcolor": GRID,
        "zeroline": False,
    } | options


def scale(values: Iterable[float]) -> Json:
    """Options for `axis`: linear from zero, or logarithmic if that would flatten the small values."""
    positive = [value for value in values if value > 0]
    if positive and max(positive) > _LOG_RATIO * min(positive):
        low, high = min(positive), max(positive)
        steps = (1, 3) if high < _DECADES_RATIO * low else (1,)  # More ticks would run together on a phone.
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [step * 10.0**power for power in powers for step in steps]
        return {"type": "log", "tickvals": ticks, "tickformat": "~s" if low >= 1 else "~g"}
    return {"rangemode": "tozero"}


def sample_rates(results: Iterable[Result]) -> list[float]:
    return [result.metrics["samples_per_sec"] for result in results]


def marks(
    cases: Sequence[Result], label: Callable[[Result], str], x: Sequence[object], y: Sequence[float], marker: Json
) -> Json:
    """A trace with a marker for each of these cases, which all have the same loader."""
    hover = [f"{text(label(case), LABEL_WIDTH)}<br>{rate(case.metrics['samples_per_sec'])} samples/s" for case in cases]
    return {
        "name": text(cases[0].loader, LEGEND_WIDTH),
        "x": x,
        "y": y,
        "mode": "markers",
        "marker": marker,
        "hovertext": hover,
        "hoverinfo": "text",
    }


def row_height(labels: Sequence[str]) -> int:
    """The pixels for each row of `layout_with_rows`."""
    return _ROW_GAP + _LINE_HEIGHT * max(1 + text(label, LABEL_WIDTH).count("<br>") for label in labels)


def layout_with_rows(x: Json, labels: Sequence[str], **options: Any) -> Json:
    """A layout with one case on each row, from the top. A label stands above its row, which leaves room on a phone."""
    lines = [text(label, LABEL_WIDTH) for label in labels]
    height = _FRAME_HEIGHT + len(lines) * row_height(labels)
    rows = axis("", tickvals=list(range(len(lines))), showticklabels=False, range=[len(lines) - 0.6, -0.8])
    place = {"x": 0, "xref": "paper", "xanchor": "left", "yanchor": "bottom", "yshift": 10, "align": "left"}
    style = {"showarrow": False, "bgcolor": PAPER, "borderpad": 0}
    annotations = [place | style | {"y": row, "text": line} for row, line in enumerate(lines)]
    return layout(x, rows, height, annotations=annotations, **options)


def layout(x: Json, y: Json, height: int = 360, **options: Any) -> Json:
    """A figure's layout with these axes. Plotly's `options` replace the defaults."""
    return {
        "xaxis": x,
        "yaxis": y,
        "height": height,
        "margin": {"l": 10, "r": 20, "t": 30, "b": 10},
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": PAPER,
        "plot_bgcolor": PAPER,
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.01, "x": 0, "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
    } | options


def with_room_for_legend(figure: Figure) -> Figure:
    """On a phone each entry takes a line, and Plotly would put a tall legend behind a scroll bar."""
    names = [trace["name"] for trace in figure.data if "name" in trace and trace.get("showlegend", True)]
    if not figure.layout["showlegend"] or not names:
        return figure
    height = figure.layout["height"] + _LEGEND_LINE_HEIGHT * sum(1 + name.count("<br>") for name in names)
    legend = figure.layout["legend"] | {"maxheight": height}
    return replace(figure, layout=figure.layout | {"height": height, "legend": legend})


def leading(groups: Sequence[Group], most: int) -> tuple[list[Result], str]:
    """Up to `most` cases, group by group and fastest first, and a sentence to append to a note if any are left out.

    Each group's answer is chosen first, then each loader's fastest case in each group, then its second fastest, and so
    on. So one loader with many settings cannot crowd out the others.
    """
    turn_by_id = {}
    for group in groups:
        n_seen: Counter[str] = Counter()
        for result in group.cases:
            n_seen[result.loader] += 1
            turn_by_id[result.id] = n_seen[result.loader]
        turn_by_id |= {result.id: 0 for result in group.ranked[:1]}
    chosen = set(sorted(turn_by_id, key=lambda result_id: turn_by_id[result_id])[:most])
    shown = [result for group in groups for result in group.cases if result.id in chosen]
    note = f" It shows each loader's fastest: {len(shown)} of {len(turn_by_id):,} cases."
    return shown, note if len(shown) < len(turn_by_id) else ""

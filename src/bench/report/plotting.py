"""What all figures share. A figure is Plotly's JSON, written directly: its Python objects are slow."""

import html
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bench.results.metrics import METRICS

type Json = dict[str, Any]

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
    "#555555",
    "#44AA99",
    "#AA4499",
    "#000000",
    "#CC6677",
    "#117733",
)
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "star")
# So that these look the same in every report.
_RESERVED = (
    *("annbatch", "scdataset", "mapped_collection", "anndata_backed", "tiledb_ml", "deeplake", "memory"),
    *("cellstream", "scdl", "scvi", "slaf", "soma", "direct"),
)


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    note: str
    data: list[Json]
    layout: Json


class Palette:
    def __init__(self, loaders: Iterable[str]) -> None:
        self._index = {name: index for index, name in enumerate(dict.fromkeys([*_RESERVED, *sorted(set(loaders))]))}

    def colour(self, loader: str) -> str:
        return _COLOURS[self._index[loader] % len(_COLOURS)]

    def marker(self, loader: str, size: int = 10) -> Json:
        return {"color": self.colour(loader), "symbol": _SYMBOLS[self._index[loader] % len(_SYMBOLS)], "size": size}


def text(words: object, width: int = 1000) -> str:
    """Plotly reads tags and links in labels, and a name must stay a name."""
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(str(words), width, max_lines=3) or [""])


def axis(title: str, **options: Any) -> Json:
    """For a metric's name, its label and unit."""
    if metric := METRICS.get(title):
        title = f"{metric.label} ({metric.unit})" if metric.unit else metric.label
    return {
        "title": {"text": text(title), "standoff": 10},
        "automargin": True,
        "gridcolor": "#e6e6e6",
        "zeroline": False,
    } | options


def scale(values: Iterable[float]) -> Json:
    """Logarithmic where a linear axis would flatten the small values."""
    positive = [value for value in values if value > 0]
    if positive and max(positive) > 30 * min(positive):
        return {
            "type": "log",
            "dtick": "D2" if max(positive) < 3000 * min(positive) else 1,
            "tickformat": "~s" if min(positive) >= 1 else "~g",
        }
    return {"rangemode": "tozero"}


def rows_axis(labels: list[str]) -> tuple[Json, int]:
    """An axis with one case on each row, from the top, and the height that the figure needs for them."""
    ticks = [text(label, 62) for label in labels]
    height = 110 + len(labels) * (10 + 14 * (1 + max(tick.count("<br>") for tick in ticks)))
    return axis(
        "", tickvals=list(range(len(ticks))), ticktext=ticks, range=[len(ticks) - 0.5, -0.5], showgrid=False
    ), height


def layout(x: Json, y: Json, height: int = 400, **options: Any) -> Json:
    return {
        "xaxis": x,
        "yaxis": y,
        "height": height,
        "margin": {"l": 10, "r": 20, "t": 30, "b": 10},
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 12, "color": "#222"},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.01, "x": 0, "traceorder": "normal"},
        "showlegend": True,
        "hovermode": "closest",
    } | options

"""A line or a heat map over whichever settings were swept."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from bench.report.figures import error_bars
from bench.report.findings import Findings
from bench.report.formatting import short
from bench.report.plotting import Figure, Json, Palette, axis, layout, scale, text
from bench.results.schema import Result, as_typed

_MOST_MAPS_FOR_A_LOADER = 4
_MOST_LINES = 12


def swept(findings: Findings, palette: Palette) -> list[Figure]:
    by_loader: dict[str, list[Result]] = {}
    for result in findings.measured:
        by_loader.setdefault(result.loader, []).append(result)
    lines: dict[str, list[Json]] = {}
    maps: list[Figure] = []
    for results in by_loader.values():
        keys = _axes(results)
        if len(keys) == 1:
            lines.setdefault(keys[0], []).extend(_lines(findings, results, keys[0], palette))
        elif keys:
            maps += _maps(findings, results, keys)
    return [*(_line_figure(key, data) for key, data in lines.items()), *maps]


def _values(results: Sequence[Result], key: str) -> list[str]:
    """As text, with numbers in their order."""
    values = {as_typed(result.varied.get(key)): result.varied.get(key) for result in results}
    return sorted(
        values, key=lambda name: (0, values[name], "") if isinstance(values[name], int | float) else (1, 0, name)
    )


def _axes(results: Sequence[Result]) -> list[str]:
    """The keys that vary, with the most values first. One that only follows another is left out."""
    axes: list[str] = []
    distinct = 1
    keys = dict.fromkeys(key for result in results for key in result.varied)
    for key in sorted(keys, key=lambda key: -len(_values(results, key))):
        combinations = len({tuple(as_typed(result.varied.get(own)) for own in (*axes, key)) for result in results})
        if combinations > distinct:
            axes, distinct = [*axes, key], combinations
    return axes


def _facets(
    findings: Findings, results: Sequence[Result], drawn: Sequence[str], rest: Sequence[str]
) -> dict[str, list[Result]]:
    """Split by the keys that are not drawn, and by the conditions too, if one point was measured under several."""
    points = {(tuple(as_typed(r.varied.get(key)) for key in (*drawn, *rest)), findings.apart(r)) for r in results}
    ambiguous = len(points) > len({point for point, _ in points})
    facets: dict[str, list[Result]] = {}
    for result in results:
        words = [
            result.loader,
            *(f"{key}={as_typed(result.varied.get(key))}" for key in rest),
            findings.apart(result) * ambiguous,
        ]
        facets.setdefault(" ".join(words).strip(), []).append(result)
    return facets


def _lines(findings: Findings, results: Sequence[Result], key: str, palette: Palette) -> Iterator[Json]:
    order, colour = _values(results, key), palette.colour(results[0].loader)
    dashes = itertools.cycle(["solid", "dash", "dot", "dashdot"])
    for name, own in _facets(findings, results, [key], []).items():
        own = sorted(own, key=lambda result: order.index(as_typed(result.varied.get(key))))
        yield {
            "name": text(name, 62),
            "x": [result.varied.get(key) for result in own],
            "y": [result.metrics["samples_per_sec"] for result in own],
            "error_y": error_bars(own) | {"color": colour},
            "mode": "lines+markers",
            "marker": palette.marker(own[0].loader, 8),
            "line": {"color": colour, "dash": next(dashes)},
        }


def _line_figure(key: str, data: list[Json]) -> Figure:
    values: list[Any] = [value for line in data for value in line["x"]]
    if all(type(value) in (int, float) for value in values):
        ticks = sorted(set(values))
        across = {"type": "log"} if ticks[0] > 0 and ticks[-1] >= 8 * ticks[0] else {}
        across |= {"tickvals": ticks, "ticktext": [f"{tick:,}" for tick in ticks]} if len(ticks) <= _MOST_LINES else {}  # type: ignore[dict-item]
    else:
        across, data = (
            {"type": "category"},
            [line | {"x": [text(as_typed(value), 30) for value in line["x"]]} for line in data],
        )
    up = axis("samples_per_sec", **scale(value for line in data for value in line["y"]))
    return Figure(
        f"by-{key}", f"Throughput by {key}", "With 95% intervals.", data[:_MOST_LINES], layout(axis(key, **across), up)
    )


def _maps(findings: Findings, results: Sequence[Result], keys: Sequence[str]) -> Iterator[Figure]:
    (x_key, y_key), facets = keys[:2], _facets(findings, results, keys[:2], keys[2:])
    xs, ys = _values(results, x_key), _values(results, y_key)
    note = "Samples a second. Darker is faster, and an empty cell was not measured."
    note += f" The fastest {_MOST_MAPS_FOR_A_LOADER} of this loader's {len(facets)} maps." * (
        len(facets) > _MOST_MAPS_FOR_A_LOADER
    )
    for name, own in itertools.islice(facets.items(), _MOST_MAPS_FOR_A_LOADER):
        cells: dict[tuple[str, str], list[float]] = {}
        for result in own:
            cells.setdefault((as_typed(result.varied.get(x_key)), as_typed(result.varied.get(y_key))), []).append(
                result.metrics["samples_per_sec"]
            )
        z = [[statistics.median(cells[x, y]) if (x, y) in cells else None for x in xs] for y in ys]
        heat = {
            "type": "heatmap",
            "x": [text(x, 30) for x in xs],
            "y": [text(y, 30) for y in ys],
            "z": z,
            "text": [[short(value) if value else "" for value in row] for row in z],
            "texttemplate": "%{text}" if len(xs) <= 16 else "",
            "colorscale": [[0, "#f4f4f8"], [1, "#26264a"]],
            "zmin": 0,
            "zmax": results[0].metrics["samples_per_sec"],
            "xgap": 2,
            "ygap": 2,
            "hoverongaps": False,
            "hoverinfo": "x+y+text",
        }
        across, up = (axis(key, type="category", showgrid=False) for key in (x_key, y_key))
        figure = layout(across, up, min(600, 150 + 36 * len(ys)), showlegend=False)
        yield Figure(f"map-{name}", f"Throughput of {name}", note, [heat], figure)

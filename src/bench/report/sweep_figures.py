"""A line or a heat map over whichever settings were swept."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from bench.report.figures import error_bars
from bench.report.findings import Findings
from bench.report.formatting import short
from bench.report.plotting import LABEL_WIDTH, Figure, Json, Palette, axis, layout, scale, text
from bench.results.schema import Result, as_typed

_MOST_MAPS_FOR_A_LOADER = 4
_MOST_LINES = 12
_MOST_TICKS = 12  # Up to this many values of a numeric setting get a tick each.
_LOG_RATIO = 8  # A setting's axis is logarithmic if its largest value is this many times its smallest.
_MOST_LABELLED_COLUMNS = 16  # A wider heat map has no room for the rates in its cells.
_VALUE_WIDTH = 30  # Characters in one line of a setting's value.


def swept(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """A line for each loader of which one setting varies, and heat maps for each of which several do."""
    by_loader: dict[str, list[Result]] = {}
    for result in findings.measured:
        by_loader.setdefault(result.loader, []).append(result)
    lines_by_key: dict[str, list[Json]] = {}
    maps: list[Figure] = []
    for results in by_loader.values():
        keys = _swept_keys(results)
        if len(keys) == 1:
            lines_by_key.setdefault(keys[0], []).extend(_lines(findings, results, keys[0], palette))
        elif keys:
            maps += _maps(findings, results, keys)
    for key, lines in lines_by_key.items():
        yield _line_figure(key, lines)
    yield from maps


def _setting(result: Result, key: str) -> str:
    """A case's value of a swept setting, as text."""
    return as_typed(result.varied.get(key))


def _settings(result: Result, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(_setting(result, key) for key in keys)


def _values(results: Sequence[Result], key: str) -> list[str]:
    """The distinct values of a setting, as text: first the numbers by size, and then the rest by name."""
    values = {_setting(result, key): result.varied.get(key) for result in results}
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    return sorted(numbers, key=lambda name: numbers[name]) + sorted(values.keys() - numbers.keys())


def _swept_keys(results: Sequence[Result]) -> list[str]:
    """The settings that vary, with the most values first. One whose value follows from the others is left out."""
    keys = dict.fromkeys(key for result in results for key in result.varied)
    chosen: list[str] = []
    n_points = 1
    for key in sorted(keys, key=lambda key: -len(_values(results, key))):
        n_points_with_key = len({_settings(result, [*chosen, key]) for result in results})
        if n_points_with_key > n_points:
            chosen.append(key)
            n_points = n_points_with_key
    return chosen


def _facets(
    findings: Findings, results: Sequence[Result], axis_keys: Sequence[str], other_keys: Sequence[str]
) -> dict[str, list[Result]]:
    """Split one loader's cases into those of each line or map, by its name.

    They are split by the settings that have no axis. They are also split by their conditions, if the same settings
    were measured under several.
    """
    keys = [*axis_keys, *other_keys]
    points = {_settings(result, keys) for result in results}
    points_in_groups = {(_settings(result, keys), findings.group_of(result)) for result in results}
    facets: dict[str, list[Result]] = {}
    for result in results:
        words = [result.loader, *(f"{key}={_setting(result, key)}" for key in other_keys)]
        if len(points_in_groups) > len(points):
            words.append(findings.group_of(result))
        facets.setdefault(" ".join(words).strip(), []).append(result)
    return facets


def _lines(findings: Findings, results: Sequence[Result], key: str, palette: Palette) -> Iterator[Json]:
    """One loader's rate against the setting `key`."""
    loader, order = results[0].loader, _values(results, key)
    colour = palette.colour(loader)
    dashes = itertools.cycle(["solid", "dash", "dot", "dashdot"])
    for name, facet in _facets(findings, results, [key], []).items():
        in_order = sorted(facet, key=lambda result: order.index(_setting(result, key)))
        yield {
            "name": text(name, LABEL_WIDTH),
            "x": [result.varied.get(key) for result in in_order],
            "y": [result.metrics["samples_per_sec"] for result in in_order],
            "error_y": error_bars(in_order) | {"color": colour},
            "mode": "lines+markers",
            "marker": palette.marker(loader, size=8),
            "line": {"color": colour, "dash": next(dashes)},
        }


def _line_figure(key: str, lines: list[Json]) -> Figure:
    values = [value for line in lines for value in line["x"]]
    if all(type(value) in (int, float) for value in values):  # `isinstance` would count booleans too.
        x_axis = _numeric_axis(key, sorted(set(values)))
    else:
        x_axis = axis(key, type="category")
        for line in lines:
            line["x"] = [text(as_typed(value), _VALUE_WIDTH) for value in line["x"]]
    y_axis = axis("samples_per_sec", **scale(value for line in lines for value in line["y"]))
    figure = layout(x_axis, y_axis)
    return Figure(f"by-{key}", f"Throughput by {key}", "With 95% intervals.", lines[:_MOST_LINES], figure)


def _numeric_axis(key: str, ascending: list[float]) -> Json:
    options: Json = {}
    if ascending[0] > 0 and ascending[-1] >= _LOG_RATIO * ascending[0]:
        options["type"] = "log"
    if len(ascending) <= _MOST_TICKS:
        options["tickvals"] = ascending
        options["ticktext"] = [f"{value:,}" for value in ascending]
    return axis(key, **options)


def _maps(findings: Findings, results: Sequence[Result], keys: Sequence[str]) -> Iterator[Figure]:
    """One loader's rate against the first two keys, with a map for each combination of the others."""
    x_key, y_key, *other_keys = keys
    facets = _facets(findings, results, [x_key, y_key], other_keys)
    xs, ys = _values(results, x_key), _values(results, y_key)
    note = "Samples a second. Darker is faster, and an empty cell was not measured."
    if len(facets) > _MOST_MAPS_FOR_A_LOADER:
        note += f" The fastest {_MOST_MAPS_FOR_A_LOADER} of this loader's {len(facets)} maps."
    for name, facet in itertools.islice(facets.items(), _MOST_MAPS_FOR_A_LOADER):
        rates = _median_rates(facet, [x_key, y_key])
        z = [[rates.get((x, y)) for x in xs] for y in ys]
        heat_map = {
            "type": "heatmap",
            "x": [text(x, _VALUE_WIDTH) for x in xs],
            "y": [text(y, _VALUE_WIDTH) for y in ys],
            "z": z,
            "text": [[short(value) if value else "" for value in row] for row in z],
            "texttemplate": "%{text}" if len(xs) <= _MOST_LABELLED_COLUMNS else "",
            "colorscale": [[0, "#f4f4f8"], [1, "#26264a"]],
            "zmin": 0,
            "zmax": results[0].metrics["samples_per_sec"],  # The loader's fastest, so that its maps share a scale.
            "xgap": 2,
            "ygap": 2,
            "hoverongaps": False,
            "hoverinfo": "x+y+text",
        }
        x_axis = axis(x_key, type="category", showgrid=False)
        y_axis = axis(y_key, type="category", showgrid=False)
        figure = layout(x_axis, y_axis, height=min(600, 150 + 36 * len(ys)), showlegend=False)
        yield Figure(f"map-{name}", f"Throughput of {name}", note, [heat_map], figure)


def _median_rates(results: Sequence[Result], keys: Sequence[str]) -> dict[tuple[str, ...], float]:
    """The median rate of the cases at each combination of these settings."""
    rates: dict[tuple[str, ...], list[float]] = {}
    for result in results:
        rates.setdefault(_settings(result, keys), []).append(result.metrics["samples_per_sec"])
    return {point: statistics.median(values) for point, values in rates.items()}

"""A line or a heat map over whichever settings were swept."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench.report.formatting import rate, short
from bench.report.plotting import (
    DASHES,
    FASTEST,
    INK,
    LEGEND_WIDTH,
    SLOWEST,
    Figure,
    Json,
    Palette,
    axis,
    layout,
    marks,
    sample_rates,
    scale,
    text,
)
from bench.results.estimator import centre
from bench.results.findings import Findings
from bench.results.identity import listed
from bench.results.schema import NO_JOB, Result, by_loader, grouped

_MOST_MAPS_FOR_A_LOADER = 4
_MOST_LINES = 12
_MOST_PRAISED_LINES = 2  # With more, the words beside the rings would run together.
_MOST_TICKS = 12  # Up to this many values of a numeric setting get a tick each.
_LOG_RATIO = 8  # A setting's axis is logarithmic if its largest value is this many times its smallest.
_VALUE_WIDTH = 14  # Characters in one line of a setting's value.
# The pixels that a heat map needs: for a cell, around the cells, and for a line of a label.
_CELL_WIDTH, _CELL_HEIGHT, _FRAME_WIDTH, _FRAME_HEIGHT, _LINE_HEIGHT = 40, 44, 110, 150, 20
# The condition that each of these settings changes, and so do the settings below it, such as dataset.n_obs.
_CONDITION_OF = {
    "batch_size": "batch",
    "hardware.ranks": "ranks",
    "step_ms": "step",
    "workload.model": "step",
    "dataset": "data",
    **dict.fromkeys(NO_JOB, "job"),
}


@dataclass(frozen=True)
class _Series:
    """Cases of one loader, fastest first, that one line or map may join. `keys` are the settings that vary."""

    conditions: str
    cases: list[Result]
    keys: list[str]

    @property
    def name(self) -> str:
        loader = self.cases[0].loader
        return f"{loader} ({self.conditions})" if self.conditions else loader


def swept(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """A line for each series in which one setting varies, and heat maps for each in which several do."""
    lines_by_key: dict[str, list[_Series]] = {}
    maps: list[Figure] = []
    for cases in by_loader(findings.measured).values():
        all_series = _series(findings, cases)
        # A case that is alone under its conditions is a point beside the lines of the others.
        keys_for_a_point = max((series.keys for series in all_series), key=len) or _swept_keys(cases)[:1]
        for series in all_series:
            keys = series.keys or keys_for_a_point
            if len(keys) == 1:
                lines_by_key.setdefault(keys[0], []).append(series)
            elif series.keys:
                maps += _maps(findings, series)
    for key, lines in lines_by_key.items():
        yield _line_figure(findings, key, lines, palette)
    yield from maps


def by_page_cache(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """Every case's rate, by the state of the cache that it reached. Unlike states are not joined."""
    if "cache" not in findings.unshared:
        return
    traces = []
    for loader, cases in by_loader(findings.measured).items():
        states = [text(result.conditions.page_cache, _VALUE_WIDTH) for result in cases]
        traces.append(marks(cases, findings.label, states, sample_rates(cases), palette.marker(loader)))
    y_axis = axis("samples_per_sec", **scale(sample_rates(findings.measured)))
    note = "Each mark is a case, under the state of the cache that it reached."
    figure = layout(axis("page_cache", type="category"), y_axis)
    yield Figure("by-page_cache", "Throughput by page_cache", note, traces, figure)


def _series(findings: Findings, cases: Sequence[Result]) -> list[_Series]:
    """One loader's cases, split by their conditions.

    If it has only one case under each, it is the conditions that were swept. Then a series spans those that a numeric
    setting on an axis changes, such as the batch size, and no others.
    """
    axes: list[str] = []
    if len({findings.group_of(result).title for result in cases}) == len(cases):
        axes = [key for key in _swept_keys(cases) if _condition_of(key) and _is_numeric(cases, key)][:2]
    spanned = set(map(_condition_of, axes))
    alike: dict[str, list[Result]] = {}
    for result in cases:
        conditions = {name: describe(result) for name, describe in findings.unshared.items() if name not in spanned}
        others = [key for key in result.varied if _condition_of(key) in spanned and key not in axes]
        alike.setdefault(listed(conditions | {key: result.spelled(key) for key in others}), []).append(result)
    return [
        _Series(conditions, own, [key for key in axes if len(_values(own, key)) > 1] if axes else _swept_keys(own))
        for conditions, own in alike.items()
    ]


def _condition_of(key: str) -> str | None:
    return next((name for setting, name in _CONDITION_OF.items() if f"{key}.".startswith(f"{setting}.")), None)


def _is_numeric(results: Sequence[Result], key: str) -> bool:
    return all(type(result.varied.get(key)) in (int, float) for result in results)  # Not booleans.


def _settings(result: Result, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(result.spelled, keys))


def _values(results: Sequence[Result], key: str) -> list[str]:
    """The distinct values of a setting, as text: first the numbers by size, and then the rest by name."""
    values = {result.spelled(key): result.came_to(key) for result in results}
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    return sorted(numbers, key=lambda name: numbers[name]) + sorted(values.keys() - numbers.keys())


def _swept_keys(results: Sequence[Result]) -> list[str]:
    """The settings that vary, with the most values first. One whose value follows from the others is left out.

    So is `page_cache`. The state that a case reached is a condition, and has a figure of its own.
    """
    keys = dict.fromkeys(key for result in results for key in result.varied if key != "page_cache")
    chosen: list[str] = []
    n_points = 1
    for key in sorted(keys, key=lambda key: -len(_values(results, key))):
        points = {repr([result.varied.get(name) for name in (*chosen, key)]) for result in results}
        if len(points) > n_points:
            chosen.append(key)
            n_points = len(points)
    return chosen


def _best(findings: Findings, cases: Sequence[Result]) -> list[Result]:
    """Those of these cases that share the highest rank. Only the batch size may differ among their conditions."""
    ids = {result.id for result in cases}
    groups = [findings.group_of(cases[0]), *findings.across_batch_sizes]
    group = next((group for group in groups if ids <= {result.id for result in group.cases}), None)
    if len(cases) < 2 or group is None or not group.eligible or group.race.lacks_repeats:
        return []
    best = next(filter(None, (ids.intersection(result.id for result in tier) for tier in group.tiers)), set())
    return [result for result in cases if result.id in best]


def _praise(best: Sequence[Result]) -> str:
    return "best" if len(best) == 1 else "tied"


def _line_figure(findings: Findings, key: str, all_lines: Sequence[_Series], palette: Palette) -> Figure:
    """The rate against the setting `key`. It shows each trial, since an interval from a few would hide the trend."""
    lines = sorted(all_lines, key=lambda line: len(line.cases) == 1)[:_MOST_LINES]
    results = [result for line in lines for result in line.cases]
    order = _values(results, key)
    is_numeric = _is_numeric(results, key)
    places: dict[str, Any] = {
        result.id: result.varied[key] if is_numeric else text(result.spelled(key), _VALUE_WIDTH) for result in results
    }
    traces: list[Json] = []
    praised: list[tuple[Result, str]] = []
    n_drawn: Counter[str] = Counter()  # A loader's lines share a colour, so their dashes and shapes must differ.
    for line in lines:
        name, cases = line.name, line.cases
        loader, in_order = cases[0].loader, sorted(cases, key=lambda result: order.index(result.spelled(key)))
        notes = [findings.group_of(result).note(result) for result in in_order]
        marker = palette.marker(loader, size=9, variant=n_drawn[loader])
        shared: Json = {"name": text(name, LEGEND_WIDTH), "legendgroup": name, "hoverinfo": "text"}
        trials = {
            "x": [places[result.id] for result in cases for _ in result.rates],
            "y": [value for result in cases for value in result.rates],
            "hovertext": [f"a trial: {rate(value)}" for result in cases for value in result.rates],
            "mode": "markers",
            "marker": {"color": marker["color"], "size": 5, "opacity": 0.5},
            "showlegend": False,
        }
        means = {
            "x": [places[result.id] for result in in_order],
            "y": sample_rates(in_order),
            "hovertext": [
                f"{rate(result.metrics['samples_per_sec'])} samples/s<br>{note}"
                for result, note in zip(in_order, notes, strict=True)
            ],
            "mode": "lines+markers" if len(cases) > 1 else "markers",
            "marker": marker | {"symbol": [marker["symbol"] + ("-open" if note else "") for note in notes]},
            "line": {"color": marker["color"], "dash": DASHES[n_drawn[loader] % len(DASHES)]},
        }
        traces += [shared | trials, shared | means]
        n_drawn[loader] += 1
        best = _best(findings, cases)
        praised += [(result, _praise(best)) for result in best]

    note = "A line joins the cases, and each small dot is a trial."
    if len({line.conditions for line in lines}) > 1:
        note += " Cases under other conditions are not joined."
    if praised:
        rates = [result.metrics["samples_per_sec"] for result, _ in praised]
        words = [word if len(lines) <= _MOST_PRAISED_LINES else "" for _, word in praised]
        traces.append(_best_marks([places[result.id] for result, _ in praised], rates, words))
        note += " A ring marks a line's best case, or those that tie for it."
    if len(results) < len(findings.measured):
        note += f" It shows {len(results)} of the {len(findings.measured):,} cases."
    if any(findings.group_of(result).note(result) for result in results):
        note += " A hollow mark has a note against it in the table."
    if is_numeric:
        x_axis = _numeric_axis(key, sorted(set(places.values())))
    else:
        x_axis = axis(key, type="category", categoryarray=[text(value, _VALUE_WIDTH) for value in order])
    y_axis = axis("samples_per_sec", **scale(value for result in results for value in result.rates))
    group = lines[0].conditions if len({line.conditions for line in lines}) == 1 else ""
    return Figure(f"by-{key}", f"Throughput by {key}", note, traces, layout(x_axis, y_axis), group)


def _best_marks(x: Sequence[object], y: Sequence[float], words: Sequence[str]) -> Json:
    return {
        "name": "best",
        "x": x,
        "y": y,
        "mode": "markers+text",
        "marker": {"color": INK, "symbol": "circle-open", "size": 20},
        "text": words,
        "textposition": "top center",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _numeric_axis(key: str, ascending: list[float]) -> Json:
    options: Json = {}
    if ascending[0] > 0 and ascending[-1] >= _LOG_RATIO * ascending[0]:
        options["type"] = "log"
    if len(ascending) <= _MOST_TICKS:
        options["tickvals"] = ascending
        options["ticktext"] = [f"{value:,g}" if value < 1e6 else short(value) for value in ascending]
    return axis(key, **options)


def _maps(findings: Findings, series: _Series) -> Iterator[Figure]:
    """The rate against the first two keys, with a map for each combination of the others.

    The key with the most values gets the rows, since a phone has room for few columns.
    """
    results, (y_key, x_key, *other_keys) = series.cases, series.keys
    facets = grouped(
        results, lambda case: " ".join([case.loader, *(f"{key}={case.spelled(key)}" for key in other_keys)])
    )
    note = "Samples a second. The bluer, the faster. An empty cell was not measured under these conditions."
    if len(facets) > _MOST_MAPS_FOR_A_LOADER:
        note += f" It shows the fastest {_MOST_MAPS_FOR_A_LOADER} of this loader's {len(facets)} maps."
    for name, facet in itertools.islice(facets.items(), _MOST_MAPS_FOR_A_LOADER):
        if len(facet) < 2:
            continue
        xs, ys = _values(facet, x_key), _values(facet, y_key)
        rates = _mean_rates(facet, [x_key, y_key])
        labels = {point: short(value) for point, value in rates.items()}
        best = _best(findings, facet)
        for point in {_settings(result, [x_key, y_key]) for result in best}:
            labels[point] += f"<br><b>{_praise(best)}</b>"
        heat_map = {
            "type": "heatmap",
            "x": [text(x, _VALUE_WIDTH) for x in xs],
            "y": [text(y, _VALUE_WIDTH) for y in ys],
            "z": [[rates.get((x, y)) for x in xs] for y in ys],
            "text": [[labels.get((x, y), "") for x in xs] for y in ys],
            "texttemplate": "%{text}",
            "textfont": {"size": 12, "color": INK},
            "colorscale": [[0, SLOWEST], [1, FASTEST]],
            "showscale": False,
            "zmin": 0,
            "zmax": results[0].metrics["samples_per_sec"],  # The loader's fastest, so that its maps share a scale.
            "xgap": 2,
            "ygap": 2,
            "hoverongaps": False,
            "hoverinfo": "x+y+text",
        }
        x_axis = axis(x_key, type="category", showgrid=False)
        y_axis = axis(y_key, type="category", showgrid=False)
        label_height = _LINE_HEIGHT * max(1 + text(y, _VALUE_WIDTH).count("<br>") for y in ys)
        height = _FRAME_HEIGHT + max(_CELL_HEIGHT, label_height) * max(3, len(ys))
        figure = layout(x_axis, y_axis, height, showlegend=False)
        width = _FRAME_WIDTH + _CELL_WIDTH * len(xs)
        yield Figure(f"map-{name}", f"Throughput of {name}", note, [heat_map], figure, series.conditions, width)


def _mean_rates(results: Sequence[Result], keys: Sequence[str]) -> dict[tuple[str, ...], float]:
    """The mean rate of the cases at each combination of these settings."""
    points = grouped(results, lambda result: _settings(result, keys))
    return {point: centre(sample_rates(cases)) for point, cases in points.items()}

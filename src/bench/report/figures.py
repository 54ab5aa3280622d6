"""The figures that compare the cases of a group. Cases under unlike conditions are never drawn together here."""

from collections.abc import Iterator, Sequence

from bench.report.formatting import rate
from bench.report.plotting import (
    LABEL_WIDTH,
    LEGEND_WIDTH,
    MUTED,
    Figure,
    Json,
    Palette,
    axis,
    layout,
    layout_with_rows,
    leading,
    scale,
    text,
)
from bench.results.claims import applying
from bench.results.findings import Findings
from bench.results.metrics import METRICS
from bench.results.ranking import WINDOW_TOO_SHORT, Group
from bench.results.schema import Result

_MOST_RANKED = 24
_CROWDED_POINTS = 60  # A scatter plot with this many points gets smaller markers.
_LIMIT_SYMBOLS = {"copy": "line-ns-open", "disk": "x-thin-open", "bus": "y-right-open", "model": "diamond-tall-open"}


def ranked(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """Each case's rate on a row of its own, with its interval and the machine's limits."""
    for group in _groups_to_draw(findings):
        shown, note = leading([group], _MOST_RANKED)
        traces = []
        for loader in dict.fromkeys(result.loader for result in shown):
            rows = [row for row, result in enumerate(shown) if result.loader == loader]
            results = [shown[row] for row in rows]
            points = _points(findings, results, _values(results, "samples_per_sec"), rows, palette)
            bars = _error_bars(results) | {"color": palette.colour(loader)}
            traces.append(points | {"error_x": bars, "showlegend": False})
        limit_traces = list(_limit_marks(shown))
        limit_rates = [value for trace in limit_traces for value in trace["x"]]
        bar_ends = [end for result in shown for end in _interval(result)]

        x_axis = axis("samples_per_sec", **scale(_values(shown, "samples_per_sec") + limit_rates + bar_ends))
        labels = [": ".join(filter(None, [findings.label(case, with_group=False), group.note(case)])) for case in shown]
        figure = layout_with_rows(x_axis, labels, showlegend=bool(limit_traces))
        figure["annotations"] += [_rate_label(result, row) for row, result in enumerate(shown)]
        figure["margin"]["r"] = 80  # Room for those.
        explanation = "Each mark is the geometric mean of a case's trials, and its bar is the 95% interval."
        if limit_traces:
            explanation += " A limit is the most that this machine could do with that case's bytes, or the model."
        yield Figure("ranking", "Throughput", explanation + note, traces + limit_traces, figure, group.title)


def _groups_to_draw(findings: Findings) -> list[Group]:
    """A case that is alone under its conditions has a figure only if it is alone in the report."""
    return [group for group in findings.groups if len(group.cases) > 1 or not group.title]


def _limit_marks(shown: Sequence[Result]) -> Iterator[Json]:
    """A trace for each of the machine's limits, with a mark on the row of each case to which it applies."""
    limits_by_row = [applying(result) for result in shown]
    for name, symbol in _LIMIT_SYMBOLS.items():
        label = METRICS[f"{name}_limit_samples_per_sec"].label
        rate_by_row = {row: limits[name] for row, limits in enumerate(limits_by_row) if name in limits}
        if rate_by_row:
            yield {
                "name": label,
                "x": list(rate_by_row.values()),
                "y": list(rate_by_row),
                "mode": "markers",
                "marker": {"color": MUTED, "symbol": symbol, "size": 11, "line": {"width": 1.5}},
                "hovertext": [f"{label}: {rate(value)} samples/s" for value in rate_by_row.values()],
                "hoverinfo": "text",
            }


def _rate_label(result: Result, row: int) -> Json:
    """The case's rate in digits, to the right of its row."""
    words = rate(result.metrics["samples_per_sec"])
    if megabytes := result.metrics.get("mb_per_sec"):
        words += f"<br>{rate(megabytes)} MB/s"
    return {"x": 1, "xref": "paper", "xanchor": "left", "y": row, "text": words, "showarrow": False}


def trade_offs(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The rate against mixing, and against peak memory."""
    for metric, name, gain in (("mixing", "mixing", "mixes better"), ("peak_memory_mb", "memory", "uses less memory")):
        for group in _groups_to_draw(findings):
            results = [case for case in group.cases if metric in case.metrics and group.note(case) != WINDOW_TOO_SHORT]
            if len(results) < 2:
                continue
            note = f"Up and to the {'right' if METRICS[metric].better == 'higher' else 'left'} is better."
            traces = []
            if len(front := pareto_front(results, metric)) > 1:
                traces.append(_line_through(front, metric))
                note += f" The dotted line joins the best choices: each step down it is slower, but {gain}."
            marker_size = 10 if len(results) < _CROWDED_POINTS else 6
            for loader in dict.fromkeys(result.loader for result in results):
                of_loader = [result for result in results if result.loader == loader]
                x, y = _values(of_loader, metric), _values(of_loader, "samples_per_sec")
                traces.append(_points(findings, of_loader, x, y, palette, marker_size))

            x_scale = {"range": [-0.03, 1.03]} if metric == "mixing" else scale(_values(results, metric))
            y_axis = axis("samples_per_sec", **scale(_values(results, "samples_per_sec")))
            figure = layout(axis(metric, **x_scale), y_axis)
            if metric == "mixing":
                note = f"Mixing is 0 for file order and 1 for a true shuffle. {note}"
            yield Figure(f"speed-{name}", f"Speed against {name}", note, traces, figure, group.title)


def _line_through(front: Sequence[Result], metric: str) -> Json:
    return {
        "x": _values(front, metric),
        "y": _values(front, "samples_per_sec"),
        "mode": "lines",
        "line": {"color": MUTED, "dash": "dot", "shape": "vh", "width": 1.5},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def pareto_front(fastest_first: Sequence[Result], metric: str) -> list[Result]:
    """The cases that are better in `metric`, to two decimals, than every faster case."""
    sign = 1 if METRICS[metric].better == "higher" else -1

    def merit(result: Result) -> float:
        return sign * round(result.metrics[metric], 2)

    front: list[Result] = []
    for result in fastest_first:
        if not front or merit(result) > merit(front[-1]):
            front.append(result)
    return front


def _interval(result: Result) -> tuple[float, float]:
    """The ends of the rate's 95% interval. With a single trial, both are the rate itself."""
    mean = result.metrics["samples_per_sec"]
    return result.metrics.get("samples_per_sec_low", mean), result.metrics.get("samples_per_sec_high", mean)


def _error_bars(results: Sequence[Result]) -> Json:
    above, below = [], []
    for result in results:
        low, high = _interval(result)
        above.append(high - result.metrics["samples_per_sec"])
        below.append(result.metrics["samples_per_sec"] - low)
    return {"type": "data", "array": above, "arrayminus": below, "thickness": 1.2, "width": 3}


def _values(results: Sequence[Result], metric: str) -> list[float]:
    return [result.metrics[metric] for result in results]


def _points(
    findings: Findings,
    results: Sequence[Result],
    x: Sequence[float],
    y: Sequence[float],
    palette: Palette,
    size: int = 10,
) -> Json:
    """A trace with a marker for each of these cases, which all have the same loader."""
    labels = [text(findings.label(result, with_group=False), LABEL_WIDTH) for result in results]
    rates = map(rate, _values(results, "samples_per_sec"))
    return {
        "name": text(results[0].loader, LEGEND_WIDTH),
        "x": x,
        "y": y,
        "mode": "markers",
        "marker": palette.marker(results[0].loader, size),
        "hovertext": [f"{label}<br>{speed} samples/s" for label, speed in zip(labels, rates, strict=True)],
        "hoverinfo": "text",
    }

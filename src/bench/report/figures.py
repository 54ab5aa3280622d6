"""The figures that compare cases. Each public function that `page.FIGURES` lists yields any number of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from bench.report.findings import Findings
from bench.report.formatting import host_limits, rate
from bench.report.plotting import LABEL_WIDTH, Figure, Json, Palette, axis, layout, rows_axis, scale, text
from bench.results.limits import applying
from bench.results.metrics import METRICS
from bench.results.schema import Result

# How many cases each kind of figure shows.
_MOST_RANKED = 24
_MOST_DETAILED = 12
_MOST_TRACED = 8

_CROWDED_POINTS = 60  # A scatter plot with this many points gets smaller markers.
_MOST_POINTS_IN_A_LINE = 500
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_LIMIT_SYMBOLS = {"copy": "line-ns-open", "disk": "x-thin-open", "bus": "y-right-open"}
_PHASE_COLOURS = {"fetch_ms": "#3b3b58", "transfer_ms": "#8d8db0", "densify_ms": "#cfcfe2", "compute_ms": "#ddcc77"}
# The monitor's readings that are drawn over time, each with its figure's title and its axis' label.
_SERIES = {
    "memory_mb": ("Memory", "memory (MB)"),
    "disk_read_mb": ("Disk", "read so far (MB)"),
    "host_network_mb": ("Network", "received by the host so far (MB)"),
    "gpu_utilization_percent": ("GPU", "utilisation (%)"),
}


def ranked(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """Each case's rate on a row of its own, with its interval and the machine's limits."""
    shown, note = leading(findings, _MOST_RANKED)
    group_order = list(findings.groups)
    shown.sort(key=lambda result: group_order.index(findings.group_of(result)))
    rates = _values(shown, "samples_per_sec")

    traces = []
    for loader in dict.fromkeys(result.loader for result in shown):
        rows = [row for row, result in enumerate(shown) if result.loader == loader]
        results = [shown[row] for row in rows]
        points = _points(findings, results, _values(results, "samples_per_sec"), rows, palette)
        bars = error_bars(results) | {"color": palette.colour(loader)}
        traces.append(points | {"error_x": bars, "showlegend": False})
    limit_traces = list(_limit_marks(shown))
    limit_rates = [value for trace in limit_traces for value in trace["x"]]

    x_axis = axis("samples_per_sec", **scale(rates + limit_rates))
    y_axis, height = rows_axis([findings.label(result) for result in shown])
    rate_labels = [_rate_label(result, row) for row, result in enumerate(shown)]
    figure = layout(x_axis, y_axis | {"showgrid": True}, height, annotations=rate_labels, showlegend=bool(limit_traces))
    figure["margin"]["r"] = 80  # Room for the labels.
    figure["shapes"] = _lines_between_groups(findings, shown)

    if len(group_order) > 1:
        note += " Cases under different conditions are ranked apart."
    note = f"The median of the trials, with the 95% interval.{note} {host_limits(findings.measured)}"
    yield Figure("ranking", "Throughput", note.strip(), traces + limit_traces, figure)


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
                "marker": {"color": "#555", "symbol": symbol, "size": 11, "line": {"width": 1.5}},
                "hovertext": [f"{label}: {rate(value)} samples/s" for value in rate_by_row.values()],
                "hoverinfo": "text",
            }


def _rate_label(result: Result, row: int) -> Json:
    """The case's rate in digits, to the right of its row."""
    words = rate(result.metrics["samples_per_sec"])
    if megabytes := result.metrics.get("mb_per_sec"):
        words += f"<br>{rate(megabytes)} MB/s"
    return {"x": 1, "xref": "paper", "xanchor": "left", "y": row, "text": words, "showarrow": False}


def _lines_between_groups(findings: Findings, shown: Sequence[Result]) -> list[Json]:
    return [
        {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": row - 0.5, "y1": row - 0.5, "line": {"width": 1}}
        for row in range(1, len(shown))
        if findings.group_of(shown[row]) != findings.group_of(shown[row - 1])
    ]


def trade_offs(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The rate against mixing, and against peak memory."""
    for metric, name in (("mixing", "mixing"), ("peak_memory_mb", "memory")):
        results = [result for result in findings.measured if metric in result.metrics]
        if len(results) < 2:
            continue
        traces = _front_lines(findings, metric)
        marker_size = 10 if len(results) < _CROWDED_POINTS else 6
        for loader in dict.fromkeys(result.loader for result in results):
            of_loader = [result for result in results if result.loader == loader]
            x, y = _values(of_loader, metric), _values(of_loader, "samples_per_sec")
            traces.append(_points(findings, of_loader, x, y, palette, marker_size))

        x_scale = {"range": [-0.03, 1.03]} if metric == "mixing" else scale(_values(results, metric))
        y_axis = axis("samples_per_sec", **scale(_values(results, "samples_per_sec")))
        better_side = "right" if METRICS[metric].better == "higher" else "left"
        note = f"Up and to the {better_side} is better. No case beats one on the front in both."
        if len(findings.groups) > 1:
            note += " Each set of conditions has its own front."
        yield Figure(f"speed-{name}", f"Speed against {name}", note, traces, layout(axis(metric, **x_scale), y_axis))


def _front_lines(findings: Findings, metric: str) -> list[Json]:
    """A line along the Pareto front of each group of cases."""
    lines: list[Json] = []
    for group in findings.groups.values():
        front = pareto_front([result for result in group if metric in result.metrics], metric)
        if len(front) > 1:
            line = {
                "x": _values(front, metric),
                "y": _values(front, "samples_per_sec"),
                "mode": "lines",
                "line": {"color": "#888", "dash": "dot", "shape": "vh"},
                "hoverinfo": "skip",
                "name": "Pareto front",
                "showlegend": not lines,  # All the fronts share one entry.
            }
            lines.append(line)
    return lines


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


def batch_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The share of a batch's time that each phase takes, as stacked bars."""
    shown, note = leading(findings, _MOST_DETAILED)
    totals = [sum(result.metrics.get(phase, 0) for phase in _PHASE_COLOURS) or 1 for result in shown]
    traces = []
    for phase, colour in _PHASE_COLOURS.items():
        if not any(phase in result.metrics for result in shown):
            continue
        times = [result.metrics.get(phase, 0) for result in shown]
        bars = {
            "type": "bar",
            "orientation": "h",
            "name": METRICS[phase].label,
            "x": [100 * time / total for time, total in zip(times, totals, strict=True)],
            "text": [f"{rate(time)} ms" for time in times],
            "textposition": "inside",
            "textangle": 0,
            "hoverinfo": "name+text",
            "marker": {"color": colour},
        }
        traces.append(bars)
    x_axis = axis("share of a batch's time (%)", range=[0, 100])
    y_axis, height = rows_axis([findings.label(result) for result in shown])
    figure = layout(x_axis, y_axis, height, barmode="stack", uniformtext={"minsize": 11, "mode": "hide"})
    yield Figure("batch-time", "Where a batch's time goes", "The mean for a batch." + note, traces, figure)


def latency_tails(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The median, p95 and p99 of the wait for a batch."""
    shown, note = leading(findings, _MOST_DETAILED)
    traces, all_latencies = [], []
    for row, result in enumerate(shown):
        latencies = [result.metrics.get(f"latency_p{percent}_ms", 0) for percent in (50, 95, 99)]
        all_latencies += latencies
        colour = palette.colour(result.loader)
        trace = {
            "x": latencies,
            "y": [row] * len(latencies),
            "mode": "lines+markers",
            "marker": {
                "color": colour,
                "symbol": ["circle", "circle-open", "line-ns-open"],
                "size": [10, 10, 14],
                "line": {"width": 2},
            },
            "line": {"color": colour, "width": 1},
            "hovertext": [f"{rate(latency)} ms" for latency in latencies],
            "hoverinfo": "text",
        }
        traces.append(trace)
    y_axis, height = rows_axis([findings.label(result) for result in shown])
    figure = layout(axis("batch latency (ms)", **scale(all_latencies)), y_axis, height, showlegend=False)
    note = "Dot: median. Ring: p95. Tick: p99. A long tail is a refill that the GPU waits for." + note
    yield Figure("latency", "Latency tails", note, traces, figure)


def over_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The monitor's readings during each case's first trial, with a figure for each of `_SERIES`."""
    shown, note = leading(findings, _MOST_TRACED)
    folders = {result.id: folder for folder, result in findings.cases.items()}
    lines: dict[str, list[Json]] = {name: [] for name in _SERIES}
    cases_drawn: Counter[str] = Counter()  # A loader's cases share a colour, so their dashes must differ.
    for result in shown:
        dash = _DASHES[cases_drawn[result.loader] % len(_DASHES)]
        cases_drawn[result.loader] += 1
        style = {
            "name": text(findings.label(result), LABEL_WIDTH),
            "mode": "lines",
            "line": {"color": palette.colour(result.loader), "dash": dash},
        }
        for name, points in _readings(folders[result.id].trial_arrays(0)):
            lines[name].append(points | style)
    for name, (title, y_label) in _SERIES.items():
        if any(value >= 1 for line in lines[name] for value in line["y"]):  # A line along zero tells nothing.
            figure = layout(axis("seconds since the clock started"), axis(y_label, rangemode="tozero"), 360, legend={})
            figure_name = name.removesuffix("_mb").replace("_", "-")
            yield Figure(figure_name, f"{title} over time", "The first trial." + note, lines[name], figure)


def _readings(file: Path) -> Iterator[tuple[str, Json]]:
    """The name and the points of each series in a trial's file. A missing or damaged file has none."""
    try:
        with np.load(file) as arrays:
            for name in _SERIES:
                if f"monitor_{name}" in arrays:
                    seconds, values = arrays["monitor_seconds"], arrays[f"monitor_{name}"]
                    stride = 1 + len(values) // _MOST_POINTS_IN_A_LINE
                    kept = np.flatnonzero(np.isfinite(values))[::stride]
                    yield name, {"x": seconds[kept].round(2).tolist(), "y": values[kept].round(1).tolist()}
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return


def leading(findings: Findings, most: int) -> tuple[list[Result], str]:
    """Up to `most` cases, fastest first, and a sentence to append to a note if that leaves any out.

    Each loader's fastest case in each group is chosen first, then each one's second fastest, and so on. So one loader
    with many settings cannot crowd out the others.
    """
    cases_seen: Counter[tuple[str, str]] = Counter()
    place_by_id = {}
    for result in findings.measured:
        loader_in_group = result.loader, findings.group_of(result)
        cases_seen[loader_in_group] += 1
        place_by_id[result.id] = cases_seen[loader_in_group]
    chosen = set(sorted(place_by_id, key=lambda result_id: place_by_id[result_id])[:most])
    shown = [result for result in findings.measured if result.id in chosen]
    total = len(findings.measured)
    note = f" Each loader's fastest: {len(shown)} of {total:,} cases." if len(shown) < total else ""
    return shown, note


def error_bars(results: Sequence[Result]) -> Json:
    """The 95% interval of each rate. A case with a single trial gets a bar of no length."""
    above, below = [], []
    for result in results:
        median = result.metrics["samples_per_sec"]
        above.append(abs(result.metrics.get("samples_per_sec_high", median) - median))
        below.append(abs(result.metrics.get("samples_per_sec_low", median) - median))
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
    return {
        "name": text(results[0].loader),
        "x": x,
        "y": y,
        "mode": "markers",
        "marker": palette.marker(results[0].loader, size),
        "hovertext": [
            f"{text(findings.label(result), LABEL_WIDTH)}<br>{rate(result.metrics['samples_per_sec'])} samples/s"
            for result in results
        ],
        "hoverinfo": "text",
    }

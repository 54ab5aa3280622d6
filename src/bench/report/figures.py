"""The report's figures: how the cases of a group compare, where a case's time goes, and what it uses meanwhile."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from bench.report.formatting import job_time, plural, rate
from bench.report.plotting import (
    DASHES,
    LEGEND_WIDTH,
    MUTED,
    Figure,
    Json,
    Palette,
    axis,
    layout,
    layout_with_rows,
    leading,
    marks,
    row_height,
    sample_rates,
    scale,
    text,
)
from bench.results.claims import applying
from bench.results.findings import Findings
from bench.results.metrics import METRICS, jobs_of
from bench.results.ranking import WINDOW_TOO_SHORT, Group
from bench.results.schema import Result, by_loader

_CROWDED_POINTS = 60  # A scatter plot with this many points gets smaller markers.
_LIMIT_SYMBOLS = {"copy": "line-ns-open", "disk": "x-thin-open", "bus": "y-right-open", "model": "diamond-tall-open"}

# How many cases each kind of figure shows.
_MOST_RANKED = 24
_MOST_DETAILED = 12
_MOST_TRACED = len(DASHES)

_MOST_POINTS_IN_A_LINE = 500
_BAR_HEIGHT = 19  # In pixels. A higher bar would reach its label, and a lower one has no room for its text.
_PHASE_COLOURS = {"fetch_ms": "#5b5b8c", "transfer_ms": "#9a9ac0", "densify_ms": "#cfcfe2", "compute_ms": "#ddcc77"}
_PART_COLOURS = {"converting": "#ddcc77", "opening and the first epoch": "#5b5b8c", "later epochs": "#9a9ac0"}
# The monitor's readings that are drawn over time, each with its figure's title and its axis' label.
_SERIES = {
    "memory_mb": ("Memory", "memory (MB)"),
    "disk_read_mb": ("Disk", "read so far (MB)"),
    "host_network_mb": ("Network", "received by the host so far (MB)"),
    "gpu_utilization_percent": ("GPU", "utilisation (%)"),
}


def ranked(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """Each case's rate on a row of its own, with its interval and the machine's limits."""
    label = functools.partial(findings.label, with_group=False)
    for group in _groups_to_draw(findings):
        shown, note = leading([group], _MOST_RANKED)
        traces = []
        for loader in dict.fromkeys(result.loader for result in shown):
            rows = [row for row, result in enumerate(shown) if result.loader == loader]
            results = [shown[row] for row in rows]
            points = marks(results, label, sample_rates(results), rows, palette.marker(loader))
            bars = _error_bars(results) | {"color": palette.colour(loader)}
            traces.append(points | {"error_x": bars, "showlegend": False})
        limit_traces = list(_limit_marks(shown))
        limit_rates = [value for trace in limit_traces for value in trace["x"]]
        bar_ends = [end for result in shown for end in _interval(result)]

        x_axis = axis("samples_per_sec", **scale(sample_rates(shown) + limit_rates + bar_ends))
        labels = [": ".join(filter(None, [label(case), group.note(case)])) for case in shown]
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
    label = functools.partial(findings.label, with_group=False)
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
            for loader, own in by_loader(results).items():
                marker = palette.marker(loader, marker_size)
                traces.append(marks(own, label, _values(own, metric), sample_rates(own), marker))
            x_scale = {"range": [-0.03, 1.03]} if metric == "mixing" else scale(_values(results, metric))
            y_axis = axis("samples_per_sec", **scale(sample_rates(results)))
            figure = layout(axis(metric, **x_scale), y_axis)
            if metric == "mixing":
                note = f"Mixing is 0 for file order and 1 for a true shuffle. {note}"
            yield Figure(f"speed-{name}", f"Speed against {name}", note, traces, figure, group.title)


def _line_through(front: Sequence[Result], metric: str) -> Json:
    return {
        "x": _values(front, metric),
        "y": sample_rates(front),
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


def whole_job(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """With `epochs`, each case's time as stacked bars, by rank."""
    for group in findings.groups:
        if not group.epochs or len(group.cases) < 2:
            continue
        shown = group.rows[:_MOST_DETAILED]
        labels = [
            f"{findings.label(result, with_group=False)}: {job_time(result.metrics['job_seconds'])}" for result in shown
        ]
        sums = np.array([np.sum(jobs_of(result, group.epochs), axis=0) for result in shown])
        seconds = sums * ([result.metrics["job_seconds"] for result in shown] / sums.sum(axis=1))[:, None]
        traces = [
            _bars(name, colour, parts.tolist(), list(map(job_time, parts)), labels)
            for (name, colour), parts in zip(_PART_COLOURS.items(), seconds.T, strict=True)
            if parts.any()
        ]
        note = "For the whole dataset. Shorter is better."
        if len(shown) < len(group.cases):
            note += f" It shows the first {len(shown)} of {len(group.cases):,} cases."
        title = f"Time for {plural(group.epochs, 'epoch')}"
        yield Figure("whole-job", title, note, traces, _stacked(axis("job_seconds"), labels), group.title)


def _stacked(x_axis: Json, labels: Sequence[str]) -> Json:
    return layout_with_rows(x_axis, labels, barmode="stack", uniformtext={"minsize": 10, "mode": "hide"})


def _bars(name: str, colour: str, lengths: Sequence[float], texts: Sequence[str], labels: Sequence[str]) -> Json:
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": lengths,
        "text": texts,
        "textposition": "inside",
        "textangle": 0,
        "width": _BAR_HEIGHT / row_height(labels),
        "hoverinfo": "name+text",
        "marker": {"color": colour},
    }


def batch_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The share of a batch's time that each phase takes, as stacked bars."""
    shown, note = leading(findings.groups, _MOST_DETAILED)
    totals = [sum(result.metrics.get(phase, 0) for phase in _PHASE_COLOURS) or 1 for result in shown]
    x_axis = axis("share of a batch's time (%)", range=[0, 100])
    labels = [findings.label(result) for result in shown]
    traces = []
    for phase, colour in _PHASE_COLOURS.items():
        if not any(phase in result.metrics for result in shown):
            continue
        times = [result.metrics.get(phase, 0) for result in shown]
        shares = [100 * time / total for time, total in zip(times, totals, strict=True)]
        traces.append(_bars(METRICS[phase].label, colour, shares, [f"{rate(time)} ms" for time in times], labels))
    explanation = "Fetch is the loader's own work. Transfer and densify make its batch a tensor on the device."
    if any(result.conditions.transfer == "pinned" for result in shown):
        explanation += " On a GPU these overlap, so a batch takes less than their sum."
    yield Figure("batch-time", "Where a batch's time goes", explanation + note, traces, _stacked(x_axis, labels))


def latency_tails(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The median, p95 and p99 of the wait for a batch. With a training step, that is only part of a batch's time."""
    chosen, note = leading(findings.groups, _MOST_DETAILED)
    kinds = {result.id: "wait" if "compute_ms" in result.metrics else "latency" for result in chosen}
    shown = [result for result in chosen if f"{kinds[result.id]}_p50_ms" in result.metrics]
    if not shown:
        return
    if len(shown) < len(chosen):
        note += f" The wait was not recorded for {len(chosen) - len(shown)} of the cases."
    traces, all_latencies = [], []
    for row, result in enumerate(shown):
        latencies = [result.metrics[f"{kinds[result.id]}_p{percent}_ms"] for percent in (50, 95, 99)]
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
    x_axis = axis("wait for a batch (ms)", **scale(all_latencies))
    figure = layout_with_rows(x_axis, [findings.label(result) for result in shown], showlegend=False)
    note = (
        "Half the batches come within the dot, 95% within the ring, and 99% within the tick. "
        f"A long line is a pause while the loader refills its buffer. A training step does not count.{note}"
    )
    yield Figure("latency", "How long the wait for a batch can be", note, traces, figure)


def over_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The monitor's readings during each case's first trial, with a figure for each of `_SERIES`."""
    shown, note = leading(findings.groups, _MOST_TRACED)
    folders = {result.id: folder for folder, result in findings.cases.items()}
    lines: dict[str, list[Json]] = {name: [] for name in _SERIES}
    cases_drawn: Counter[str] = Counter()  # A loader's cases share a colour, so their dashes must differ.
    for result in shown:
        dash = DASHES[cases_drawn[result.loader] % len(DASHES)]
        cases_drawn[result.loader] += 1
        style = {
            "name": text(findings.label(result), LEGEND_WIDTH),
            "mode": "lines",
            "line": {"color": palette.colour(result.loader), "dash": dash},
        }
        for name, points in _readings(folders[result.id].trial_arrays(0)):
            lines[name].append(points | style)
    for name, (title, y_label) in _SERIES.items():
        if any(value >= 1 for line in lines[name] for value in line["y"]):  # A line along zero tells nothing.
            x_axis, y_axis = axis("seconds since the clock started"), axis(y_label, rangemode="tozero")
            legend = {"yanchor": "bottom", "y": 1.01, "x": 0}
            figure = layout(x_axis, y_axis, 280, legend=legend)
            figure_name = name.removesuffix("_mb").replace("_", "-")
            yield Figure(
                figure_name, f"{title} over time", "During each case's first trial." + note, lines[name], figure
            )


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

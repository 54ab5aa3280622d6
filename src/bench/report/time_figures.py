"""The figures that show where a case's time goes, and what it uses meanwhile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from bench.report.formatting import job_time, plural, rate
from bench.report.plotting import (
    DASHES,
    LEGEND_WIDTH,
    Figure,
    Json,
    Palette,
    axis,
    layout,
    layout_with_rows,
    leading,
    row_height,
    scale,
    text,
)
from bench.results.findings import Findings
from bench.results.metrics import METRICS
from bench.results.summary import jobs_of

# How many cases each kind of figure shows.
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

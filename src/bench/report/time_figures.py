"""The figures that show where a case's time goes, and what it uses meanwhile."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from bench.report.findings import Findings
from bench.report.formatting import rate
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
from bench.results.metrics import METRICS

# How many cases each kind of figure shows.
_MOST_DETAILED = 12
_MOST_TRACED = len(DASHES)

_MOST_POINTS_IN_A_LINE = 500
_BAR_HEIGHT = 19  # In pixels. A higher bar would reach its label, and a lower one has no room for its text.
_PHASE_COLOURS = {"fetch_ms": "#5b5b8c", "transfer_ms": "#9a9ac0", "densify_ms": "#cfcfe2", "compute_ms": "#ddcc77"}
# The monitor's readings that are drawn over time, each with its figure's title and its axis' label.
_SERIES = {
    "memory_mb": ("Memory", "memory (MB)"),
    "disk_read_mb": ("Disk", "read so far (MB)"),
    "host_network_mb": ("Network", "received by the host so far (MB)"),
    "gpu_utilization_percent": ("GPU", "utilisation (%)"),
}


def batch_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The share of a batch's time that each phase takes, as stacked bars."""
    shown, note = leading(findings.groups, _MOST_DETAILED)
    totals = [sum(result.metrics.get(phase, 0) for phase in _PHASE_COLOURS) or 1 for result in shown]
    x_axis = axis("share of a batch's time (%)", range=[0, 100])
    labels = [findings.label(result) for result in shown]
    figure = layout_with_rows(x_axis, labels, barmode="stack", uniformtext={"minsize": 10, "mode": "hide"})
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
            "width": _BAR_HEIGHT / row_height(labels),
            "hoverinfo": "name+text",
            "marker": {"color": colour},
        }
        traces.append(bars)
    explanation = "Fetch is the loader's own work. Transfer and densify make its batch a tensor on the device."
    if any(result.conditions.transfer == "pinned" for result in shown):
        explanation += " On a GPU these overlap, so a batch takes less than their sum."
    yield Figure("batch-time", "Where a batch's time goes", explanation + note, traces, figure)


def latency_tails(findings: Findings, palette: Palette) -> Iterator[Figure]:
    """The median, p95 and p99 of the wait for a batch."""
    shown, note = leading(findings.groups, _MOST_DETAILED)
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
    x_axis = axis("wait for a batch (ms)", **scale(all_latencies))
    figure = layout_with_rows(x_axis, [findings.label(result) for result in shown], showlegend=False)
    note = (
        "Half the batches come within the dot, 95% within the ring, and 99% within the tick. "
        f"A long line is a pause while the loader refills its buffer.{note}"
    )
    yield Figure("latency", "How long a batch can take", note, traces, figure)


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

"""The figures that compare cases."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from zipfile import BadZipFile

import numpy as np

from bench.report.findings import Findings
from bench.report.formatting import host_limits, rate
from bench.report.plotting import Figure, Json, Palette, axis, layout, rows_axis, scale, text
from bench.results.limits import applying
from bench.results.metrics import METRICS
from bench.results.schema import Result

_MOST_RANKED, _MOST_DETAILED, _MOST_TRACED = 24, 12, 8
_PHASES = {"fetch_ms": "#3b3b58", "transfer_ms": "#8d8db0", "densify_ms": "#cfcfe2", "compute_ms": "#ddcc77"}
_SERIES = {
    "memory_mb": ("Memory", "memory (MB)"),
    "disk_read_mb": ("Disk", "read so far (MB)"),
    "host_network_mb": ("Network", "received by the host so far (MB)"),
    "gpu_utilization_percent": ("GPU", "utilisation (%)"),
}


def leading(findings: Findings, most: int) -> tuple[list[Result], str]:
    """Each loader's fastest cases under each set of conditions, in turns, and a note if that is not all."""
    places: Counter[tuple[str, str]] = Counter()
    place_of = {}
    for result in findings.measured:
        places[result.loader, findings.apart(result)] += 1
        place_of[result.id] = places[result.loader, findings.apart(result)]
    chosen = set(sorted(place_of, key=place_of.__getitem__)[:most])
    shown = [result for result in findings.measured if result.id in chosen]
    total = len(findings.measured)
    return shown, f" Each loader's fastest: {len(shown)} of {total:,} cases." * (len(shown) < total)


def error_bars(results: Sequence[Result]) -> Json:
    rates = [result.metrics["samples_per_sec"] for result in results]
    above, below = (
        [abs(r.metrics.get(f"samples_per_sec_{end}", own) - own) for r, own in zip(results, rates, strict=True)]
        for end in ("high", "low")
    )
    return {"type": "data", "array": above, "arrayminus": below, "thickness": 1.2, "width": 3}


def ranked(findings: Findings, palette: Palette) -> Figure:
    shown, note = leading(findings, _MOST_RANKED)
    order = list(findings.groups)
    shown.sort(key=lambda result: order.index(findings.apart(result)))
    rates = [result.metrics["samples_per_sec"] for result in shown]
    data = []
    for loader in dict.fromkeys(result.loader for result in shown):
        rows = [row for row, result in enumerate(shown) if result.loader == loader]
        own = [shown[row] for row in rows]
        bars = error_bars(own) | {"color": palette.colour(loader)}
        data.append(
            _points(findings, own, [rates[row] for row in rows], rows, palette) | {"error_x": bars, "showlegend": False}
        )
    limits = list(_limits(shown))
    y, height = rows_axis([findings.label(result) for result in shown])
    beside = [
        {"x": 1, "xref": "paper", "xanchor": "left", "y": row, "text": _beside(shown[row]), "showarrow": False}
        for row in range(len(shown))
    ]
    x = axis("samples_per_sec", **scale([*rates, *(value for limit in limits for value in limit["x"])]))
    figure = layout(x, y | {"showgrid": True}, height, annotations=beside, showlegend=bool(limits))
    figure["margin"]["r"] = 80
    figure["shapes"] = [
        {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": row - 0.5, "y1": row - 0.5, "line": {"width": 1}}
        for row in range(1, len(shown))
        if findings.apart(shown[row]) != findings.apart(shown[row - 1])
    ]
    note += " Cases under different conditions are ranked apart." * (len(order) > 1)
    note = f"The median of the trials, with the 95% interval.{note} {host_limits(findings.measured)}"
    return Figure("ranking", "Throughput", note.strip(), data + limits, figure)


def _limits(shown: Sequence[Result]) -> Iterator[Json]:
    """A mark on each case's row, for each limit that applies to it."""
    limits = [applying(result) for result in shown]
    for name, symbol in {"copy": "line-ns-open", "disk": "x-thin-open", "bus": "y-right-open"}.items():
        metric = f"{name}_limit_samples_per_sec"
        points = {row: rates[name] for row, rates in enumerate(limits) if name in rates}
        if points:
            yield {
                "name": METRICS[metric].label,
                "x": list(points.values()),
                "y": list(points),
                "mode": "markers",
                "marker": {"color": "#555", "symbol": symbol, "size": 11, "line": {"width": 1.5}},
                "hovertext": [f"{METRICS[metric].label}: {rate(value)} samples/s" for value in points.values()],
                "hoverinfo": "text",
            }


def _beside(result: Result) -> str:
    megabytes = result.metrics.get("mb_per_sec")
    return rate(result.metrics["samples_per_sec"]) + (f"<br>{rate(megabytes)} MB/s" if megabytes else "")


def trade_offs(findings: Findings, palette: Palette) -> Iterator[Figure]:
    for metric, name in (("mixing", "mixing"), ("peak_memory_mb", "memory")):
        results = [result for result in findings.measured if metric in result.metrics]
        if len(results) < 2:
            continue
        data: list[Json] = []
        for group in findings.groups.values():
            if len(front := pareto_front([result for result in group if metric in result.metrics], metric)) > 1:
                line = {"x": [r.metrics[metric] for r in front], "y": [r.metrics["samples_per_sec"] for r in front]}
                style = {"mode": "lines", "line": {"color": "#888", "dash": "dot", "shape": "vh"}, "hoverinfo": "skip"}
                data.append(line | style | {"name": "Pareto front", "showlegend": not data})
        for loader in dict.fromkeys(result.loader for result in results):
            own = [result for result in results if result.loader == loader]
            x, y = ([result.metrics[key] for result in own] for key in (metric, "samples_per_sec"))
            data.append(_points(findings, own, x, y, palette, size=10 if len(results) < 60 else 6))
        across = {"range": [-0.03, 1.03]} if metric == "mixing" else scale(r.metrics[metric] for r in results)
        up = axis("samples_per_sec", **scale(result.metrics["samples_per_sec"] for result in results))
        note = f"Up and to the {'right' if metric == 'mixing' else 'left'} is better."
        note += " No case beats one on the front in both."
        note += " Each set of conditions has its own front." * (len(findings.groups) > 1)
        yield Figure(f"speed-{name}", f"Speed against {name}", note, data, layout(axis(metric, **across), up))


def pareto_front(fastest_first: Sequence[Result], metric: str) -> list[Result]:
    sign = 1 if METRICS[metric].better == "higher" else -1
    front: list[Result] = []
    for result in fastest_first:
        if not front or sign * round(result.metrics[metric], 2) > sign * round(front[-1].metrics[metric], 2):
            front.append(result)
    return front


def batch_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    shown, note = leading(findings, _MOST_DETAILED)
    y, height = rows_axis([findings.label(result) for result in shown])
    totals = [sum(result.metrics.get(phase, 0) for phase in _PHASES) or 1 for result in shown]
    shares = [
        {
            "type": "bar",
            "orientation": "h",
            "name": METRICS[phase].label,
            "x": [100 * result.metrics.get(phase, 0) / total for result, total in zip(shown, totals, strict=True)],
            "text": [f"{rate(result.metrics.get(phase, 0))} ms" for result in shown],
            "textposition": "inside",
            "textangle": 0,
            "hoverinfo": "name+text",
            "marker": {"color": colour},
        }
        for phase, colour in _PHASES.items()
        if any(phase in result.metrics for result in shown)
    ]
    stacked = layout(
        axis("share of a batch's time (%)", range=[0, 100]),
        y,
        height,
        barmode="stack",
        uniformtext={"minsize": 11, "mode": "hide"},
    )
    yield Figure("batch-time", "Where a batch's time goes", "The mean for a batch." + note, shares, stacked)

    tails, every = [], []
    for row, result in enumerate(shown):
        latencies = [result.metrics.get(f"latency_p{percent}_ms", 0) for percent in (50, 95, 99)]
        every += latencies
        colour, hover = palette.colour(result.loader), [f"{rate(value)} ms" for value in latencies]
        marker = {
            "color": colour,
            "symbol": ["circle", "circle-open", "line-ns-open"],
            "size": [10, 10, 14],
            "line": {"width": 2},
        }
        tails.append(
            {
                "x": latencies,
                "y": [row] * 3,
                "mode": "lines+markers",
                "marker": marker,
                "line": {"color": colour, "width": 1},
                "hovertext": hover,
                "hoverinfo": "text",
            }
        )
    figure = layout(axis("batch latency (ms)", **scale(every)), y, height, showlegend=False)
    yield Figure(
        "latency",
        "Latency tails",
        "Dot: median. Ring: p95. Tick: p99. A long tail is a refill that the GPU waits for." + note,
        tails,
        figure,
    )


def over_time(findings: Findings, palette: Palette) -> Iterator[Figure]:
    shown, note = leading(findings, _MOST_TRACED)
    folders = {result.id: folder for folder, result in findings.cases.items()}
    lines: dict[str, list[Json]] = {name: [] for name in _SERIES}
    for index, result in enumerate(shown):
        dash = ("solid", "dash", "dot", "dashdot", "longdash")[
            sum(r.loader == result.loader for r in shown[:index]) % 5
        ]
        style = {
            "name": text(findings.label(result), 62),
            "mode": "lines",
            "line": {"color": palette.colour(result.loader), "dash": dash},
        }
        with (
            suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
            np.load(folders[result.id].trial_arrays(0)) as arrays,
        ):
            for name in (name for name in _SERIES if f"monitor_{name}" in arrays):
                seconds, values = arrays["monitor_seconds"], arrays[f"monitor_{name}"]
                kept = np.flatnonzero(np.isfinite(values))[:: 1 + len(values) // 500]
                lines[name].append({"x": seconds[kept].round(2).tolist(), "y": values[kept].round(1).tolist()} | style)
    for name, (title, unit) in _SERIES.items():
        if any(value >= 1 for line in lines[name] for value in line["y"]):  # A line along zero tells nothing.
            figure = layout(axis("seconds since the clock started"), axis(unit, rangemode="tozero"), 360, legend={})
            yield Figure(
                name.removesuffix("_mb").replace("_", "-"),
                f"{title} over time",
                "The first trial." + note,
                lines[name],
                figure,
            )


def _points(
    findings: Findings,
    results: Sequence[Result],
    x: Sequence[float],
    y: Sequence[float],
    palette: Palette,
    size: int = 10,
) -> Json:
    return {
        "name": text(results[0].loader),
        "x": x,
        "y": y,
        "mode": "markers",
        "marker": palette.marker(results[0].loader, size),
        "hovertext": [
            f"{text(findings.label(r), 62)}<br>{rate(r.metrics['samples_per_sec'])} samples/s" for r in results
        ],
        "hoverinfo": "text",
    }

"""How numbers and names are spelled, in the terminal and in the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.contracts import AFTER_READING, IN_THE_STORE
from bench.results.claims import nearest
from bench.results.schema import Result

NOT_AUDITED = "It changes the values on purpose, so its rows were audited and its values were not."
_HOST_ACTIONS = {"copy": "copies memory", "disk": "reads its disk", "bus": "sends to the GPU"}


@dataclass(frozen=True)
class MetricColumn:
    """A numeric column of the ranked table: the metric that it needs, and how it is written from a case's metrics."""

    metric: str
    write: Callable[[dict[str, float]], str]

    def cell(self, result: Result) -> str:
        return self.write(result.metrics) if self.metric in result.metrics else ""


def _column(metric: str, write: Callable[[float], str]) -> MetricColumn:
    """A column that shows just one metric."""
    return MetricColumn(metric, lambda metrics: write(metrics[metric]))


def rate(value: float) -> str:
    """Such as "12,345" or "1.23"."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def short(value: float) -> str:
    """Three significant digits, such as "12.3k" or "1.5M"."""
    rounded = float(f"{value:.3g}")
    if rounded >= 1e6:
        return f"{rounded / 1e6:g}M"
    if rounded >= 1e3:
        return f"{rounded / 1e3:g}k"
    return f"{rounded:g}"


def duration(seconds: float) -> str:
    """In seconds up to 90 s, in minutes up to 90 min, and then in hours."""
    if seconds > 90 * 60:
        return f"{seconds / 3600:,.1f} h"
    if seconds > 90:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.2g} s"


def job_time(seconds: float) -> str:
    """As `duration`, but with three digits, so that a lead shows."""
    if seconds > 90 * 60:
        return f"{rate(seconds / 3600)} h"
    return f"{rate(seconds / 60)} min" if seconds > 90 else f"{rate(seconds)} s"


def rates_of(cases: Sequence[Result]) -> str:
    """Such as "100 samples/s", or "100 to 104 samples/s" for several cases."""
    rates = sorted(result.metrics["samples_per_sec"] for result in cases)
    return f"{' to '.join(dict.fromkeys([rate(rates[0]), rate(rates[-1])]))} samples/s"


def speed_in_words(result: Result) -> str:
    """What a case is ranked by, such as "12,345 samples/s", or "3.5 min for 10 epochs"."""
    if "job_seconds" in result.metrics:
        return f"{job_time(result.metrics['job_seconds'])} for {plural(result.config['epochs'], 'epoch')}"
    return rates_of([result])


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 2 else 1}f} times"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Such as "a; b", or "a; b; c and 3 more". A name may hold commas."""
    return "; ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def all_of(names: Sequence[str]) -> str:
    """Such as "a", "a, b and c", or "a; b; c and 3 more"."""
    if not 1 < len(names) <= 3:
        return some_of(names)
    between = "; " if any("," in name for name in names) else ", "
    return f"{between.join(names[:-1])} and {names[-1]}"


def _interval(metrics: dict[str, float]) -> str:
    """If only the upper end had a "k", a reader would give it to both."""
    low, high = metrics["samples_per_sec_low"], metrics["samples_per_sec_high"]
    write = short if short(low)[-1] in "kM" and short(low) != short(high) else rate
    return f"{write(low)}-{write(high)}"


def _waiting(metrics: dict[str, float]) -> str:
    share = f"{metrics['wait_share']:.0%}"
    if "wait_share_low" not in metrics:
        return share
    return f"{share} ({100 * metrics['wait_share_low']:.0f}-{metrics['wait_share_high']:.0%})"


METRIC_COLUMNS = {
    "whole job": _column("job_seconds", job_time),
    "samples/s": _column("samples_per_sec", rate),
    "MB/s": _column("mb_per_sec", rate),
    "spread": _column("samples_per_sec_spread", "{:.0%}".format),
    "95% interval": MetricColumn("samples_per_sec_low", _interval),
    "first epoch": _column("first_epoch_samples_per_sec", rate),
    "slowest rank": _column("slowest_rank_samples_per_sec", rate),
    "waiting": MetricColumn("wait_share", _waiting),
    "mixing": _column("mixing", "{:.2f}".format),
    "memory": _column("peak_memory_mb", "{:,.0f} MB".format),
    "job memory": _column("job_memory_mb", "{:,.0f} MB".format),
    "busy CPUs": _column("busy_cpus", "{:.1f}".format),
    "epoch": _column("epoch_hours", lambda hours: duration(3600 * hours)),
}


def how_cut(result: Result) -> str:
    """Such as "genes after reading", or nothing if the loader chose the genes and cells itself."""
    methods = result.conditions.job_methods
    clauses = []
    for method in (AFTER_READING, IN_THE_STORE):
        if cut := [name for part, name in (("genes", "genes"), ("where", "cells")) if methods.get(part) == method]:
            clauses.append(f"{' and '.join(cut)} {method}")
    return ", ".join(clauses)


def host_limits(measured: Sequence[Result]) -> str:
    """A sentence on how fast the hosts' memory, disk and bus are, or nothing if none was measured."""
    clauses = []
    for name, action in _HOST_ACTIONS.items():
        metric = f"host_{name}_mb_per_sec"
        gb_per_sec = [result.metrics[metric] / 1000 for result in measured if metric in result.metrics]
        if gb_per_sec:
            low, high = rate(min(gb_per_sec)), rate(max(gb_per_sec))
            speed = low if low == high else f"{low} to {high}"
            clauses.append(f"{action} at {speed} GB/s")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return f"The host {', '.join(clauses)}." if clauses else ""


def bytes_read(result: Result) -> str:
    """Such as "1.30x", or nothing for a case that was served from memory."""
    if result.conditions.page_cache == "warm" or "bytes_read_per_byte" not in result.metrics:
        return ""
    ratio = result.metrics["bytes_read_per_byte"]
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.2f}x"


def share_of_limit(result: Result) -> str:
    """Such as "76% copy", or nothing if no limit was measured."""
    limit = nearest(result)
    if limit is None:
        return ""
    name, share = limit
    return f"{percent(share)} {name}"

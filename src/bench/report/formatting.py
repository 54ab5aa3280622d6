"""How figures and conditions are spelled, in the terminal and in the report."""

from collections.abc import Callable, Sequence

from bench.results.limits import nearest
from bench.results.schema import Result

# Rates cannot be compared across these without knowing it.
CONDITIONS: dict[str, Callable[[Result], str]] = {
    "workload": lambda result: result.workload,
    "data": lambda result: f"{result.dataset.name} ({result.dataset.n_obs:,} x {result.dataset.n_vars:,})",
    "device": lambda result: str(result.host.get("gpu", "CPU")),
    "batch": lambda result: str(result.config["batch_size"]),
    "cache": lambda result: result.conditions.page_cache or "",
}

# The figures of the ranked table: the metric that each needs, and how it is written.
FIGURES: dict[str, tuple[str, Callable[[dict[str, float]], str]]] = {
    "samples/s": ("samples_per_sec", lambda m: rate(m["samples_per_sec"])),
    "MB/s": ("mb_per_sec", lambda m: rate(m["mb_per_sec"])),
    "spread": ("samples_per_sec_spread", lambda m: f"{m['samples_per_sec_spread']:.0%}"),
    "95% interval": (
        "samples_per_sec_low",
        lambda m: f"{short(m['samples_per_sec_low'])}-{short(m['samples_per_sec_high'])}",
    ),
    "slowest rank": ("slowest_rank_samples_per_sec", lambda m: rate(m["slowest_rank_samples_per_sec"])),
    "waiting": ("wait_share", lambda m: f"{m['wait_share']:.0%}"),
    "mixing": ("mixing", lambda m: f"{m['mixing']:.2f}"),
    "memory": ("peak_memory_mb", lambda m: f"{m['peak_memory_mb']:,.0f} MB"),
}


def shared_conditions(measured: Sequence[Result]) -> dict[str, str]:
    """Those that are the same for all. The others must stand beside each rate."""
    values = {name: set(map(describe, measured)) for name, describe in CONDITIONS.items()}
    if len({result.dataset.fingerprint for result in measured}) > 1:
        del values["data"]
    return {name: seen.pop() for name, seen in values.items() if len(seen) == 1}


def unshared_conditions(measured: Sequence[Result]) -> dict[str, Callable[[Result], str]]:
    shared = shared_conditions(measured)
    unshared = {name: describe for name, describe in CONDITIONS.items() if measured and name not in shared}
    if len(set(map(CONDITIONS["data"], measured))) < len({result.dataset.fingerprint for result in measured}):
        unshared["data"] = lambda result: f"{CONDITIONS['data'](result)} #{result.dataset.fingerprint[:4]}"
    return unshared


def host_limits(measured: Sequence[Result]) -> str:
    """What was measured of the hosts, as a sentence, or nothing."""
    clauses = []
    for name, act in {"copy": "copies memory", "disk": "reads its disk", "bus": "sends to the GPU"}.items():
        metric = f"host_{name}_mb_per_sec"
        if values := sorted(result.metrics[metric] / 1000 for result in measured if metric in result.metrics):
            clauses.append(f"{act} at {' to '.join(dict.fromkeys(map(rate, (values[0], values[-1]))))} GB/s")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return f"The host {', '.join(clauses)}." if clauses else ""


def share_of_limit(result: Result) -> str:
    """Such as "76% copy", or nothing if no limit was measured."""
    if not (found := nearest(result)):
        return ""
    name, share = found
    return f"{share:.0%} {name}" if share >= 0.01 else f"<1% {name}"


def listed(conditions: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in conditions.items() if (name, value) != ("workload", "epoch"))


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def short(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded / 1e6:g}M" if rounded >= 1e6 else f"{rounded / 1e3:g}k" if rounded >= 1e3 else f"{rounded:g}"


def duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:,.1f} h"
        if seconds > 5400
        else f"{seconds / 60:.0f} min"
        if seconds > 90
        else f"{seconds:.2g} s"
    )

"""Which cases may be compared. Every ranking, answer, search and gate goes by this."""

from collections.abc import Callable, Iterable, Sequence

from bench.results.schema import Result, as_typed

type Describe = Callable[[Result], str]


def _workload(result: Result) -> str:
    return f"{result.workload} {result.config['workload'].get('pattern', '')}".strip()


def _data(result: Result) -> str:
    return f"{result.dataset.name} ({result.dataset.n_obs:,} x {result.dataset.n_vars:,})"


def _output(result: Result) -> str:
    default = "dense" if result.conditions.device == "cuda" or result.config["workload"].get("model") else "native"
    if default == "dense" and result.config["output"] is None and result.conditions.layout == "sparse":
        return "native"  # As a model on a CPU got its batches in earlier releases.
    return "default" if result.config["output"] in (None, default) else str(result.config["output"])


def _step(result: Result) -> str:
    step_ms, model = result.config["step_ms"], result.config["workload"].get("model")
    if isinstance(model, dict):
        arguments = [f"{key}={as_typed(value)}" for key, value in sorted(model.items()) if not key.startswith("_")]
        model = " ".join([model["_target_"], *arguments])
    return " + ".join(filter(None, [model, f"{step_ms:g} ms" if step_ms else None])) or "none"


# Two rates are comparable only if all of these are the same, and the data's identity too.
CONDITIONS: dict[str, Describe] = {
    "workload": _workload,
    "data": _data,
    "job": lambda result: result.conditions.job or "plain",
    "epochs": lambda result: str(result.config["epochs"] or "any"),
    "output": _output,
    "step": _step,
    "device": lambda result: str(result.host.get("gpu", "CPU")),
    "processor": lambda result: str(result.host.get("cpu", "")),
    "ranks": lambda result: str(result.config["hardware"]["ranks"]),
    "batch": lambda result: str(result.config["batch_size"]),
    "cache": lambda result: result.conditions.page_cache or "",
}
_USUAL = {"workload": "epoch", "job": "plain", "epochs": "any", "output": "default", "step": "none", "ranks": "1"}


def conditions_of(result: Result, besides: str = "") -> tuple[str, ...]:
    """What is equal for two cases exactly if they are comparable, or would be but for the condition `besides`."""
    return result.dataset.identity, *(describe(result) for name, describe in CONDITIONS.items() if name != besides)


def differing(results: Sequence[Result]) -> dict[str, Describe]:
    """The conditions that are not the same for all these cases, with how each is written."""
    found = {name: describe for name, describe in CONDITIONS.items() if len(set(map(describe, results))) > 1}
    datasets = {(_data(result), result.dataset.identity) for result in results}
    if len({described for described, _ in datasets}) < len(datasets):  # Two would look alike.
        found["data"] = lambda result: f"{_data(result)} #{result.dataset.identity[:4]}"
    elif len({result.dataset.name for result in results}) == len(datasets) > 1:  # Their names are enough.
        found["data"] = lambda result: result.dataset.name
    return found


def worth_saying(result: Result, besides: Iterable[str] = ()) -> dict[str, str]:
    """A case's conditions, without those that have their usual value."""
    values = {name: describe(result) for name, describe in CONDITIONS.items() if name not in ("processor", *besides)}
    return {name: value for name, value in values.items() if value != _USUAL.get(name)}


def listed(conditions: dict[str, str]) -> str:
    """Such as "batch 1024, cache warm"."""
    return ", ".join(f"{name} {value}" for name, value in conditions.items())

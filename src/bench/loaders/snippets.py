"""Write the scripts that `bench tune` prints. They call the code that was measured, and repeat none of it.

Every script leaves the last batch in `x`, as a tensor on the request's device.
"""

import dataclasses
import inspect
import pprint
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.cells.remote import is_remote
from bench.contracts import Request, Stored
from bench.system.redact import HIDDEN, redact

_INDENT = "    "
_VALUE_WIDTH = 80
_MOST_GENES_LISTED = 30


class JobCode(NamedTuple):
    """What a script needs for a training job: imports, statements that set `source` and `job`, and how to open."""

    imports: str = ""
    setup: str = ""
    opener: str = "loader.open"


def adapter_script(loader: object, stored: Stored, request: Request, job: JobCode | None = None) -> str:
    """A script that opens a loader and delivers its batches, as a trial does. It need not be a `Loader`."""
    loader_class = type(loader)
    stored_fields = _changed_fields(stored, besides=("paths",))
    request_fields = _changed_fields(request, besides=("dense", "artifacts", "job", "selection"))
    if any(is_remote(path) for path in stored.paths):
        path_class, upath_import = "UPath", "from upath import UPath\n\n"
    else:
        path_class, upath_import = "Path", ""
    job_arguments = ["job=job", "selection=Selection(source, job)"] if job else []
    job_imports, job_setup, opener = job or JobCode()
    return f"""\
import tempfile
from pathlib import Path

{upath_import}from bench import Request, Stored
from bench.delivery.choose import open_delivery
{job_imports}{import_of(loader_class)}

{assign_paths(stored)}
stored = {call("Stored", stored_fields, f"tuple(map({path_class}, paths))")}
loader = {call(loader_class.__name__, settings_of(loader))}
{job_setup}
if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:  # For any statistics that the loader saves.
        request = {call("Request", request_fields, "artifacts=Path(scratch)", *job_arguments, depth=2)}
        delivery = open_delivery(request.device, output="{"dense" if request.dense else "native"}", with_labels=True)
        with {opener}(stored, request) as epochs:
            for batch in delivery.deliver(epochs(0)):
                x, labels, extras = batch.x, batch.labels, batch.extras"""


def assign_paths(stored: Stored) -> str:
    """The statement that puts the store's paths or URLs, as text, in the list `paths`."""
    lines = [f"{_INDENT}{_literal('path', str(path))}," for path in stored.paths]
    return "\n".join(["paths = [", *lines, "]"])


def listed(genes: Sequence[str], request: Request, name: str = "genes") -> str:
    """A list of genes, as code. A long one is read from a file, which this saves among the artifacts."""
    if len(genes) <= _MOST_GENES_LISTED:
        return repr(list(genes))
    file = request.artifacts / f"{name}.txt"
    file.write_text("".join(f"{gene}\n" for gene in genes), encoding="utf-8")
    return f'Path({str(file)!r}).read_text(encoding="utf-8").splitlines()'


def call(name: str, settings: Mapping[str, Any], *first: str, depth: int = 0) -> str:
    """A call with one argument on each line: `first`, which are code, and then `settings` as keywords.

    `depth` is the level of indentation of the line on which the call starts.
    """
    arguments = [f"{code}," for code in first]
    for key, value in settings.items():
        if redact({key: value})[key] == HIDDEN:
            arguments.append(f"{key}=None,  # A secret. Fill it in.")
        else:
            arguments.append(f"{key}={_literal(key, value)},".replace("\n", "\n" + " " * len(f"{key}=")))
    if not arguments:
        return f"{name}()"
    body = textwrap.indent("\n".join(arguments), _INDENT * (depth + 1))
    return f"{name}(\n{body}\n{_INDENT * depth})"


def _literal(key: str, value: Any) -> str:
    """The value of a setting as Python, without any credentials in it. A long sequence is wrapped."""
    if isinstance(value, Path):
        return f"Path({_literal(key, str(value))})"
    safe = redact({key: value})[key]
    if isinstance(value, str):
        return repr(safe)
    safe = tuple(safe) if isinstance(value, tuple) else safe
    return str(redact(pprint.pformat(safe, width=_VALUE_WIDTH, compact=True, sort_dicts=False)))


def _changed_fields(instance: Stored | Request, besides: tuple[str, ...]) -> dict[str, Any]:
    """The fields that differ from their defaults, or have none."""
    changed = {}
    for field in dataclasses.fields(instance):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = getattr(instance, field.name)
        if field.name not in besides and value != default:
            changed[field.name] = value
    return changed


def settings_of(loader: object) -> dict[str, Any]:
    """The arguments of a loader's or dataset's constructor, as far as it keeps them under the same names."""
    names = inspect.signature(type(loader)).parameters
    return {name: getattr(loader, name) for name in names if hasattr(loader, name)}


def import_of(loader_class: type) -> str:
    """The import of a loader's class. A user's module may lie in a `--config-dir`, where Python would not look."""
    module = loader_class.__module__
    statement = f"from {module} import {loader_class.__name__}"
    if module.startswith("bench."):
        return statement
    file = Path(inspect.getfile(loader_class)).absolute()
    location = file.parent if file.stem == "__init__" else file
    folder = location.parents[module.count(".")]
    return f"\nimport sys\n\nsys.path.append({str(folder)!r})\n{statement}"

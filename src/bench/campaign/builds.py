"""Check the folders that a case's PYTHONPATH names. A wrong one would have the installed copy measured, unnoticed."""

from pathlib import Path

from bench.cells.errors import InputError
from bench.plan import PlannedCase
from bench.results.matching import BUILD
from bench.trial.python_path import build_folders
from bench.versions import module_of


def check_builds(planned: PlannedCase) -> None:
    for folder in map(Path, build_folders(planned.hydra["job"]["env_set"])):
        if "${" in str(folder):  # Only the job resolves it.
            continue
        modules = set(map(module_of, planned.case.code))
        if BUILD in planned.result.varied and planned.runner == "local" and not folder.exists():
            raise InputError(
                f"{BUILD} names {folder}, which does not exist. Give the folder that holds a build's package."
            )
        if any(_holds(folder, module) for module in modules):
            continue
        for meant in (folder / "src", folder.parent):
            inside = [module for module in modules if _holds(meant, module)]
            if inside and (meant != folder.parent or folder.name in inside):
                raise InputError(
                    f"{BUILD} names {folder}, and the package {inside[0]} lies in {meant}. Give that folder."
                )


def _holds(folder: Path, module: str) -> bool:
    return (folder / module / "__init__.py").exists() or (folder / f"{module}.py").exists()

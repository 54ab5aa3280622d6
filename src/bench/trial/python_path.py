"""PYTHONPATH in `hydra.job.env_set`, which chooses the build of a library that a case runs.

The variable alone would not do, since multiprocessing gives each child its parent's `sys.path`.
"""

import os
from collections.abc import Mapping
from pathlib import Path


def build_folders(variables: Mapping[str, str]) -> list[str]:
    """The folders that come first on a trial's path. Relative ones start from the working folder."""
    entries = variables.get("PYTHONPATH", "").split(os.pathsep)
    return [str(Path(entry).expanduser().absolute()) for entry in entries if entry]

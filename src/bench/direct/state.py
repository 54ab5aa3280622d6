"""The versions of a loader's saved state. No other code knows of the earlier ones.

1  It has no `version`. The earliest also lack `cells`, and in those a held-out part drew its rows as the whole did.
2  It has `version`. `cells` is None if it is not known, and `draws_as_whole` may be set.
"""

from collections.abc import Mapping
from typing import Any

from bench.cells.errors import InputError

STATE_VERSION = 2


def upgrade(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state in today's form. Raises if it is no state, or is of a later release."""
    if not isinstance(state, Mapping) or not {"epoch", "batches"} <= state.keys():
        raise InputError("This is not the state of a DirectLoader. Pass what its state_dict() returned.")
    version = state.get("version", 1)
    if version > STATE_VERSION:
        raise InputError("The state was saved by a newer DirectLoader. Upgrade to resume from it.")
    if version == 1:
        return {"cells": None, "draws_as_whole": "cells" not in state, **state, "version": STATE_VERSION}
    return state

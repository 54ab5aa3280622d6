"""This project's own loader, for use in any training script. docs/direct.md is its manual."""

from bench.direct.loader import DirectLoader

__all__ = ["DirectLoader"]

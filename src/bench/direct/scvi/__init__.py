"""Train scvi-tools' SCVI and SCANVI from files on disk. docs/training.md has an example."""

from bench.direct.scvi.module import ScviDataModule

__all__ = ["ScviDataModule"]

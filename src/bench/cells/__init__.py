"""AnnData files as one table of cells: finding them, their genes, obs and rows, and what a training job selects."""

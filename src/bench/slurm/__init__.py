"""Asking SLURM about its nodes and jobs."""

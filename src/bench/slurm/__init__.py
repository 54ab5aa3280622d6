"""The SLURM runner: what to ask for, submitting, and following jobs to their end."""

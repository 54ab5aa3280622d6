"""Run a case's trials, each in fresh processes: `child` is the timed side, and the rest watches from outside."""

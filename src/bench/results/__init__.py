"""`result.json`, the truth from which every table, run and report derives."""

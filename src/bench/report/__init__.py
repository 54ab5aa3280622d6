"""Show results. Everything here derives from `result.json` and the files beside it."""

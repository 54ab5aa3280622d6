"""Show results. Everything here derives from `result.json` and the files beside it.

To add a figure, write a function like those in `figures.py`, and add it to the list `FIGURES` in `export.py`.
"""

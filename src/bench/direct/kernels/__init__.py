"""The compiled loops.

numba's cache notices only an edit to a function's own file. So after editing one of these, delete `__pycache__` here.
"""

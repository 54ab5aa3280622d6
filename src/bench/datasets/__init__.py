"""Where the rows come from. `base` has the class to derive a dataset from, and `source` the types that it returns."""

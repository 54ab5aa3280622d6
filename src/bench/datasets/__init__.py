"""Where the rows come from. `base` has the class to derive a dataset from, and `outline` what it tells of itself."""

"""Where the rows come from. `base` has the contract, and `source` what the rest of the package sees of the rows."""

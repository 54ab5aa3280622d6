"""A dataset's rows in one on-disk format. `base` has the contract, and `prepare` converts and caches."""

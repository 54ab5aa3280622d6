# What `bench tune` is after. Override these as tune.KEY=VALUE. It searches each loader's grid in sweep/.
# All points must be comparable, so settings such as batch_size take one value. A point that fails is passed over, and
# the exit status is then 1.
budget_seconds: 600  # For all of it but converting data. A case that has started is finished.
min_mixing: 0.8  # 0 accepts any order.
max_memory_mb: null  # A cap on peak_memory_mb.
finalists: 3  # How many of the best are measured again by turns, as often as `repeats` says.

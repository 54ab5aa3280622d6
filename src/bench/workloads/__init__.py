"""What gets timed: epochs of a loader, or reads or writes of a store. `base` has the contract."""

"""Search a sweep's grid for the fastest settings that keep to the user's limits."""

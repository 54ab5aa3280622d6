"""`direct` against each peer and against the host's limit, in interleaved rounds."""

import statistics
import sys
from collections import defaultdict

from harness import measure, ratio

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5


def name_of(result):
    config, conditions = result["config"], result["conditions"]
    store = "gzip" if config["store"].get("compressor") == "gzip" else conditions["store"]
    return f"{result['loader']} {store} {conditions['page_cache']}"


def one_round():
    """By name, each setting's rate."""
    rates = defaultdict(list)
    for result in measure("sweep=ceiling"):
        rates[name_of(result)].append(result["metrics"]["samples_per_sec"])
    rates["memory-copy limit"] = [result["metrics"]["copy_limit_samples_per_sec"]]
    print({name: list(map(round, values)) for name, values in rates.items()}, file=sys.stderr, flush=True)
    return rates


def main():
    rounds = [one_round() for _ in range(ROUNDS)]

    def best(name):
        """The rounds' rates at the setting whose median is highest."""
        return max(zip(*(rates[name] for rates in rounds), strict=True), key=statistics.median)

    for ours, theirs, target in [
        ("direct h5ad warm", "cellstream cellstream warm", 2.5),
        ("direct h5ad warm", "annbatch zarr_shuffled warm", 5),
        ("direct h5ad_compact warm", "cellstream cellstream warm", 3),
        ("direct h5ad_compact warm", "memory-copy limit", 0.7),
        ("direct zarr_shuffled warm", "annbatch zarr_shuffled warm", 1.7),
        ("direct zarr_shuffled cold", "annbatch zarr_shuffled cold", 1.2),
        ("direct gzip warm", "scdataset gzip warm", 2.5),
    ]:
        print(
            f"{ours:<27}{statistics.median(best(ours)):>11,.0f}  {theirs:<29}{statistics.median(best(theirs)):>11,.0f}"
            f"  {ratio(best(ours), best(theirs))}  target {target}"
        )


if __name__ == "__main__":
    main()

"""`direct` on 200,000 and on 2,000,000 rows, in turns, after the first epoch of each, which maps the pages."""

import statistics
import sys

from harness import measure

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
DATA = ["dataset=tahoe_like", "dataset.n_obs=200000,2000000", "dataset.nnz_per_row=300"]
WINDOW = ["workload.warmup_seconds=60", "max_seconds=4"]  # A warm-up ends with the first epoch at the latest.


def main():
    rounds = [measure("loader=direct", *DATA, *WINDOW, "batch_size=4096", "repeats=1", "-m") for _ in range(ROUNDS)]
    small, large = ([results[size]["metrics"]["samples_per_sec"] for results in rounds] for size in (0, 1))
    ratios = [b / a for a, b in zip(small, large, strict=True)]
    print(
        f"{statistics.median(small):,.0f} and {statistics.median(large):,.0f} samples/s, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"at most {max(results[1]['metrics']['peak_memory_mb'] for results in rounds):,.0f} MB"
    )


if __name__ == "__main__":
    main()

"""`direct` on 200,000 and on 2,000,000 rows, in turns, after the first epoch of each, which maps the pages."""

import statistics
import sys

from harness import measure, rate_of, ratio

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
DATA = ["dataset=tahoe_like", "dataset.n_obs=200000,2000000", "dataset.nnz_per_row=300"]
WINDOW = ["workload.warmup_seconds=60", "max_seconds=3"]  # A warm-up ends with the first epoch at the latest.


def main():
    command = ["loader=direct", "loader.block_size=null,1", *DATA, *WINDOW, "batch_size=4096", "repeats=1", "-m"]
    cases = list(zip(*(measure(*command) for _ in range(ROUNDS)), strict=True))
    for small, large in cases[:2], cases[2:]:
        rates = [list(map(rate_of, results)) for results in (small, large)]
        blocks = [results[0]["conditions"]["loader_settings"]["block_size"] for results in (small, large)]
        print(
            f"Blocks of {blocks[0]} and {blocks[1]}: {statistics.median(rates[0]):,.0f} and "
            f"{statistics.median(rates[1]):,.0f} samples/s, ratio {ratio(rates[1], rates[0])}, "
            f"at most {max(result['metrics']['peak_memory_mb'] for result in large):,.0f} MB"
        )


if __name__ == "__main__":
    main()

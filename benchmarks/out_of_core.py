"""`direct` against each peer and against the disk's limit, out of core, in interleaved rounds."""

import statistics
import sys

from harness import best_settings, measure, rate_of, ratio

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
VALUES = 200_000 * 1400


def main():
    best = best_settings([measure("sweep=out_of_core") for _ in range(ROUNDS)], least_mixing=0.95)
    rates = {name: list(map(rate_of, results)) for name, results in best.items()}
    for name, results in best.items():
        metrics = [result["metrics"] for result in results]
        median = {key: statistics.median(own.get(key, -1) for own in metrics) for key in metrics[0]}
        print(
            f"{name:<25}{median['samples_per_sec']:>9,.0f}  mixing {median['mixing']:.3f}  "
            f"repeat {median.get('epoch_repeat', -1):.3f}  read {median['bytes_read_per_byte']:.2f}x  "
            f"{median['peak_memory_mb']:,.0f} MB  {1e6 * median['store_size_mb'] / VALUES:.2f} bytes a value  "
            f"{ {result['conditions']['page_cache'] for result in results} }  "
            f"{results[0]['conditions']['loader_settings']}"
        )
    limits = [result["metrics"]["disk_limit_samples_per_sec"] for result in best["direct h5ad"]]
    print(f"direct h5ad / the disk's limit of {statistics.median(limits):,.0f}: {ratio(rates['direct h5ad'], limits)}")
    for ours in ("direct h5ad", "direct zarr_compact"):
        for theirs in rates:
            if not theirs.startswith("direct"):
                print(f"{ours} / {theirs}: {ratio(rates[ours], rates[theirs])}")


if __name__ == "__main__":
    main()

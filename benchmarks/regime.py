"""Is `page_cache=out_of_core` true? Its rate on a sample, beside the rate on a large store that was just evicted.

The large stores take 39 GB. Write them first, with the command that this script prints, and remove them afterwards.
"""

import statistics
import sys

from harness import measure, rate_of, ratio

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
LARGE = "dataset.n_obs=2300000"
# For each loader, its settings, and as many rows as it delivers from the large store before a tenth of that is cached.
LOADERS = {
    "direct": (["loader=direct", "loader.direct_io=true", "loader.in_memory=false"], 1_000_000),
    "annbatch": (["loader=annbatch"], 131_072),
    "scdataset": (["loader=scdataset", "loader.num_workers=0"], 49_152),
    "cellstream": (["loader=cellstream", "batch_size=64"], 1024),
}


def one_pair(loader):
    settings, n_samples = LOADERS[loader]
    common = ["dataset=tahoe_like", "repeats=1", *settings]
    [sample] = measure(*common, "page_cache=out_of_core", "max_seconds=6", "-m")
    [large] = measure(*common, LARGE, "page_cache=cold", f"n_samples={n_samples}", "workload.warmup_seconds=0", "-m")
    assert sample["conditions"]["page_cache"] == "out_of_core"
    cached = 0 if loader == "direct" else large["metrics"]["disk_read_mb"] / large["metrics"]["store_size_mb"]
    return rate_of(sample), rate_of(large), cached


def main():
    print(f"Needs: bench prepare dataset=tahoe_like {LARGE} loader=annbatch,cellstream -m", file=sys.stderr)
    for loader in sys.argv[2:] or LOADERS:
        sample, large, cached = zip(*(one_pair(loader) for _ in range(ROUNDS)), strict=True)
        print(
            f"{loader:<12}{statistics.median(sample):>9,.0f}{statistics.median(large):>9,.0f}  {ratio(sample, large)}  "
            f"at most {max(cached):.1%} of the large store was cached",
            flush=True,
        )


if __name__ == "__main__":
    main()

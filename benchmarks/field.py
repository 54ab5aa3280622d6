"""The table of docs/benchmarks.md, from the folders of a warm and a cold shootout."""

import sys

import pandas as pd

from bench import load_results
from bench.io.disk import human_size
from bench.report.formatting import duration, short


def speed(row, wanted):
    if row.status != "ok":
        return row.status
    reached = "" if row.page_cache_reached == wanted else f", {row.page_cache_reached}"
    low, high = short(row.samples_per_sec_low), short(row.samples_per_sec_high)
    return f"{short(row.samples_per_sec)} ({low}-{high}{reached})"


def main(*folders):
    warm, cold = (load_results(folder).set_index("loader") for folder in folders)
    print("| loader | store | layout | warm | cold | mixing | memory | store size | conversion |")
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    for name, row in warm.sort_values("samples_per_sec", ascending=False).iterrows():
        cells = [f"`{name}`", f"`{row.store}`", "", speed(row, "warm"), speed(cold.loc[name], "cold"), "", "", "", ""]
        if row.status == "ok":
            converting = "none" if pd.isna(row.conversion_seconds) else duration(row.conversion_seconds)
            sizes = (human_size(1e6 * size) for size in (row.peak_memory_mb, row.store_size_mb))
            cells[2], cells[5:] = row.layout, [f"{row.mixing:.2f}", *sizes, converting]
        print(f"| {' | '.join(cells)} |")
    for name, reason in pd.concat([warm.reason, cold.reason]).dropna().drop_duplicates().items():
        print(f"\n`{name}`: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`direct` against annbatch from a local S3 server that answers each request 30 ms late. Needs SeaweedFS's `weed`.

Both may make 64 requests at once, unless ZARR_ASYNC__CONCURRENCY gives annbatch another number.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from harness import best_settings, measure, rate_of, ratio

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.proxy import proxy_to
from support.s3 import running_s3

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 3


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        running_s3(Path(folder), volume_mb=1024) as (environment, _),
        proxy_to(environment["AWS_ENDPOINT_URL"], delay_seconds=0.03) as proxy,
    ):
        os.environ.update(environment, AWS_ENDPOINT_URL=proxy.endpoint, AWS_EC2_METADATA_DISABLED="true")
        best = best_settings([measure("sweep=bucket") for _ in range(ROUNDS)], least_mixing=0.95)
    rates = {name: list(map(rate_of, results)) for name, results in best.items()}
    for name, results in best.items():
        opening = statistics.median(result["metrics"]["open_seconds"] for result in results)
        print(f"{name:<25}{statistics.median(rates[name]):>9,.0f}  opens in {opening:.1f} s  {results[0]['varied']}")
    for store in ("zarr_shuffled", "zarr_compact"):
        print(f"direct / annbatch on {store}: {ratio(rates[f'direct {store}'], rates[f'annbatch {store}'])}")


if __name__ == "__main__":
    main()

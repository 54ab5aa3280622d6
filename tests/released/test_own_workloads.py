"""A workload that a user wrote for release 0.1.0, with `as_loader`, still times its store and no loader."""

from pathlib import Path

from support import QUICK

SCAN = """
from contextlib import contextmanager
from dataclasses import dataclass

@dataclass(frozen=True)
class Scan:
    warmup_seconds: float = 0
    model = None
    reads_store = True

    def as_loader(self, data):
        return Scanner(data)

class Scanner:
    requires = ()

    def __init__(self, data):
        self.data, self.formats = data, (data.store.format,)

    @contextmanager
    def open(self, stored, request):
        (request.artifacts / "metrics.json").write_text('{"scanned": 1}')
        with self.data.store.reader(stored) as read:
            yield lambda epoch: [read(0, stored.shape[0])]
"""


def test_it_is_measured_in_place_of_the_default_loader(bench):
    Path("mine/workload").mkdir(parents=True)
    Path("mine/workload/scan.yaml").write_text("_target_: scan.Scan")
    Path("mine/scan.py").write_text(SCAN)
    [result] = bench("--config-dir", "mine", "workload=scan", *QUICK).all_ok(1)
    assert (result["loader"], result["conditions"]["store"], result["metrics"]["scanned"]) == ("scan", "h5ad", 1)
    assert "mb_per_sec" in result["metrics"]

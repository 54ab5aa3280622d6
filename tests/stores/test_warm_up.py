"""A conversion's time is scaled to a whole atlas, so it must leave out what only the first one needs."""

from bench.datasets.generated import Generated
from bench.direct import bulk
from bench.stores.prepare import Data
from bench.stores.zarr_compact import ZarrCompact


def test_compiling_the_readers_is_not_part_of_a_conversions_time(cache, clock, monkeypatch):
    read_buffers, calls = bulk.read_buffers, []

    def slow_at_first(*arguments):
        clock.sleep(1 if calls else 500)
        calls.append(arguments)
        return read_buffers(*arguments)

    monkeypatch.setattr(bulk, "read_buffers", slow_at_first)
    data = Data(Generated(300, 40, 5, 1), ZarrCompact(), cache)
    assert data.prepare().conversion_seconds == 1
    data.prepare()
    assert len(calls) == 2

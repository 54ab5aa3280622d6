"""A position that a release saved resumes with the same batches."""

import pytest

from bench.direct import DirectLoader, InputError
from released import V1, V3, digest_of, loaders_of_v3, read_json, rows_of, unpack


@pytest.mark.parametrize("name", read_json(V3 / "states.json"))
def test_blocks_that_follow_chunks_and_own_batches_resume(name):
    saved, loader = read_json(V3 / "states.json")[name], loaders_of_v3()[name]
    loader.load_state_dict(saved["state"])
    added = {"version": 2} | ({"counts_csc_rows": True} if "csc" in name else {})
    assert loader.state_dict() == saved["state"] | added
    assert (digest_of(loader), digest_of(loader)) == (saved["rest_of_epoch"], saved["next_epoch"])


def test_a_state_from_a_later_release_asks_for_an_upgrade():
    loader = loaders_of_v3()["listed_batches"]
    with pytest.raises(InputError, match="Upgrade"):
        loader.load_state_dict(loader.state_dict() | {"version": 99})


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_saved_position_resumes_with_the_same_rows(world_size):
    unpack(V1 / "data.tar.gz")
    checkpoints = [saved for saved in read_json(V1 / "direct-states.json") if len(saved["ranks"]) == world_size]
    assert checkpoints
    for saved in checkpoints:
        for rank, released in enumerate(saved["ranks"]):
            loader = DirectLoader(**saved["arguments"], rank=rank)
            loader.load_state_dict(saved["state"])
            assert {"rest_of_epoch": rows_of(loader), "next_epoch": rows_of(loader)} == released

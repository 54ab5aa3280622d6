"""When two results are of the same case, also if an earlier release saved one of them."""

import json
from pathlib import Path

import pytest

from bench.results.claims import needs_of
from bench.results.folder import CaseFolder, read_all
from bench.results.identity import Identity
from released import V1, read_json
from support.results import made_up, saved


def upgraded(**changes):
    Path("old").mkdir()
    Path("old/result.json").write_text(json.dumps(read_json(V1 / "campaign/0/result.json") | changes))
    return CaseFolder(Path("old")).read()


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"timeout_seconds": 1}, {"resume", "rank", "pool"}),
        ({"repeats": 7}, {"rank", "pool"}),
        ({"hardware.partition": "other"}, {"resume", "rank"}),
        ({"loader.block_size": 999}, {"rank"}),
        ({"batch_size": 999}, set()),
    ],
)
def test_each_purpose_overlooks_its_own_settings(change, same):
    one, other = (
        {"resume": own.to_resume(notes=()), "rank": own.to_rank(), "pool": own.to_pool()}
        for own in map(Identity.of, [made_up([1]), made_up([1], varied=change)])
    )
    assert {purpose for purpose in one if one[purpose] == other[purpose]} == same


@pytest.mark.parametrize("setting", ["dataset.genes", "dataset.gene_key", "dataset.metadata"])
def test_a_setting_that_datasets_have_gained_changes_the_key_only_if_it_is_set(setting):
    saved_without, unset, given = (
        Identity.of(made_up([1], varied=varied)).to_resume(notes=()) for varied in ({}, {setting: None}, {setting: "a"})
    )
    assert saved_without == unset != given


def test_a_saved_case_with_fewer_cpus_keeps_its_key_and_knows_its_point():
    result = upgraded(key="abc-cpus2-seed1")
    assert (result.key, result.point) == ("abc-cpus2-seed1", "abc")


def test_the_earliest_results_have_what_a_search_and_an_answer_need():
    result = upgraded()
    assert needs_of(result).busy_cpus >= 1
    assert (result.dataset.can_grow, result.versions_are_exact) == (True, False)


def test_a_model_that_got_sparse_batches_by_default_is_not_ranked_with_those_that_get_dense_ones():
    old = read_json(V1 / "campaign/0/result.json")
    old["config"]["workload"]["model"], old["conditions"]["layout"] = "mlp", "sparse"
    assert Identity.of(upgraded(**old)).conditions["output"] == "native"


def test_a_result_without_its_content_is_comparable_with_a_later_one_of_the_same_files():
    old, new = made_up([1]), made_up([1])
    new.dataset.content = "what the files hold"
    assert len({Identity.of(result).to_rank() for result in read_all(saved("out", [old, new])).values()}) == 1

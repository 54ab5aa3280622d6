"""Programs that import from a release keep working. Additions are allowed."""

import dataclasses
import importlib

import pytest
from hydra.utils import get_object

from bench import load_results
from bench.direct import DirectLoader
from released import V1, parameters_of, read_json, rows_of, unpack


def assert_takes(function, released):
    """Every call that the released signature took means the same today."""
    today = parameters_of(function)
    for name, kind in released.items():  # One that was required may have gained a default.
        assert kind in (today[name], today[name].partition(" = ")[0]), function
    positional = [name for name, kind in released.items() if not kind.startswith(("KEYWORD_ONLY", "VAR_KEYWORD"))]
    assert list(today)[: len(positional)] == positional, function
    required = [name for name, kind in today.items() if " = " not in kind and not kind.startswith("VAR_")]
    assert {*required} <= {*released}, function


def assert_matches(thing, released):
    if released.get("is_exception"):
        assert issubclass(thing, Exception)
    else:
        assert_takes(thing, released["parameters"])
    if "fields" in released:
        assert {field.name for field in dataclasses.fields(thing)} >= {*released["fields"]}, thing
    for name, parameters in released.get("members", {}).items():
        assert hasattr(thing, name), (thing, name)
        if parameters:
            assert_takes(getattr(thing, name), parameters)


def test_each_exported_name_keeps_its_signature_and_members():
    for path, exports in read_json(V1 / "interface.json")["exports"].items():
        module = importlib.import_module(path)
        assert {*module.__all__} >= {*exports}
        for name, released in exports.items():
            assert_matches(getattr(module, name), released)


def test_each_target_keeps_its_path_and_fields():
    for path, released in read_json(V1 / "interface.json")["targets"].items():
        assert_matches(get_object(path), released)


def test_the_table_of_results_keeps_its_columns():
    assert {*load_results(V1 / "campaign").columns} >= {*read_json(V1 / "interface.json")["result_columns"]}


def test_the_direct_loader_keeps_its_attributes():
    unpack(V1 / "data.tar.gz")
    loader = DirectLoader("data/generated-*/*.h5ad")
    assert {*dir(loader)} >= {*read_json(V1 / "interface.json")["direct_loader_attributes"]}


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

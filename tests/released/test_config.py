"""A release's config groups, options, keys and defaults are still there. Additions are allowed."""

import json
from itertools import zip_longest

import pytest
import yaml

from released import V1, read_json
from support import ROOT, counts, write

pytestmark = pytest.mark.slow

# Planning for these would open the source itself, so their keys are only composed.
_ONLY_COMPOSED = ("lamin", "tahoe100m", "tiledb")
# In place of the default, where there is none, or it needs a GPU or much disk.
_GIVEN = {
    "dataset.path": "a.h5ad",
    "dataset.instance": "me/atlas",
    "dataset.x_uri": "x",
    "dataset.y_uri": "y",
    "dataset.n_obs": 40,
    "dataset.shape": [40, 4, 2],
    "hardware.device": "cpu",
    "dry_run": True,
}


def released_config():
    config = read_json(V1 / "interface.json")["config"]
    config["top"]["repeats"] = None  # As the changelog says.
    return config


def selections():
    """As few commands as choose every option once: each takes the next option of every group."""
    groups = released_config()["groups"]
    for names in zip_longest(*groups.values()):
        chosen = {group: name for group, name in zip(groups, names, strict=True) if name}
        yield pytest.param(chosen, id="-".join(chosen.values()))


def dotted(config, prefix=""):
    flat = {}
    for key, value in config.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def overrides(settings):
    return [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in settings.items()]


def assert_has(config, settings):
    today = dotted(config)
    assert {key: today.get(key, "is gone") for key in settings} == settings


def shown(bench, *arguments):
    outcome = bench(*arguments, "--cfg", "job")
    assert outcome.status == 0, outcome.err
    return yaml.safe_load(outcome.out)


@pytest.mark.parametrize("chosen", list(selections()))
def test_each_option_keeps_its_defaults_and_takes_each_key_as_an_override(chosen, bench):
    released = released_config()
    sections = {group: released["groups"][group][name] for group, name in chosen.items()}
    defaults = dotted(released["top"] | released["default_options"] | sections)
    options = [f"{group}={name}" for group, name in chosen.items()]
    assert_has(shown(bench, *options), defaults)

    settings = {key: _GIVEN.get(key, value) for key, value in defaults.items() if not key.endswith("_target_")}
    if chosen.get("dataset") == "files":
        write("a.h5ad", counts())
    elif chosen.get("dataset") == "images":
        settings["dataset.path"] = None
    elif chosen.get("dataset") in _ONLY_COMPOSED:
        source = {key: settings.pop(key) for key in list(settings) if key.startswith("dataset.")}
        assert_has(shown(bench, options.pop(0), *overrides(source)), source)
        options.append("dataset=tiny")
    outcome = bench(*options, *overrides(settings))
    assert (outcome.status, outcome.results) == (0, []), outcome.err


@pytest.mark.parametrize("key", ["gone", "loader.gone", "hardware.gone", "mlflow.gone"])
def test_a_dry_run_would_refuse_a_key_that_was_dropped(key, bench):
    """Or the test above would prove nothing."""
    assert bench("dataset=tiny", "dry_run=true", f"{key}=1").refused("gone")


def test_each_sweep_keeps_its_grids():
    for name, released in released_config()["sweeps"].items():
        today = yaml.safe_load((ROOT / "conf" / "sweep" / f"{name}.yaml").read_text())
        assert today.get("common") == released.get("common"), name
        assert [grid for grid in released["grids"] if grid not in today["grids"]] == [], name


def test_a_search_keeps_its_defaults_and_takes_each_key_as_an_override(bench):
    released = released_config()["tune"]
    assert_has(yaml.safe_load((ROOT / "conf" / "tune.yaml").read_text()), released)
    outcome = bench("tune", "dataset=tiny", "loader=memory", "dry_run=true", *overrides(dotted(released, "tune.")))
    assert outcome.status == 0, outcome.err

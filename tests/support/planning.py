"""Plan cases without running a command."""

from pathlib import Path

from bench.campaign.cases import plan_cases
from bench.campaign.composer import open_composer, searching
from bench.campaign.expand import expand


def planned(*arguments, config_dir=None):
    with searching(config_dir=config_dir and Path(config_dir).absolute()), open_composer() as composer:
        return plan_cases(composer, expand(composer, arguments))

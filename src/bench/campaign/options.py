"""Hydra's own command-line options."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bench.campaign.composer import Composer
from bench.contracts import InputError
from bench.redact import redact


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    """Hydra's own parser refuses `-m` between two overrides."""
    parser = argparse.ArgumentParser(prog="bench", add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-cn", "--config-name", default="config", type=lambda name: name.removesuffix(".yaml"))
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"],
    )
    try:
        options, unknown = parser.parse_known_intermixed_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(f"{error}. See `bench --help`.") from None
    if unknown:
        raise InputError(f"There is no option {unknown[0]}. Settings are written key=value: see `bench --help`.")
    return options


def show_config(composer: Composer, overrides: Sequence[str], options: argparse.Namespace) -> None:
    shown_overrides = [
        override
        if override.startswith(("+", "~", "hydra")) or composer.options(override.partition("=")[0])
        else f"++{override}"
        for override in redact(overrides)
    ]
    if options.info:
        composer.hydra.show_info(options.info, composer.config_name, shown_overrides)
    else:
        composer.hydra.show_cfg(composer.config_name, shown_overrides, options.cfg, options.package, options.resolve)

"""`bench cache`: list or remove generated datasets and converted stores."""

import argparse
from collections.abc import Sequence

from bench.cells.errors import InputError, suggest
from bench.system.console import show
from bench.system.disk import human_size
from bench.writers.cache import Cache, Entry


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bench cache", description="List or remove generated data and converted stores."
    )
    parser.add_argument("action", nargs="?", choices=["list", "remove"], default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="what to remove, as the list names it")
    parser.add_argument("--all", action="store_true", help="remove every entry")
    parser.add_argument("--data-dir", help="default: BENCH_DATA_DIR, or else the user's cache folder")
    options = parser.parse_intermixed_args(arguments)

    cache = Cache.at(options.data_dir)
    entries = {entry.name: entry for entry in cache.entries()}
    if options.action == "list":
        for entry in entries.values():
            show(f"{entry.name:<40}{human_size(_own_bytes(entry, cache)):>10}  {entry.description}")
        total = human_size(sum(_own_bytes(entry, cache) for entry in entries.values()))
        hint = " To remove some: bench cache remove NAME... (or --all)" if entries else ""
        show(f"{total} in {cache.root}.{hint}")
        return 0

    if not options.names and not options.all:
        raise InputError("Name what to remove, as `bench cache` lists it, or give --all.")
    for name in options.names:
        if name not in entries:
            raise InputError(f"There is no {name} in {cache.root}. {suggest(name, entries)}")
    for name in options.names or entries:
        cache.remove(entries[name])
        show(f"Removed {name} ({human_size(_own_bytes(entries[name], cache))})")
    return 0


def _own_bytes(entry: Entry, cache: Cache) -> int:
    """A store at the user's `store.path` is only linked from the data folder, and stays when the link is removed."""
    return entry.size_bytes if all(path.is_relative_to(cache.root) for path in entry.paths) else 0

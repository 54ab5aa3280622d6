"""Connect to LaminDB and find collections in it. lamindb is imported only when it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.cells.errors import InputError, one_line

_MOST_KEYS_SUGGESTED = 20


@contextmanager
def connected(instance: str) -> Iterator[Any]:
    """Yield the lamindb module, connected and quiet. Any error becomes an `InputError` that names the instance."""
    try:
        import lamindb
    except ImportError:
        raise InputError("LaminDB is not installed. It is the extra `lamin`: pip install lamindb") from None
    try:
        lamindb.settings.verbosity = "error"
        lamindb.connect(instance)
        yield lamindb
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"LaminDB failed on {instance} ({one_line(error)}). Check it with: lamin connect {instance}"
        ) from None


def find_collection(instance: str, key: str | None, uid: str | None) -> Any:
    """The latest version of the collection with this key, or the newest collection whose uid starts with `uid`."""
    if (key is None) == (uid is None):
        raise InputError("Name the collection with either dataset.key or dataset.uid.")
    with connected(instance) as ln:
        found = ln.Collection.filter(key=key, is_latest=True) if key else ln.Collection.filter(uid__startswith=uid)
        if not found.exists():
            some_keys = ln.Collection.filter().values_list("key", flat=True)[:_MOST_KEYS_SUGGESTED]
            keys = ", ".join(sorted(set(some_keys))) or "none"
            raise InputError(f"{instance} has no collection {key or uid}. It has: {keys}.")
        return found.order_by("-created_at").first()

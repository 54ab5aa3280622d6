"""A process and its descendants."""

from contextlib import suppress
from pathlib import Path

import psutil

# To find children, psutil reads the entry of every process on the host, which takes milliseconds.
# Most Linux kernels list them directly.
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and all its descendants. The list is empty if it has ended."""
    try:
        root = psutil.Process(pid)
        if not _KERNEL_LISTS_CHILDREN:
            return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []
    tree = [root]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                for child in (thread / "children").read_text().split():
                    tree += process_tree(int(child))
    return tree

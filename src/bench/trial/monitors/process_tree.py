"""A process and its descendants."""

from contextlib import suppress
from pathlib import Path

import psutil

# psutil reads the entry of every process on the host, which takes milliseconds. Most Linux kernels just tell.
_KERNEL_TELLS = Path("/proc/thread-self/children").exists()


def process_tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        if not _KERNEL_TELLS:
            return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []
    tree = [root]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                tree += [own for child in (thread / "children").read_text().split() for own in process_tree(int(child))]
    return tree

"""Leave the tests nothing but loopback. Deep Lake and LaminDB call home, whatever they are told."""

import fcntl
import os
import socket
import struct
import sys

_SIOCSIFFLAGS, _UP = 0x8914, 1


def _isolate():
    """Move this process to a network namespace of its own, before it has threads. Returns whether that was allowed."""
    if sys.platform != "linux" or os.geteuid() != 0 or sys.version_info < (3, 12):
        return False
    try:
        os.unshare(os.CLONE_NEWNET)
    except OSError:
        return False
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _UP))
    return True


ISOLATED = _isolate()

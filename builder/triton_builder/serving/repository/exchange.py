"""Swaps two folders atomically, where the system supports it."""

import ctypes
import errno
import os
from pathlib import Path

AT_FDCWD = -100
SWAP = 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP


def exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically. Returns False and changes nothing if the file system cannot, as on NFS."""
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), SWAP)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(bytes(first), bytes(second), SWAP)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(second))
    return not failed

"""What befalls files: damage, a full disk and a lack of permission."""

import ctypes
import os
import resource
import stat
import sys
from contextlib import contextmanager

import pytest

_CAPABILITY_VERSION = 0x20080522
_DAC_OVERRIDE = 1 << 1  # the capability by which root may write to any file


def _change_one_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


_CHANGES = {
    "zeroed": lambda content: bytes(len(content)),
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "one bit changed": _change_one_bit,
}
DAMAGES = (*_CHANGES, "removed")


def damage(path, kind):
    """Damage a file, and leave its time of modification as it was."""
    if kind == "removed":
        path.unlink()
        return
    status = path.stat()
    path.write_bytes(_CHANGES[kind](path.read_bytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def damaged(path, kind):
    content = path.read_bytes()
    damage(path, kind)
    try:
        yield
    finally:
        path.write_bytes(content)


@contextmanager
def room_for(size):
    """No file can grow beyond `size` bytes. That holds for the writes of C libraries too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def _obeying_permissions():
    if os.geteuid():
        yield
        return
    if sys.platform != "linux":
        pytest.skip("root may write to any file")
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()  # of which the first is the effective one
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~_DAC_OVERRIDE
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)


@contextmanager
def read_only(folder):
    """As after `chmod -R a-w`, also for root."""
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*")) if not path.is_symlink()}
    for path, mode in modes.items():
        path.chmod(mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    try:
        with _obeying_permissions():
            with pytest.raises(PermissionError):
                (folder / "new").touch()
            yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)

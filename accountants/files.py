"""Writing a file so that it survives a crash, and reading one that may be of any size.

A save writes a *draft*, a temporary file in the target's folder, and then renames it to the target.
"""

import contextlib
import os
import re
import select
import shutil
import socket
import stat
import sys
import time
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

POSIX = sys.platform != "win32"
if POSIX:
    import fcntl

# A draft's name says which host wrote it, since a lock shows reliably only on that host.
_HOST = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_DRAFT = re.compile(r"\.dpgrad-(?:(?P<host>[0-9a-f]{8})-)?[0-9a-f]{32}\.tmp")  # dpgrad 0.1 names no host
_ABANDONED_SECONDS = 3600  # A draft that nothing has written to for this long is of a killed save.
_PIPE_SECONDS = 2  # How long to wait for a pipe's writer.


def write_atomically(path: str | os.PathLike[str], write: Callable[[IO[bytes]], object]) -> None:
    """Replace the file at `path` by what `write` writes, and clear the drafts that killed saves left beside it."""
    target = Path(os.path.realpath(path))
    clear_drafts(target.parent)  # First, since they may be what fills the disk.
    replace_file(target, write)


def replace_file(target: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Have `write` fill a draft, and put that in `target`'s place. After a crash, one of the two is there whole."""
    draft, file = _open_draft(target)
    try:
        with file:
            _copy_permissions(target, draft)
            write(file)
            file.flush()
            os.fsync(file.fileno())
            if not POSIX:
                file.close()  # Windows cannot rename an open file. Elsewhere, closing would give up the lock too soon.
            os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def clear_drafts(folder: Path) -> None:
    """Remove the drafts in `folder` whose saves were killed. One that cannot be removed is no reason to stop."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        match = _DRAFT.fullmatch(name)
        if match is None:
            continue
        draft = folder / name
        with contextlib.suppress(OSError):
            if draft.is_file():
                _remove_if_abandoned(draft, from_this_host=match["host"] == _HOST)


def read_start(path: str | os.PathLike[str], size: int) -> bytes:
    """Return at most `size` bytes of a file, a device or a pipe. A pipe that nothing writes to is empty."""
    if not stat.S_ISFIFO(os.stat(path).st_mode) or not POSIX:
        with open(path, "rb") as file:
            return file.read(size)
    # An ordinary open would wait for a writer for ever.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        select.select([pipe], [], [], _PIPE_SECONDS)
        os.set_blocking(pipe.fileno(), True)
        return pipe.read(size)


def _open_draft(target: Path) -> tuple[Path, IO[bytes]]:
    """Create a draft beside `target`. It is locked for as long as it is open, which shows that its save is running."""
    # Nobody may open the draft who could not open the file that it replaces.
    mode = 0o600 if target.exists() else 0o666
    while True:
        draft = target.parent / f".dpgrad-{_HOST}-{uuid.uuid4().hex}.tmp"
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if POSIX:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():
            return draft, file
        file.close()  # Another save cleared it in the moment before it was locked.


def _sync_folder(folder: Path) -> None:
    """Put a rename in `folder` on disk. Until then, a power cut can bring the old file back."""
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _copy_permissions(target: Path, draft: Path) -> None:
    """Give `draft` the group, owner, mode and access list of `target`, as far as this user may."""
    if not target.is_file():
        return
    old = target.stat()
    if POSIX:
        with contextlib.suppress(OSError):
            # The group first, since a user who may not change the owner may still change that.
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        shutil.copystat(target, draft)
        os.utime(draft)  # copystat also copied the old times, which could make the draft look abandoned.


def _remove_if_abandoned(draft: Path, from_this_host: bool) -> None:
    """Remove `draft` if it is this host's and not locked, or else if nothing has written to it for a long time."""
    if POSIX:
        with draft.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return  # Its save is still running.
            except OSError:
                pass  # This file system has no locks.
            else:
                if from_this_host:
                    draft.unlink()
                    return
    # Another host's lock may not show here, and dpgrad 0.1 takes none. But a running save keeps writing.
    if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
        draft.unlink()

"""Writing a file so that it survives a crash, and reading one that may be of any size."""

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

_HOST = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_DRAFT = re.compile(r"\.dpgrad-(?:(?P<host>[0-9a-f]{8})-)?[0-9a-f]{32}\.tmp")  # dpgrad 0.1 names no host
_ABANDONED_SECONDS = 3600
_PIPE_SECONDS = 2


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
    # Until the folder is on disk too, a power cut can bring the old file back. Not every system can sync one.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def clear_drafts(folder: Path) -> None:
    """Remove the drafts in `folder` whose saves were killed. One that cannot be removed is no reason to stop."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for match in filter(None, map(_DRAFT.fullmatch, names)):
        draft = folder / match[0]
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
    mode = 0o600 if target.exists() else 0o666  # Nobody may open it who could not open the file that it replaces.
    while True:
        draft = target.parent / f".dpgrad-{_HOST}-{uuid.uuid4().hex}.tmp"
        file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if POSIX:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():
            return draft, file
        file.close()  # Another save cleared it in the moment before it was locked.


def _copy_permissions(target: Path, draft: Path) -> None:
    """Give `draft` the group, owner, mode and access list of `target`, as far as this user may."""
    if not target.is_file():
        return
    old = target.stat()
    if POSIX:
        with contextlib.suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        shutil.copystat(target, draft)
        os.utime(draft)


def _remove_if_abandoned(draft: Path, from_this_host: bool) -> None:
    if POSIX:
        with draft.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                from_this_host = False
            if from_this_host:
                draft.unlink()
                return
    # Another host's lock may not show here, and dpgrad 0.1 takes none. But a running save keeps writing.
    if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
        draft.unlink()

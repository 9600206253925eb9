"""Checking the zip archive that `torch.save` writes, whose checksums `torch.load` ignores. This imports no torch."""

import os
import zipfile
from typing import IO

from dpgrad.errors import InvalidArgumentError

#: The most that `dpgrad report` reads of a checkpoint besides its tensors. Safe unpickling is slow.
MAX_PICKLE_BYTES = 64 << 20
_MAX_EXPANSION = 10  # torch compresses nothing, but another tool may have packed the archive again.
_CHUNK_BYTES = 1 << 20
_FOLDER_FLAG = 0x10


def check_archive(file: IO[bytes], name: object, *, limit_pickle: bool = False) -> None:
    """Raise unless `file` is a whole archive of torch's. Sizes are checked first, so an oversized one fails at once."""
    start = file.tell()
    try:
        size = file.seek(0, os.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            _check_sizes(entries, size, name, limit_pickle)
            # torch.serialization.set_crc32_options(False) leaves every checksum at 0.
            if any(entry.CRC for entry in entries):
                for entry in entries:
                    _check_entry(archive, entry)
    except InvalidArgumentError:
        raise
    except Exception as error:  # zipfile raises many unrelated types for a damaged file
        raise InvalidArgumentError(
            f"{name} is truncated, damaged or not a dpgrad checkpoint ({error!s:.100}). Use another copy of it."
        ) from error
    file.seek(start)


def _check_sizes(entries: list[zipfile.ZipInfo], size: int, name: object, limit_pickle: bool) -> None:
    if not any(entry.filename.endswith("/data.pkl") for entry in entries):
        raise zipfile.BadZipFile("it has no data.pkl")
    limit = f"{MAX_PICKLE_BYTES >> 20} MiB"
    besides_tensors = sum(entry.file_size for entry in entries if entry.filename.split("/")[1:-1] != ["data"])
    if limit_pickle and besides_tensors > MAX_PICKLE_BYTES:
        raise InvalidArgumentError(
            f"{name} is too large: the limit is {limit} besides its tensors. If you trust it, load it with "
            "engine.load_checkpoint, and report on the file that engine.ledger.save writes."
        )
    if sum(entry.file_size for entry in entries) > max(_MAX_EXPANSION * size, MAX_PICKLE_BYTES):
        raise InvalidArgumentError(
            f"{name} is damaged or too large: it would unpack to more than the limit, which is {limit} or "
            f"{_MAX_EXPANSION} times its own size. Use the file as torch.save wrote it."
        )


def _check_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    # torch's reader trusts these fields, which no checksum covers. For a "folder" it returns whatever was in memory.
    stored_whole = entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size
    marked_as_folder = entry.external_attr & _FOLDER_FLAG and entry.file_size
    if marked_as_folder or not (stored_whole or entry.compress_type == zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"bad header of {entry.filename}")
    with archive.open(entry) as contents:
        try:
            while contents.read(_CHUNK_BYTES):
                pass
        except zipfile.BadZipFile:
            raise zipfile.BadZipFile(f"bad checksum of {entry.filename}") from None

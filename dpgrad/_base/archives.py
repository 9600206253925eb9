"""Checking that a checkpoint is not damaged or oversized, before it is loaded.

`torch.save` writes a zip archive with checksums, but `torch.load` ignores them. This module does not import torch, so
that the command line can reject a bad file without it.
"""

import os
import zipfile
from typing import IO

from dpgrad.errors import InvalidArgumentError

#: The most bytes that `dpgrad report` reads of a checkpoint besides its tensors, because safe unpickling is slow.
MAX_PICKLE_BYTES = 64 << 20
# How many times its own size an archive may unpack to. torch compresses nothing, but another tool may have repacked it.
_MAX_EXPANSION = 10
_CHUNK_BYTES = 1 << 20
_FOLDER_FLAG = 0x10  # The MS-DOS directory bit in an entry's external attributes.


def check_archive(file: IO[bytes], name: object, *, limit_pickle: bool = False) -> None:
    """Raise `InvalidArgumentError` unless `file` is an intact archive as `torch.save` writes it.

    Sizes are checked before anything is unpacked, so an oversized archive fails at once.

    Args:
        file: A seekable binary file. If it passes, it is left at the position where it was.
        name: What the error calls the file.
        limit_pickle: Whether to refuse more than `MAX_PICKLE_BYTES` besides the tensors.
    """
    start = file.tell()
    try:
        file_size = file.seek(0, os.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            _check_sizes(entries, file_size, name, limit_pickle)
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


def _is_tensor_data(entry: zipfile.ZipInfo) -> bool:
    """Return whether `entry` holds a storage's bytes. torch names those "<archive>/data/<key>"."""
    parts = entry.filename.split("/")
    return len(parts) == 3 and parts[1] == "data"


def _check_sizes(entries: list[zipfile.ZipInfo], file_size: int, name: object, limit_pickle: bool) -> None:
    """Raise if the archive has no pickle, or if the sizes that it declares are over the limits."""
    if not any(entry.filename.endswith("/data.pkl") for entry in entries):
        raise zipfile.BadZipFile("it has no data.pkl")
    limit = f"{MAX_PICKLE_BYTES >> 20} MiB"
    besides_tensors = sum(entry.file_size for entry in entries if not _is_tensor_data(entry))
    if limit_pickle and besides_tensors > MAX_PICKLE_BYTES:
        raise InvalidArgumentError(
            f"{name} is too large: the limit is {limit} besides its tensors. If you trust it, load it with "
            "engine.load_checkpoint, and report on the file that engine.ledger.save writes."
        )
    unpacked_size = sum(entry.file_size for entry in entries)
    if unpacked_size > max(_MAX_EXPANSION * file_size, MAX_PICKLE_BYTES):
        raise InvalidArgumentError(
            f"{name} is damaged or too large: it would unpack to more than the limit, which is {limit} or "
            f"{_MAX_EXPANSION} times its own size. Use the file as torch.save wrote it."
        )


def _check_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """Raise `BadZipFile` if an entry's header is inconsistent, or if its contents do not match its checksum."""
    # No checksum covers the header, and torch's reader trusts it. For an entry that is marked as a folder, the reader
    # returns uninitialised memory.
    stored_whole = entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    folder_with_contents = bool(entry.external_attr & _FOLDER_FLAG) and entry.file_size > 0
    if folder_with_contents or not (stored_whole or deflated):
        raise zipfile.BadZipFile(f"bad header of {entry.filename}")
    with archive.open(entry) as contents:
        try:
            # zipfile compares the checksum when it reaches the end.
            while contents.read(_CHUNK_BYTES):
                pass
        except zipfile.BadZipFile:
            raise zipfile.BadZipFile(f"bad checksum of {entry.filename}") from None

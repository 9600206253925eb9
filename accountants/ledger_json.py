"""A ledger's state as the bytes of a JSON file, and back. `ledger.py` says what the state means."""

import json
import os
from collections.abc import Mapping
from typing import Any

from dpgrad.accountants.files import read_start
from dpgrad.accountants.integrity import checksum
from dpgrad.errors import InvalidArgumentError

MAX_FILE_BYTES = 32 << 20  # The longest history that an accountant stores takes about 1 MiB.


def encode(state: Mapping[str, Any]) -> bytes:
    """Return the contents of a ledger's file: its state and a checksum, as JSON with one key on each line."""
    with_checksum = {**state, "checksum": checksum(state)}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in with_checksum.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    return text.encode("ascii")


def parse(contents: bytes) -> Any:
    """Return the JSON value in `contents`, and refuse an object that has a key twice."""
    # Given bytes, json detects byte-order marks and UTF-16, which Windows tools add.
    return json.loads(contents, object_pairs_hook=_dict_without_repeats)


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Return the contents of a ledger's file. Refuse a file that is larger than a ledger can be."""
    try:
        contents = read_start(path, MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(contents) > MAX_FILE_BYTES:
        raise InvalidArgumentError(
            f"{path} is too large for a ledger: the limit is {MAX_FILE_BYTES >> 20} MiB. "
            "Pass a file that Ledger.save wrote."
        )
    return contents


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. json would keep only the last of two histories, and so lose steps."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise InvalidArgumentError(f"The key {key!r:.60} appears twice. Restore the ledger from a copy.")
        entries[key] = value
    return entries

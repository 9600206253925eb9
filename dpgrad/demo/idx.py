"""Read Fashion-MNIST from its IDX files, which may be gzipped.

An IDX file starts with a magic number of four bytes: two zeros, a code for the type of its values, and the number of
axes. The size of each axis follows as a big-endian 32-bit integer, and then the values, which here are one byte each.
"""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpgrad.errors import InvalidArgumentError

CLASSES = 10
_IMAGE_SIZE = (28, 28)
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\x00\x00\x08"  # how the magic number starts if the values are unsigned bytes
_BLOCK_BYTES = 1 << 22
_REMEDY = "Give --data a folder with intact copies of the four Fashion-MNIST files."


class Split(NamedTuple):
    """The training set or the test set, of N examples."""

    images: NDArray[np.uint8]  # [N, 28, 28]
    labels: NDArray[np.uint8]  # [N]


def load_split(folder: Path, prefix: str) -> Split:
    """Read and check the images and labels in `folder`. `prefix` is "train", or "t10k" for the test set."""
    image_path = _find(folder, f"{prefix}-images", ndim=3)
    label_path = _find(folder, f"{prefix}-labels", ndim=1)
    images = _read(image_path, ndim=3)
    labels = _read(label_path, ndim=1)
    if images.shape[1:] != _IMAGE_SIZE:
        raise _bad_file(image_path, f"holds {images.shape[1]}x{images.shape[2]} images, and the demo needs 28x28")
    if len(images) != len(labels):
        raise _bad_file(image_path, f"holds {len(images):,} images, but {label_path.name} has {len(labels):,} labels")
    if labels.max() >= CLASSES:
        raise _bad_file(label_path, f"holds the label {labels.max()}, and the classes are 0 to {CLASSES - 1}")
    return Split(images, labels)


def _find(folder: Path, stem: str, ndim: int) -> Path:
    """Return the IDX file in `folder` whose name starts with `stem`, under any of the names that it commonly has."""
    usual_name = f"{stem}-idx{ndim}-ubyte"
    dotted_name = f"{stem}.idx{ndim}-ubyte"  # as some unpacking tools restore it
    names = [usual_name, f"{usual_name}.gz", dotted_name, f"{dotted_name}.gz"]
    try:
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise InvalidArgumentError(f"{folder} {problem}. Give --data the folder that holds the four IDX files.")
        for name in names:
            if (folder / name).is_file():
                return folder / name
    except OSError as error:
        raise _bad_file(folder, f"cannot be read ({error.strerror})") from None
    raise _bad_file(folder, f"has neither {usual_name} nor {usual_name}.gz")


def _read(path: Path, ndim: int) -> NDArray[np.uint8]:
    """Return the array of `ndim` axes in the IDX file at `path`."""
    try:
        with path.open("rb") as file:
            # Some browsers unpack a download but keep its name, so look at the content and not at the suffix.
            if not file.peek(2).startswith(_GZIP_MAGIC):
                return _parse(file, path, ndim)
            with gzip.open(file) as unpacked:
                return _parse(unpacked, path, ndim)
    except EOFError:
        raise _bad_file(path, "is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _bad_file(path, f"is corrupt ({error})") from None
    except OSError as error:
        raise _bad_file(path, f"cannot be read ({error.strerror})") from None


def _parse(stream: BufferedIOBase, path: Path, ndim: int) -> NDArray[np.uint8]:
    """Return the array in `stream`, the unpacked content of the file at `path`."""
    shape = _read_shape(stream, path, ndim)
    expected = math.prod(shape)
    if expected == 0:
        raise _bad_file(path, "holds no data")

    # Read in blocks, because a corrupt header can promise more bytes than there is memory.
    values = bytearray()
    while len(values) <= expected:
        block = stream.read(_BLOCK_BYTES)
        if not block:
            break
        values += block
    if len(values) < expected:
        raise _bad_file(path, f"is truncated: its header promises {expected:,} values, and it has {len(values):,}")
    if len(values) > expected:
        raise _bad_file(path, f"is corrupt: it goes on past the {expected:,} values that its header promises")
    return np.frombuffer(values, dtype=np.uint8).reshape(shape)


def _read_shape(stream: BufferedIOBase, path: Path, ndim: int) -> tuple[int, ...]:
    """Read and check the header at the start of `stream`, and return the size of each axis."""
    header_size = 4 + 4 * ndim
    header = stream.read(header_size)
    magic, sizes = header[:4], header[4:]
    expected_magic = _UNSIGNED_BYTES + bytes([ndim])
    if not expected_magic.startswith(magic):  # a file that ends inside a correct magic number counts as truncated
        kind = "labels" if ndim == 1 else "images"
        raise _bad_file(path, f"is not an IDX file of {kind}: it starts with {magic.hex()}, not {expected_magic.hex()}")
    if len(header) < header_size:
        raise _bad_file(path, f"is truncated: it ends after {len(header)} bytes, inside the header")
    return struct.unpack(f">{ndim}I", sizes)


def _bad_file(path: Path, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path} {problem}. {_REMEDY}")

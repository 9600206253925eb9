"""Rebuild the demo's data from the full Fashion-MNIST: python -m scripts.build_demo_subset DIR

The subset is the first 600 training images and the first 80 test images of each class, unchanged and in order.
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from dpgrad.demo.idx import CLASSES, load_split

PER_CLASS = {"train": 600, "t10k": 80}
TARGET = Path(__file__).parent.parent / "dpgrad" / "demo" / "data"


def write_idx(stem: Path, values: np.ndarray) -> None:
    """Write an IDX file of unsigned bytes. It has no time stamp, so the same values give the same file."""
    # Two zero bytes, the type (8 is an unsigned byte), the number of axes, and then the size of each.
    header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    Path(f"{stem}-idx{values.ndim}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="folder with the four IDX files")
    folder = parser.parse_args().folder
    for prefix, count in PER_CLASS.items():
        images, labels = load_split(folder, prefix)
        first_of_each_class = [np.flatnonzero(labels == label)[:count] for label in range(CLASSES)]
        kept = np.sort(np.concatenate(first_of_each_class))
        write_idx(TARGET / f"{prefix}-images", images[kept])
        write_idx(TARGET / f"{prefix}-labels", labels[kept])


if __name__ == "__main__":
    main()

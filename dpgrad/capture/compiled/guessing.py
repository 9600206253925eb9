"""Which tensors of a graph depend on no record and yet seem to have a row for each: see `capture/guesses.py`.

A proof gives such a tensor the records' own rows. If it is then used in another way, records seem to mix, and the
proof is made again without guesses.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from dpgrad.capture.compiled.graphs import argument, example_of
from dpgrad.capture.compiled.sizes import are_equal, shape_of

_EXPANDING = ("expand", "repeat", "tile", "broadcast_to", torch.broadcast_to, torch.tile)


def guessed_input(node: fx.Node, records: Any) -> fx.Node | None:
    """Return the input of a lookup or a linear layer if its first axis has the batch's size, as position ids do."""
    if node.target not in (F.embedding, F.linear) or not node.args:
        return None
    shape = shape_of(example_of(argument(node, 0)))
    least_axes = 1 if node.target is F.embedding else 2
    return argument(node, 0) if len(shape) >= least_axes and are_equal(shape[0], records) else None


def guessed_axis(node: fx.Node, records: Any) -> int | None:
    """Return the first axis that a call stretches from 1 to the batch's size, if it does nothing but broadcast."""
    if node.target not in _EXPANDING or not node.args:
        return None
    shape = shape_of(example_of(node))
    source_shape = shape_of(example_of(argument(node, 0)))
    aligned = (1,) * (len(shape) - len(source_shape)) + source_shape
    if not all(old == 1 or are_equal(old, new) for old, new in zip(aligned, shape, strict=True)):
        return None
    for axis, size in enumerate(shape):
        if aligned[axis] == 1 and are_equal(size, records):
            return axis
    return None

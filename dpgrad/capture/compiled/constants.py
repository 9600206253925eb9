"""Constants that a graph lines up with the records' rows, such as masks.

One that differs from row to row treats records by their place: see `tracing/places.py`. Only its values can show that,
and they may be others in the next call. So the graph returns each such constant, and every call reads it.
"""

from torch import Tensor, fx

from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.compiled.findings import LinedUp
from dpgrad.capture.compiled.graphs import describe, example_of, name_of
from dpgrad.capture.compiled.sizes import (
    Placed,
    are_equal,
    by_chance,
    shape_of,
)
from dpgrad.tracing.origins import Origin, origin_of
from dpgrad.tracing.places import varies_by_record
from dpgrad.tracing.storage import is_tagged
from dpgrad.tracing.tags import Rows

_FILLING = {form.format(name) for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}


def is_filling(node: fx.Node) -> bool:
    """Return whether a node makes a tensor that holds one number throughout."""
    return node.op != "placeholder" and name_of(node) in _FILLING


def lined_up_among(
    node: fx.Node, constants: dict[fx.Node, Tensor], rows: Placed, questions: list[tuple[Tensor, Rows]]
) -> list[LinedUp]:
    """Return those of a call's `constants` that may have made the tracer ask its `questions` about `rows`.

    The tracer may have asked about a tensor that the call made inside. So any axis that is as long as the rows counts.
    """
    found = []
    for constant, tensor in constants.items():
        axes = [axis for axis, size in enumerate(shape_of(example_of(constant))) if are_equal(size, rows.length)]
        asked_axes = {asked_rows.axis for asked, asked_rows in questions if asked.shape == tensor.shape}
        if len(axes) > 1 and asked_axes:
            axes = [axis for axis in axes if axis in asked_axes]
        found += [LinedUp(constant, rows.layout._replace(axis=axis)) for axis in axes]
    if not found:
        raise by_chance(node)
    return found


def must_be_read(node: fx.Node, constant: Tensor, rows: Rows) -> bool:
    """Return whether each call has to check that a constant is the same for all `rows`. Raise if it is not so now."""
    assert rows.axis is not None
    if origin_of(constant) is Origin.RANDOM or constant.stride(rows.axis) == 0:
        return False
    if is_tagged(constant) or varies_by_record(constant, rows):
        raise NotCompiled(f"{describe(node)} uses a constant that may differ from record to record")
    return True

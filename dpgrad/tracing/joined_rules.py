"""Rules for the indices of a joined batch: a graph's gathers, scatters, self-loops and pooling.

A rule reads the index, and checks that each entry leads to a row of the entry's own record. The offsets then have no
effect on any record's result, so their doubt is dropped. A rule returns None to leave a call to the ordinary ones.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import grad_metadata_of
from dpgrad.tracing.doubts import by_place
from dpgrad.tracing.joined_rows import LARGEST_INDEX, Offsets, offsets_into, owners_of_counts
from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.places import is_by_place, varies_by_record
from dpgrad.tracing.row_matching import input_tag
from dpgrad.tracing.scope import where
from dpgrad.tracing.tags import Batch, Mixed, Rows, Tag, leading_rows, rows_with_owners

_CROSSING_REMEDY = (
    "An edge must stay within its graph, so check that each record's indices are less than its own number of rows. "
    "Records that are linked to each other, as the nodes of one large graph are, have no gradient of their own."
)


class Followed(NamedTuple):
    """The tag of a call's result, and the operands as they count for its doubt."""

    tag: Tag | None
    inputs: list[Input]
    constants: list[Constant]


class _Call(NamedTuple):
    """A call whose tagged operands all have rows of the joined `batch`."""

    operation: Operation
    batch: Batch
    inputs: list[Input]
    constants: list[Constant]
    out: Tensor

    def rows(self, tensor: object) -> Rows | None:
        """Return the rows of an operand, or None if it has none, or only a guess that names no axis."""
        tag = input_tag(self.inputs, tensor)
        return tag if isinstance(tag, Rows) and not (tag.guess and tag.axis is None) else None

    def result(self, rows: Rows | None, *cleared: Tensor) -> Followed:
        """Return `rows` for the result. The `cleared` operands have been shown to treat no record by its place."""
        inputs = []
        for given in self.inputs:
            is_cleared = any(given.tensor is tensor for tensor in cleared)
            inputs.append(with_doubt(given, None) if is_cleared and offsets_of(given.tag) else given)
        # The result gets the first doubt that it is passed. `Offsets` may be dropped later, so they must hide no other.
        inputs.sort(key=lambda given: offsets_of(given.tag) is not None)
        constants = [each for each in self.constants if not any(each.tensor is tensor for tensor in cleared)]
        return Followed(None if rows is None else rows._replace(guess=False), inputs, constants)

    def crossing(self) -> Followed:
        """Return the result of an index that leads from one record into another's rows."""
        reason = f"`{self.operation.operator.name}` in {where()} follows an index into another record's rows"
        return Followed(Mixed(reason, remedy=_CROSSING_REMEDY), self.inputs, self.constants)


def offsets_of(tag: Tag | None) -> Offsets | None:
    """Return the `Offsets` of an index with this tag, if it has them."""
    return tag.doubt if isinstance(tag, Rows) and isinstance(tag.doubt, Offsets) else None


def with_doubt(given: Input, doubt: str | None) -> Input:
    """Return an input that has rows, with `doubt` in place of its own."""
    assert isinstance(given.tag, Rows)
    return given._replace(tag=given.tag._replace(doubt=doubt))


# --- Reading an index ---


def _axis_and_index(operation: Operation) -> tuple[int, Tensor] | None:
    """Return the axis that a call indexes and its index, unless it has several indices or a mask."""
    if "indices" in operation.values:
        given = [(axis, index) for axis, index in enumerate(operation.get("indices")) if index is not None]
    else:
        given = [(operation.get("dim") % max(operation.get("self").ndim, 1), operation.get("index"))]
    if len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        return None
    return given[0] if given[0][1].ndim and given[0][1].numel() else None


def _entries(index: Tensor, axis: int) -> Tensor:
    """Return the values of `index` on the host, as [length of `axis`, the rest], without those that only repeat."""
    for other_axis in range(index.ndim):
        if other_axis != axis and index.stride(other_axis) == 0:
            index = index.narrow(other_axis, 0, 1)
    return values_on_host(index).movedim(axis, 0).reshape(index.shape[axis], -1).long()


def _counts_up(entries: Tensor) -> bool:
    """Return whether row i of `entries` is all i."""
    return bool((entries == torch.arange(len(entries), device="cpu")[:, None]).all())


def _stay_at_home(entries: Tensor, entry_owners: Tensor, target_owners: Tensor) -> bool:
    """Return whether all `entries` point to rows of their own records."""
    return bool((target_owners[entries] == entry_owners[:, None]).all())


def _likely_targets(offsets: Offsets, length: int) -> Iterator[Tensor]:
    """Yield the owners that a new tensor of `length` rows may have, if an index with `offsets` points into it.

    It may lack the last rows, if its size is taken from the largest index.
    """
    for counts in sorted(offsets.targets, key=lambda counts: int(counts.sum())):
        if counts.sum() >= length:
            yield owners_of_counts(counts)[:length]


def _lie_along(rows: Rows | None, axis: int) -> bool:
    """Return whether `rows` are on no other axis than `axis`."""
    return rows is None or rows.axis in (axis, None)


def _has_equal_rows(constant: Tensor, axis: int) -> bool:
    """Return whether an untagged tensor has nothing in it that depends on the index along `axis`."""
    return not _has_gradient(constant) and bool((constant == constant.narrow(axis, 0, 1)).all())


def _has_gradient(constant: Tensor) -> bool:
    """Return whether a gradient can flow through an untagged tensor.

    None can after `ones[index] = weights` with no weights, which is how GCN treats a batch without self-loops.
    """
    node = constant.grad_fn
    if node is None or node.name() != "IndexPutBackward0":
        return constant.requires_grad
    (target_node, _), (values_node, output) = node.next_functions
    return target_node is not None or 0 not in grad_metadata_of(values_node)[output].shape


# --- The rules ---


def _gather(call: _Call) -> Followed | None:
    """Follow `source[index]`, `index_select` and `gather` along the rows."""
    found = _axis_and_index(call.operation)
    if found is None:
        return _pick_at_random(call)
    dim, index = found
    source = call.operation.get("self")
    source_rows = call.rows(source)
    index_rows = call.rows(index)
    is_elementwise = call.operation.operator.name == "gather"
    if not _lie_along(source_rows, dim):
        return None
    if index_rows is None:
        return None if source_rows is None else _gather_by_constant(call, source_rows, dim, index)
    if not offsets_of(index_rows) or (is_elementwise and index_rows.axis not in (dim, None)):
        return None

    index_axis = dim if is_elementwise else index_rows.axis or 0
    out_rows = index_rows if index_rows.axis is None or is_elementwise else index_rows.on(dim + index_axis)
    if source_rows is None:
        if source.ndim == 1 and _counts_up(_entries(source, 0)) and not source.is_floating_point():
            return call.result(out_rows)  # The result is the index itself.
        return call.result(out_rows, index) if _has_equal_rows(source, dim) else None
    entry_owners = index_rows.row_owners(index.shape[index_axis])
    if not _stay_at_home(_entries(index, index_axis), entry_owners, source_rows.row_owners(source.shape[dim])):
        # Guessed rows may be wrong, and the ordinary rules know what to do then.
        return None if source_rows.guess else call.crossing()
    return call.result(out_rows, index)


def _gather_by_constant(call: _Call, source_rows: Rows, dim: int, index: Tensor) -> Followed | None:
    """Follow an untagged index that takes every row once, or that repeats a record's value for each of its rows."""
    if index.ndim != 1:
        return None
    entries = _entries(index, 0)
    source_owners = source_rows.row_owners(call.operation.get("self").shape[dim])
    takes_each_once = len(entries) == len(source_owners) and _counts_up(entries)
    has_one_row_each = torch.equal(source_owners, torch.arange(call.batch.size, device="cpu"))
    all_counts = call.batch.row_counts or ()
    repeats = has_one_row_each and any(torch.equal(entries[:, 0], owners_of_counts(counts)) for counts in all_counts)
    if not takes_each_once and not repeats:
        return None
    return call.result(rows_with_owners(call.batch, dim, source_owners[entries[:, 0]]), index)


def _pick_at_random(call: _Call) -> Followed | None:
    """Follow `source[mask]` along the rows, for an untagged mask that treats all alike, as in dropping edges."""
    masks = [(axis, mask) for axis, mask in enumerate(call.operation.get("indices") or ()) if mask is not None]
    source = call.operation.get("self")
    rows = call.rows(source)
    if rows is None or len(masks) != 1 or len(call.inputs) != 1:
        return None
    dim, mask = masks[0]
    if rows.guess or rows.axis != dim or mask.dtype is not torch.bool or mask.ndim != 1:
        return None
    if is_by_place(mask, rows.on(0), call.batch, source.requires_grad):
        return None
    return call.result(rows_with_owners(call.batch, dim, rows.row_owners(len(mask))[values_on_host(mask)]), mask)


def _scatter(call: _Call) -> Followed | None:
    """Follow the operators that put or add values into the rows of a target, such as a new tensor of zeros."""
    operation = call.operation
    found = _axis_and_index(operation)
    if found is None:
        return None
    dim, index = found
    target = operation.get("self")
    is_elementwise = operation.operator.name.startswith("scatter")
    index_axis = dim if is_elementwise else 0
    values = next((operation.get(name) for name in ("src", "source", "values") if name in operation.values), None)
    index_rows, value_rows, target_rows = map(call.rows, (index, values, target))
    if not is_elementwise and index.ndim != 1:
        return None
    if not _lie_along(index_rows, index_axis) or not _lie_along(target_rows, dim):
        return None

    entries = _entries(index, index_axis)
    entry_owners = None if index_rows is None else index_rows.row_owners(len(entries))
    if value_rows is not None:
        assert isinstance(values, Tensor)
        value_axis = dim - (target.ndim - values.ndim)
        if value_rows.axis is not None and (value_rows.axis != value_axis or values.shape[value_axis] != len(entries)):
            return None
        value_owners = value_rows.row_owners(len(entries))
        if entry_owners is not None and not torch.equal(entry_owners, value_owners):
            return None
        entry_owners = value_owners
    if entry_owners is None:
        return None

    length = target.shape[dim]
    offsets = offsets_of(index_rows)
    if offsets is None:
        # Without offsets, the index must be a constant that keeps each row where it is, or that names its record.
        if index_rows is None and length == len(entries) and _counts_up(entries):
            candidates = [entry_owners]
        elif index_rows is None and length == call.batch.size and bool((entries == entry_owners[:, None]).all()):
            candidates = [torch.arange(length, device="cpu")]
        else:
            return None
    else:
        candidates = list(_likely_targets(offsets, length))
    if target_rows is not None:
        candidates = [target_rows.row_owners(length)]

    owners = next((owners for owners in candidates if _stay_at_home(entries, entry_owners, owners)), None)
    if owners is None:
        return call.crossing() if candidates and not (target_rows and target_rows.guess) else None
    rows = rows_with_owners(call.batch, dim, owners)
    assert rows is not None
    return _with_constants_judged(call.result(rows, index), rows, rows_with_owners(call.batch, dim, entry_owners))


def _with_constants_judged(followed: Followed, target_rows: Rows, entry_rows: Rows | None) -> Followed:
    """Return the result of a scatter, with a doubt if its untagged target or values differ from row to row."""
    for name, tensor in followed.constants:
        rows = target_rows if name == "self" else entry_rows
        if rows is None or rows.axis is None or tensor.numel() <= 1:
            continue
        # The values of `index_put` are broadcast, so their rows may be on any axis.
        varies = bool((tensor != tensor.flatten()[0]).any()) if name == "values" else varies_by_record(tensor, rows)
        if varies:
            first, *others = followed.inputs
            return followed._replace(inputs=[with_doubt(first, by_place(f"a scatter in {where()}")), *others])
    return followed


def _cat(call: _Call) -> Followed | None:
    """Follow a `cat` that adds a row for each node: the self-loops `arange(nodes)`, or their equal weights."""
    dim = call.operation.get("dim") % call.out.ndim
    tensors = [tensor for tensor in call.operation.get("tensors") if tensor.numel()]
    added = [tensor for tensor in tensors if input_tag(call.inputs, tensor) is None]
    offsets = offsets_of(call.inputs[0].tag)
    if not added or any(offsets_of(given.tag) is not offsets for given in call.inputs):
        return None

    owners = []
    for tensor in tensors:
        length = tensor.shape[dim]
        rows = call.rows(tensor)
        if rows is not None and rows.axis in (dim, None):
            owners.append(rows.row_owners(length))
            continue
        if not any(tensor is constant for constant in added):
            return None
        all_counts = (call.batch.row_counts or ()) if offsets is None else offsets.targets
        counts = next((counts for counts in all_counts if counts.sum() == length), None)
        if counts is None:
            return None
        if not (_has_equal_rows(tensor, dim) if offsets is None else _counts_up(_entries(tensor, dim))):
            return None
        owners.append(owners_of_counts(counts))
    return call.result(rows_with_owners(call.batch, dim, torch.cat(owners)), *added)


def _bincount(call: _Call) -> Followed | None:
    """Follow a count of how often each row is pointed to, such as the number of nodes in each graph."""
    index = call.operation.get("self")
    rows = call.rows(index)
    offsets = offsets_of(rows)
    if rows is None or offsets is None or call.operation.get("weights") is not None:
        return None
    for owners in _likely_targets(offsets, len(call.out)):
        if _stay_at_home(_entries(index, 0), rows.row_owners(len(index)), owners):
            return call.result(rows_with_owners(call.batch, 0, owners), index)
    return None


def _repeat_interleave(call: _Call) -> Followed | None:
    """Follow the index that `repeat_interleave` makes of its counts. Entry i points back to the count that made it."""
    repeats = call.operation.get("repeats")
    rows = call.rows(repeats)
    if rows is None or rows.doubt or "self" in call.operation.values:
        return None
    count_owners = rows.row_owners(len(repeats))
    offsets = offsets_into((torch.bincount(count_owners, minlength=call.batch.size),))
    out_rows = rows_with_owners(call.batch, 0, count_owners.repeat_interleave(values_on_host(repeats)))
    return Followed(out_rows, [with_doubt(call.inputs[0], offsets)], [])


def _segment_reduce(call: _Call) -> Followed | None:
    """Follow a reduction of each record's rows to one, by their `lengths` or `offsets`."""
    data = call.operation.get("data")
    rows = call.rows(data)
    lengths = call.operation.get("lengths")
    segments = call.operation.get("offsets") if lengths is None else lengths
    if rows is None or rows.axis not in (0, None) or call.operation.get("axis") != 0 or segments.ndim != 1:
        return None
    counts = values_on_host(segments).diff() if lengths is None else values_on_host(segments)
    if len(counts) != call.batch.size or not torch.equal(owners_of_counts(counts.long()), rows.row_owners(len(data))):
        return None
    return call.result(leading_rows(call.batch), segments)


def _largest(call: _Call) -> Followed | None:
    """Tag the largest of the indices, which is read as a size."""
    if call.out.ndim or len(call.inputs) != 1 or not offsets_of(call.inputs[0].tag):
        return None
    return Followed(LARGEST_INDEX, call.inputs, call.constants)


_SCATTERS = "scatter scatter_add scatter_reduce index_add index_copy index_reduce index_put _index_put_impl"
_RULES: dict[str, Callable[[_Call], Followed | None]] = {
    **dict.fromkeys(("index", "index_select", "gather"), _gather),
    **dict.fromkeys(_SCATTERS.split(), _scatter),
    "cat": _cat,
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
    "segment_reduce": _segment_reduce,
    "max": _largest,
}


def follow_indices(
    operation: Operation, batch: Batch, inputs: list[Input], constants: list[Constant], out: Tensor
) -> Followed | None:
    """Return the result of a call on the joined `batch`, or None if the ordinary rules must find it."""
    if not out.numel():
        return Followed(None, inputs, constants)  # Also if only one record took part, as only one may have edges.
    rule = _RULES.get(operation.operator.name)
    if rule is None:
        return None
    if not all(isinstance(given.tag, Rows) and given.tag.batch is batch for given in inputs):
        return None
    if any(given.tensor.layout is not torch.strided for given in inputs):
        return None
    return rule(_Call(operation, batch, inputs, constants, out))

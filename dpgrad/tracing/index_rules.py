"""Rules for the operators that pick or place rows. They read the indices to see where each row goes.

A rule takes the call, its tagged inputs and its output. It returns the output's rows, None for an empty output, or
`UNKNOWN` if rows of different records meet. `SELECTION_RULES` lists these rules and those of joining_rules.py.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.tracing.hit_places import note_places
from dpgrad.tracing.joining_rules import concatenated_rows, ctc_loss_rows, masked_scatter_rows, packed_rows
from dpgrad.tracing.known_values import known_values, values_on_host
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.row_matching import UNKNOWN, input_tag, join_rows, shift_axis
from dpgrad.tracing.segment_rules import segment_rows
from dpgrad.tracing.sorts import follows_sort, note_sort
from dpgrad.tracing.tags import Mixed, Rows, Tag, is_even, is_private, leading_rows, rows_with_owners

#: An index of one of these types is a mask. It covers as many axes as it has.
MASK_DTYPES = (torch.bool, torch.uint8)

SelectionRule = Callable[[Operation, list[Input], Tensor], Tag | None]


class _Index(NamedTuple):
    """An integer index into the axis `dim`, with the tag of the index itself."""

    dim: int
    values: Tensor
    tag: Tag | None


def _tag_of_hits(mask: Tensor, mask_tag: Tag | None, hits: Tensor) -> Tag | None:
    """Return the tag of `hits`, which is `mask.nonzero()`. Each hit comes from the record in whose row it lies."""
    if not isinstance(mask_tag, Rows) or mask_tag.axis is None:
        return mask_tag
    mask_owners = mask_tag.row_owners(mask.shape[mask_tag.axis])
    hit_rows = hits[:, mask_tag.axis].cpu()
    return rows_with_owners(mask_tag.batch, 0, mask_owners[hit_rows], mask_tag.guess)


def _hits_of(mask: Tensor) -> Tensor:
    """Return `mask.nonzero()`, on the host. Their number alone would take a wait for the device."""
    values = known_values(mask)
    return mask.nonzero().cpu() if values is None else values.nonzero()


def _integer_indices(call: Operation, inputs: list[Input]) -> list[_Index]:
    """Return the call's indices. A mask becomes one integer index for each of its axes."""
    if "dim" in call.operator.arguments:
        index = call.get("index")
        ndim = call.get("self").ndim
        # These operators keep the axis that a single index picks from.
        values = torch.atleast_1d(index) if ndim else index
        dim = call.get("dim") % max(ndim, 1)
        return [_Index(dim, values, input_tag(inputs, index))]

    indices = []
    dim = 0
    for index in call.get("indices") or [call.get("mask")]:
        if index is None:  # A `:`.
            dim += 1
        elif index.dtype in MASK_DTYPES:
            hits = _hits_of(index)
            tag = _tag_of_hits(index, input_tag(inputs, index), hits)
            for mask_axis, column in enumerate(hits.unbind(1)):
                indices.append(_Index(dim + mask_axis, column, tag))
            dim += index.ndim
        else:
            indices.append(_Index(dim, index, input_tag(inputs, index)))
            dim += 1
    return indices


def _picked_rows(rows: Rows, length: int, index: _Index, end: int) -> Tag | None:
    """Return the rows that `index` picks from a row axis of size `length`.

    In the output, the axes of the index come just before the axis `end`.
    """
    owners = rows.row_owners(length)[values_on_host(index.values)]
    varying_axes = []
    if owners.numel():
        varying_axes = [axis for axis in range(owners.ndim) if (owners != owners.narrow(axis, 0, 1)).any()]
    if len(varying_axes) > 1:
        return UNKNOWN

    if varying_axes:
        index_axis = varying_axes[0]
        lines = owners.movedim(index_axis, -1).reshape(-1, owners.shape[index_axis])
        row_owners = lines[0]  # All lines are the same.
    else:
        index_axis = 0
        row_owners = owners.flatten()
    out_axis = end - owners.ndim + index_axis
    picked = rows_with_owners(rows.batch, out_axis, row_owners, rows.guess)

    # In a reordered batch, which record a fixed index picks depends on the other records.
    is_fixed_index = index.tag is None
    is_reordered = rows.owners is not None
    if picked is not None and is_fixed_index and is_reordered and not is_even(picked):
        return UNKNOWN
    return picked


def _is_permutation(values: Tensor, length: int) -> bool:
    """Return whether `values` is a vector with each of 0, ..., length - 1 once."""
    if values.shape != (length,):
        return False
    return torch.equal(values_on_host(values).sort().values, torch.arange(length, device="cpu"))


def _only_reorders(index: _Index, rows: Rows, length: int) -> bool:
    """Return whether `index` puts `length` `rows` in another order, each of them once or once for each of its keys.

    However such an order was computed, each row still comes from one known record.
    """
    if _is_permutation(index.values, length):
        return True
    return isinstance(index.tag, Mixed) and follows_sort(index.values, rows, length)


def _tag_after_indexing(source: Tensor, source_tag: Tag | None, indices: list[_Index]) -> tuple[Tag | None, int]:
    """Return the tag and the number of axes of `source[indices]`."""
    dims = [index.dim for index in indices]
    if not dims:
        return UNKNOWN, source.ndim

    # The indices broadcast to one block of axes. It replaces the indexed axes if they are adjacent, and else is first.
    block_ndim = max(index.values.ndim for index in indices)
    are_adjacent = dims[-1] - dims[0] == len(dims) - 1
    block_start = dims[0] if are_adjacent else 0
    block_end = block_start + block_ndim

    # Each index, and then the source, says where the output's rows are. They must agree.
    tags = [shift_axis(index.tag, block_end - index.values.ndim) for index in indices]
    if not isinstance(source_tag, Rows) or source_tag.axis is None:
        tags.append(source_tag)
    elif source_tag.axis in dims:
        position = dims.index(source_tag.axis)
        row_index = indices[position]
        length = source.shape[source_tag.axis]
        if _only_reorders(row_index, source_tag, length):
            tags[position] = None
        tags.append(_picked_rows(source_tag, length, row_index, block_end))
    else:
        indexed_before = sum(dim < source_tag.axis for dim in dims)
        out_axis = source_tag.axis - indexed_before
        if out_axis >= block_start:
            out_axis += block_ndim
        tags.append(source_tag.on(out_axis))
    return join_rows(tags), source.ndim - len(dims) + block_ndim


def _hides_records(tag: Tag | None, inputs: list[Input]) -> bool:
    """Return whether `tag` is a guess although records took part, as labels that happen to be a permutation do."""
    return isinstance(tag, Rows) and tag.guess and any(is_private(given.tag) for given in inputs)


def _reorders_equal_rows(constant: Tensor, indices: list[_Index]) -> bool:
    """Return whether an order that was computed from the whole batch is applied to rows that are all the same.

    The result does not depend on that order. A packed sequence does this to an initial state of zeros.
    """
    # A trainable tensor's gradient would depend on the order all the same.
    if len(indices) != 1 or constant.requires_grad:
        return False
    dim, order, order_tag = indices[0]
    if not isinstance(order_tag, Mixed) or not constant.numel() or not _is_permutation(order, constant.shape[dim]):
        return False
    return bool((constant == constant.narrow(dim, 0, 1)).all())


def _index(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `source[indices]`, `index_select` or `masked_select`."""
    source = call.get("self")
    mask = call.get("mask")
    if mask is not None and mask.shape != source.shape:
        return UNKNOWN
    source_tag = input_tag(inputs, source)
    indices = _integer_indices(call, inputs)
    if source_tag is None and _reorders_equal_rows(source, indices):
        return None
    tag, ndim = _tag_after_indexing(source, source_tag, indices)
    if ndim != out.ndim:
        return UNKNOWN
    if not _hides_records(tag, inputs):
        return tag
    # A guess that is put in an order computed from the whole batch, as a packed sequence's initial state is, goes with
    # the records from now on.
    if isinstance(tag, Rows) and any(isinstance(given.tag, Mixed) for given in inputs):
        return tag._replace(guess=False)
    return UNKNOWN


def _likely_axes(call: Operation, inputs: list[Input], indices: list[_Index]) -> list[int]:
    """Return the axes of a write's target, the likeliest to hold the records first. By chance, several may fit."""
    mask_row_axes = []
    dim = 0
    for index in call.get("indices") or ():
        if index is None or index.dtype not in MASK_DTYPES:
            dim += 1
            continue
        tag = input_tag(inputs, index)
        if isinstance(tag, Rows) and tag.axis is not None:
            mask_row_axes.append(dim + tag.axis)
        dim += index.ndim
    # An index such as `arange(B)` numbers the records, whereas one that is read from them picks within a record.
    within_record_axes = [index.dim for index in indices if is_private(index.tag)]

    def unlikeliness(axis: int) -> tuple[bool, bool]:
        return axis not in mask_row_axes, axis in within_record_axes

    return sorted(range(call.get("self").ndim), key=unlikeliness)


def _rows_put_back(call: Operation, indices: list[_Index], rows: Tag | None) -> list[Rows]:
    """Return the target's rows, if a write replaces all of it with `rows` in another order, as to undo a sort."""
    replaces = call.operator.name in ("index_copy", "index_put") and not call.get("accumulate")
    if not replaces or len(indices) != 1 or not isinstance(rows, Rows) or rows.axis != indices[0].dim:
        return []
    axis, order, _ = indices[0]
    length = call.get("self").shape[axis]
    if not _is_permutation(order, length):
        return []
    owners = rows.row_owners(length)[values_on_host(order).argsort()]
    put_back = rows_with_owners(rows.batch, axis, owners, guess=True)
    return [] if put_back is None else [put_back]


def _put(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return rows for the target of `target[indices] = values` under which each value lands in its own record's row."""
    target = call.get("self")
    indices = _integer_indices(call, inputs)
    values = None
    for name in ("values", "source", "value"):
        if name in call.values:
            values = call.get(name)
            break
    values_tag = input_tag(inputs, values)
    values_ndim = getattr(values, "ndim", 0)  # It may be a Python number.
    target_tag = input_tag(inputs, target)

    first_rows = next((given.tag for given in inputs if isinstance(given.tag, Rows)), None)
    if first_rows is None:
        return UNKNOWN
    if values_tag is None and any(isinstance(index.tag, Mixed) for index in indices):
        return UNKNOWN

    candidates: list[Tag] = []
    if target_tag is not None:
        candidates.append(target_tag)
    else:
        # An untagged target could hold the records on any axis whose size is a multiple of their number.
        # A part of a batch may be going back to its places in the whole.
        batches = dict.fromkeys((first_rows.batch, first_rows.batch.whole))
        for batch, axis in product(batches, _likely_axes(call, inputs, indices)):
            length = target.shape[axis]
            if length and length % batch.size == 0:
                candidates.append(leading_rows(batch, axis, inner=length // batch.size, guess=True))
        candidates += _rows_put_back(call, indices, shift_axis(values_tag, target.ndim - values_ndim))

    for candidate in candidates:
        region_tag, region_ndim = _tag_after_indexing(target, candidate, indices)
        joined = join_rows([region_tag, shift_axis(values_tag, region_ndim - values_ndim)])
        if not isinstance(candidate, Rows) or joined is UNKNOWN or _hides_records(joined, inputs):
            continue
        writes_records = isinstance(joined, Rows) and not joined.guess
        return candidate._replace(guess=candidate.guess and not writes_records)
    return UNKNOWN


def _gather(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `source.gather(dim, index)`."""
    source = call.get("self")
    (index,) = _integer_indices(call, inputs)
    tag = input_tag(inputs, source)
    if isinstance(tag, Rows) and tag.axis is not None:
        row_axis = tag.axis
        if row_axis == index.dim:
            tag = _picked_rows(tag, source.shape[row_axis], index, out.ndim)
        elif source.shape[row_axis] != out.shape[row_axis]:
            return UNKNOWN  # A short index drops the last rows.
    return join_rows([tag, index.tag])


def moved_whole_rows(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of a `gather` or a `scatter` whose index is a mixed vector that was expanded to whole rows.

    Such a call does what `index_select` or `index_add` does with that vector.
    """
    index = call.get("index")
    index_tag = input_tag(inputs, index)
    if not isinstance(index_tag, Mixed) or not index.ndim:
        return UNKNOWN
    dim = call.get("dim") % index.ndim
    source = call.get("src")
    if isinstance(source, Tensor) and source.shape != index.shape:
        return UNKNOWN
    for axis, size in enumerate(index.shape):
        is_expanded = size == 1 or index.stride(axis) == 0
        if axis != dim and (not is_expanded or size != call.get("self").shape[axis]):
            return UNKNOWN

    vector = index.as_strided((index.shape[dim],), (index.stride(dim),))
    by_vector = Operation(call.operator, {**call.values, "index": vector, "source": source})
    inputs = [Input("index", vector, index_tag) if given.tensor is index else given for given in inputs]
    rule = _index if call.operator.name == "gather" else _put
    return rule(by_vector, inputs, out)


def _nonzero(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `mask.nonzero()`."""
    mask = inputs[0]
    if not isinstance(mask.tag, Rows):
        return UNKNOWN
    if mask.tag.axis is not None:
        note_places(out, mask.tag.axis)
    return _tag_of_hits(mask.tensor, mask.tag, out)


def sorted_rows(given: Input, sorted_values: Tensor, order: Tensor) -> Tag | None:
    """Return the rows of the vector `given` once it is sorted by `order`, as packed sequences sort their lengths."""
    rows = given.tag
    if not isinstance(rows, Rows) or given.tensor.ndim != 1:
        return UNKNOWN
    order = order.cpu()
    owners = rows.row_owners(len(order))[order]
    if not rows.guess:
        note_sort(rows, sorted_values, order, owners)
    return rows_with_owners(rows.batch, 0, owners, rows.guess)


SELECTION_RULES: dict[str, SelectionRule] = {
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "masked_select"), _index),
    **dict.fromkeys(("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"), _put),
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss", "miopen_ctc_loss"), ctc_loss_rows),
    "gather": _gather,
    "masked_scatter": masked_scatter_rows,
    "nonzero": _nonzero,
    "segment_reduce": segment_rows,
    "cat": concatenated_rows,
    "stack": concatenated_rows,
    "_pack_padded_sequence": packed_rows,
}

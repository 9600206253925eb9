"""Rules for the operators that pick, place or join rows. They read the indices to see where each row goes.

A rule takes the call, its tagged inputs and its output. It returns the output's rows, None for an empty output, or
`UNKNOWN` if rows of different records meet.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.tags import Mixed, Rows, Tag, is_even, is_private, leading_rows, rows_with_owners

#: A rule's answer when it finds no rows for the output. Compare with `is`. The caller chooses the tag and its reason.
UNKNOWN = Mixed("")
#: An index of one of these types is a mask. It covers as many axes as it has.
MASK_DTYPES = (torch.bool, torch.uint8)

SelectionRule = Callable[[Operation, list[Input], Tensor], Tag | None]


class _Index(NamedTuple):
    """An integer index into the axis `dim`, with the tag of the index itself."""

    dim: int
    values: Tensor
    tag: Tag | None


def input_tag(inputs: list[Input], tensor: object) -> Tag | None:
    """Return the tag that `tensor` has among `inputs`, or None if it is not one of them."""
    for given in inputs:
        if given.tensor is tensor:
            return given.tag
    return None


def join_rows(tags: Sequence[Tag | None]) -> Tag | None:
    """Return the rows that all `tags` agree on, or `UNKNOWN`. None is skipped, and is the result if nothing is left."""
    joined = None
    for tag in tags:
        if tag is None:
            continue
        if not isinstance(tag, Rows):
            return UNKNOWN
        joined = tag if joined is None else joined.join(tag)
        if joined is None:
            return UNKNOWN
    return joined


def shift_axis(tag: Tag | None, by: int) -> Tag | None:
    """Return `tag` with its row axis `by` places further right. A tag without a row axis stays as it is."""
    if isinstance(tag, Rows) and tag.axis is not None:
        return tag.on(tag.axis + by)
    return tag


def _tag_of_hits(mask: Tensor, mask_tag: Tag | None, hits: Tensor) -> Tag | None:
    """Return the tag of `hits`, which is `mask.nonzero()`. Each hit comes from the record in whose row it lies."""
    if not isinstance(mask_tag, Rows) or mask_tag.axis is None:
        return mask_tag
    mask_owners = mask_tag.row_owners(mask.shape[mask_tag.axis])
    hit_rows = hits[:, mask_tag.axis].cpu()
    return rows_with_owners(mask_tag.batch, 0, mask_owners[hit_rows], mask_tag.guess)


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
            hits = index.nonzero()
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
    owners = rows.row_owners(length)[index.values.cpu()]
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
    return torch.equal(values.cpu().sort().values, torch.arange(length, device="cpu"))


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
        # However a permutation was computed, each row still comes from one known record.
        if _is_permutation(row_index.values, length):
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


def _index(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `source[indices]`, `index_select` or `masked_select`."""
    source = call.get("self")
    mask = call.get("mask")
    if mask is not None and mask.shape != source.shape:
        return UNKNOWN
    tag, ndim = _tag_after_indexing(source, input_tag(inputs, source), _integer_indices(call, inputs))
    if ndim != out.ndim or _hides_records(tag, inputs):
        return UNKNOWN
    return tag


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
        batch = first_rows.batch
        for axis in _likely_axes(call, inputs, indices):
            length = target.shape[axis]
            if length and length % batch.size == 0:
                candidates.append(leading_rows(batch, axis, inner=length // batch.size, guess=True))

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


def _nonzero(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `mask.nonzero()`."""
    mask = inputs[0]
    if not isinstance(mask.tag, Rows):
        return UNKNOWN
    return _tag_of_hits(mask.tensor, mask.tag, out)


def concatenated_rows(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `cat` or `stack`."""
    is_stack = call.operator.name == "stack"
    dim = call.get("dim") % out.ndim
    operands = [(tensor, input_tag(inputs, tensor)) for tensor in call.get("tensors") if tensor.numel()]
    all_rows = [tag for _, tag in operands if isinstance(tag, Rows)]
    if len(all_rows) < len(inputs):
        return UNKNOWN

    # In the usual case, the tensors are joined along another axis than the one that holds the records.
    rows_in_output = []
    for rows in all_rows:
        if rows.axis is None or (rows.axis == dim and not is_stack):
            return _rows_end_to_end(call, operands, all_rows, dim)
        is_after_new_axis = is_stack and rows.axis >= dim
        rows_in_output.append(rows.on(rows.axis + 1) if is_after_new_axis else rows)
    return join_rows(rows_in_output)


def _rows_end_to_end(
    call: Operation, operands: list[tuple[Tensor, Tag | None]], all_rows: list[Rows], dim: int
) -> Tag | None:
    """Return the rows of a `cat` or `stack` whose axis `dim` comes to hold the records.

    `operands` are its non-empty tensors with their tags, and `all_rows` are those tags that are `Rows`.
    """
    is_stack = call.operator.name == "stack"
    first = all_rows[0]
    batch = first.batch
    # Different parts of one batch are put together as rows of that batch.
    joins_parts = False
    if first.batch.part_of is not None and any(rows.batch is not first.batch for rows in all_rows):
        joins_parts = True
        batch = first.batch.part_of[0]

    owners = []
    for tensor, tag in operands:
        length = 1 if is_stack else tensor.shape[dim]
        # An untagged tensor is taken to have the first one's rows.
        rows = tag if isinstance(tag, Rows) else first
        if rows.axis is not None and (is_stack or rows.axis != dim):
            return UNKNOWN
        if tag is None and (joins_parts or length % (first.inner * first.slots) != 0):
            return UNKNOWN
        records = rows.row_owners(length)
        part_of = rows.batch.part_of
        if joins_parts and part_of is not None and part_of[0] is batch:
            positions_in_batch = torch.tensor(part_of[1], device="cpu")
            records = positions_in_batch[records]
        else:
            joined_batch = batch.join(rows.batch)
            if joined_batch is None:
                return UNKNOWN
            batch = joined_batch
        owners.append(records)

    is_guess = all(rows.guess for rows in all_rows)
    out_rows = rows_with_owners(batch, dim, torch.cat(owners), is_guess)
    if out_rows is None:
        return UNKNOWN
    if not joins_parts:
        return out_rows

    # Records of different lengths may be joined, if none comes twice and none with any rows is left out.
    are_distinct = len({rows.batch for rows in all_rows}) == len(all_rows)
    are_single_records = all(rows.batch.size == 1 for rows in all_rows)
    has_each_record_once = are_distinct and are_single_records and len(call.get("tensors")) == batch.size
    if has_each_record_once or is_even(out_rows):
        return out_rows
    return UNKNOWN


def sorted_rows(given: Input, order: Tensor) -> Tag | None:
    """Return the rows of the vector `given` once it is sorted by `order`, as packed sequences sort their lengths."""
    rows = given.tag
    if not isinstance(rows, Rows) or given.tensor.ndim != 1:
        return UNKNOWN
    owners = rows.row_owners(len(order))[order.cpu()]
    return rows_with_owners(rows.batch, 0, owners, rows.guess)


def packed_rows(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of a packed sequence's data, which holds at each time step the sequences that have not ended."""
    padded = call.get("input")
    lengths = call.get("lengths")
    batch_axis = 0 if call.get("batch_first") else 1
    rows = join_rows([input_tag(inputs, padded), shift_axis(input_tag(inputs, lengths), batch_axis)])
    if not isinstance(rows, Rows) or rows.axis != batch_axis:
        return UNKNOWN
    time_steps = torch.arange(int(lengths.max()), device="cpu")
    is_running = time_steps[:, None] < lengths  # [T, B]
    owners = rows.row_owners(len(lengths)).expand_as(is_running)[is_running]
    return rows_with_owners(rows.batch, 0, owners, rows.guess)


def _elements_come_from(tensor: Tensor, tag: Tag | None, rows: Rows, owners: Tensor) -> bool:
    """Return whether the first elements of `tensor`, flattened, come from the records `owners` of `rows`' batch.

    A tensor without a tag comes from no record, and passes too.
    """
    if tag is None:
        return True
    if not isinstance(tag, Rows) or rows.batch.join(tag.batch) is None:
        return False
    axis = tag.axis or 0
    elements = torch.arange(len(owners), device="cpu")
    elements_per_row = tensor.shape[axis + 1 :].numel()
    row_of_element = elements // elements_per_row % tensor.shape[axis]
    return torch.equal(tag.row_owners(tensor.shape[axis])[row_of_element], owners)


def masked_scatter_rows(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of `target.masked_scatter(mask, source)`, if each record's hits get its own source values."""
    target = call.get("self")
    mask = call.get("mask")
    source = call.get("source")
    target_tag = shift_axis(input_tag(inputs, target), out.ndim - target.ndim)
    mask_tag = shift_axis(input_tag(inputs, mask), out.ndim - mask.ndim)
    rows = join_rows([target_tag, mask_tag])
    if not isinstance(rows, Rows) or rows.axis is None:
        return UNKNOWN
    source_tag = input_tag(inputs, source)
    if source_tag is None:
        # Which of a shared source's values a record got would depend on the records before it.
        return UNKNOWN
    out_owners = rows.row_owners(out.shape[rows.axis])
    hit_rows = mask.expand_as(out).nonzero()[:, rows.axis].cpu()
    return rows if _elements_come_from(source, source_tag, rows, out_owners[hit_rows]) else UNKNOWN


def ctc_loss_rows(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Return the rows of a CTC loss, whose targets are either [B, S] or all records' targets end to end."""
    targets = call.get("targets")
    has_flat_targets = targets.ndim == 1
    tags = []
    for given in inputs:
        if given.name == "log_probs":  # [T, B, C]
            tags.append(shift_axis(given.tag, -1))
        elif given.name != "targets" or not has_flat_targets:
            tags.append(given.tag)
    rows = join_rows(tags)
    if not isinstance(rows, Rows) or rows.axis != 0:
        return UNKNOWN
    target_lengths = torch.as_tensor(call.get("target_lengths")).cpu()
    target_owners = rows.row_owners(len(out)).repeat_interleave(target_lengths)
    if has_flat_targets and not _elements_come_from(targets, input_tag(inputs, targets), rows, target_owners):
        return UNKNOWN
    return rows


SELECTION_RULES: dict[str, SelectionRule] = {
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "masked_select"), _index),
    **dict.fromkeys(("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"), _put),
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss"), ctc_loss_rows),
    "gather": _gather,
    "masked_scatter": masked_scatter_rows,
    "nonzero": _nonzero,
    "cat": concatenated_rows,
    "stack": concatenated_rows,
    "_pack_padded_sequence": packed_rows,
}

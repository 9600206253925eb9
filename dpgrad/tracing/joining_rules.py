"""Rules for the operators that join tensors, or that read the records' values laid end to end.

They take and return the same as the rules in index_rules.py, whose `SELECTION_RULES` lists them.
"""

import torch
from torch import Tensor

from dpgrad._base.torch_private import CTC_LOSS
from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.readings import leave_to_probe
from dpgrad.tracing.row_matching import UNKNOWN, input_tag, join_rows, shift_axis
from dpgrad.tracing.scope import current
from dpgrad.tracing.shares import part_of
from dpgrad.tracing.tags import Rows, Tag, is_even, leading_rows, rows_with_owners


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
    if any(rows.axis is not None and (is_stack or rows.axis != dim) for rows in all_rows):
        return UNKNOWN
    has_parts = any(rows.batch.part_of is not None for rows in all_rows)
    if has_parts and any(rows.batch is not first.batch and not rows.batch.anonymous for rows in all_rows):
        return _rows_of_joined_parts(call, operands, all_rows, dim)

    batch = first.batch
    owners = []
    for tensor, tag in operands:
        length = 1 if is_stack else tensor.shape[dim]
        # An untagged tensor is taken to have the first one's rows.
        rows = tag if isinstance(tag, Rows) else first
        if tag is None and length % (first.inner * first.slots) != 0:
            return UNKNOWN
        joined_batch = batch.join(rows.batch)
        if joined_batch is None:
            return UNKNOWN
        batch = joined_batch
        owners.append(rows.row_owners(length))

    is_guess = all(rows.guess for rows in all_rows)
    return rows_with_owners(batch, dim, torch.cat(owners), is_guess) or UNKNOWN


def records_among_constants(call: Operation, inputs: list[Input], out: Tensor) -> Rows | None:
    """Return the rows of a model's `stack` of a tensor for each record, of which some are constants.

    A detector has such constants for the images without objects. The model must be due for the probe, which alone can
    tell whether a record gets one for a reason of its own.
    """
    scope = current.scope
    tensors = call.get("tensors")
    if scope is None or scope.batch is None or len(tensors) != scope.batch.size or len(inputs) == len(tensors):
        return None
    operands = [(tensor, input_tag(inputs, tensor)) for tensor in tensors]
    parts = [part_of(tag) for _, tag in operands if tag is not None]
    # Within one record of two, `stack([value, constant])` looks the same.
    is_ambiguous = len(operands) == 2 and operands[0][0].ndim > 0
    if None in parts or is_ambiguous:
        return None
    for place, (_, tag) in enumerate(operands):
        if tag is not None and part_of(tag) is not scope.batch.part([place]):
            return None
    return leading_rows(scope.batch, call.get("dim") % out.ndim) if leave_to_probe(scope) else None


def _rows_of_joined_parts(
    call: Operation, operands: list[tuple[Tensor, Tag | None]], all_rows: list[Rows], dim: int
) -> Tag | None:
    """Do `_rows_end_to_end` for different parts of one batch. They become rows of that batch, or of a larger part."""
    whole = all_rows[0].batch.whole
    if len(all_rows) < len(operands) or any(rows.batch.whole is not whole or rows.guess for rows in all_rows):
        return UNKNOWN
    lengths = [1 if call.operator.name == "stack" else tensor.shape[dim] for tensor, _ in operands]
    positions = torch.cat([rows.positions_in_whole(length) for rows, length in zip(all_rows, lengths, strict=True)])

    # Records of different lengths may be joined if none comes twice. Some may then have no rows at all.
    parts = list(dict.fromkeys(rows.batch for rows in all_rows))
    held = list(dict.fromkeys(position for part in parts for position in part.positions))
    are_distinct = len(parts) == len(all_rows) and len(held) == sum(part.size for part in parts)
    has_a_tensor_for_each_record = are_distinct and len(held) == len(parts) and len(call.get("tensors")) == whole.size
    if has_a_tensor_for_each_record or len(held) == whole.size:
        batch = whole
    else:
        batch = whole.part(held)
        place_in_part = torch.empty(whole.size, dtype=torch.long, device="cpu")
        place_in_part[held] = torch.arange(len(held), device="cpu")
        positions = place_in_part[positions]
    out_rows = rows_with_owners(batch, dim, positions)
    return out_rows if out_rows is not None and (are_distinct or is_even(out_rows)) else UNKNOWN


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
    # Besides the losses, torch's own kernel returns [B, T, S] sums. The others return the [T, B, C] gradient.
    is_gradient = out.ndim == 3 and call.operator.name != CTC_LOSS
    out_rows = rows.on(1) if is_gradient else rows
    if not has_flat_targets:
        return out_rows
    lengths = call.get("target_lengths")
    lengths = values_on_host(lengths) if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    target_owners = rows.row_owners(len(lengths)).repeat_interleave(lengths)
    return out_rows if _elements_come_from(targets, input_tag(inputs, targets), rows, target_owners) else UNKNOWN

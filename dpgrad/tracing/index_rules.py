"""Rules for the operators that pick, place or join rows. They read the indices to see where each row goes.

A rule returns the output's rows, None for an empty output, or `UNKNOWN` if rows of different records meet.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.tags import Mixed, Rows, Tag, is_even, is_private, leading_rows, rows_with_owners

UNKNOWN = Mixed("")

SelectionRule = Callable[[Operation, list[Input], Tensor], Tag | None]


class _Index(NamedTuple):
    dim: int
    values: Tensor
    tag: Tag | None


def _tag(inputs: list[Input], tensor: object) -> Tag | None:
    return next((given.tag for given in inputs if given.tensor is tensor), None)


def _join(found: Sequence[Tag | None]) -> Tag | None:
    joined = None
    for rows in found:
        if rows is not None:
            if not isinstance(rows, Rows):
                return UNKNOWN
            joined = rows if joined is None else joined.join(rows)
            if joined is None:
                return UNKNOWN
    return joined


def _shifted(tag: Tag | None, by: int) -> Tag | None:
    return tag.on(tag.axis + by) if isinstance(tag, Rows) and tag.axis is not None else tag


def _hits(mask: Tensor, tag: Tag | None, hits: Tensor) -> Tag | None:
    """Return the tag of the list of a mask's non-zero places."""
    if not isinstance(tag, Rows) or tag.axis is None:
        return tag
    return rows_with_owners(tag.batch, 0, tag.row_owners(mask.shape[tag.axis])[hits[:, tag.axis].cpu()], tag.guess)


def _indices(call: Operation, inputs: list[Input]) -> list[_Index]:
    """Return the call's indices, with masks as integers."""
    if "dim" in call.operator.arguments:
        index = call.get("index")
        # These operators keep the axis that a single index picks from.
        values = torch.atleast_1d(index) if call.get("self").ndim else index
        return [_Index(call.get("dim") % max(call.get("self").ndim, 1), values, _tag(inputs, index))]
    found, dim = [], 0
    for index in call.get("indices") or [call.get("mask")]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            hits = index.nonzero()
            tag = _hits(index, _tag(inputs, index), hits)
            found += [_Index(dim + i, column, tag) for i, column in enumerate(hits.unbind(1))]
            dim += index.ndim
            continue
        if index is not None:
            found.append(_Index(dim, index, _tag(inputs, index)))
        dim += 1
    return found


def _picked(rows: Rows, length: int, index: _Index, end: int) -> Tag | None:
    """Return the rows that `index` picks from the row axis, when its last axis lands before `end`."""
    owners = rows.row_owners(length)[index.values.cpu()]
    varying = [d for d in range(owners.ndim) if owners.numel() and (owners != owners.narrow(d, 0, 1)).any()]
    if len(varying) > 1:
        return UNKNOWN
    line = owners.movedim(varying[0], -1).reshape(-1, owners.shape[varying[0]])[0] if varying else owners.flatten()
    picked = rows_with_owners(rows.batch, end - owners.ndim + sum(varying), line, rows.guess)
    # A place in a reordered batch depends on the other records.
    if picked is not None and index.tag is None and rows.owners is not None and not is_even(picked):
        return UNKNOWN
    return picked


def _is_permutation(values: Tensor, length: int) -> bool:
    return values.shape == (length,) and torch.equal(values.cpu().sort().values, torch.arange(length, device="cpu"))


def _select(source: Tensor, tag: Tag | None, indices: list[_Index]) -> tuple[Tag | None, int]:
    """Return the tag and the rank of `source[indices]`."""
    dims = [index.dim for index in indices]
    if not dims:
        return UNKNOWN, source.ndim
    rank = max(index.values.ndim for index in indices)
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    found = [_shifted(index.tag, start + rank - index.values.ndim) for index in indices]
    if not isinstance(tag, Rows) or tag.axis is None:
        found.append(tag)
    elif tag.axis in dims:
        at, length = dims.index(tag.axis), source.shape[tag.axis]
        # However a permutation was computed, each row still comes from one known record.
        if _is_permutation(indices[at].values, length):
            found[at] = None
        found.append(_picked(tag, length, indices[at], start + rank))
    else:
        kept = tag.axis - sum(dim < tag.axis for dim in dims)
        found.append(tag.on(kept + rank if kept >= start else kept))
    return _join(found), source.ndim - len(dims) + rank


def _hides_records(tag: Tag | None, inputs: list[Input]) -> bool:
    """Return whether `tag` is a guess although records took part, as labels that happen to be a permutation do."""
    return isinstance(tag, Rows) and tag.guess and any(is_private(given.tag) for given in inputs)


def _index(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    source = call.get("self")
    if call.get("mask") is not None and call.get("mask").shape != source.shape:
        return UNKNOWN
    tag, rank = _select(source, _tag(inputs, source), _indices(call, inputs))
    return tag if rank == out.ndim and not _hides_records(tag, inputs) else UNKNOWN


def _likely_axes(call: Operation, inputs: list[Input], indices: list[_Index]) -> list[int]:
    """Return the destination's axes, the likeliest to hold the records first. By chance, several may fit."""
    masked, dim = [], 0
    for index in call.get("indices") or ():
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask and isinstance(tag := _tag(inputs, index), Rows) and tag.axis is not None:
            masked.append(dim + tag.axis)
        dim += index.ndim if is_mask else 1
    # An index such as `arange(B)` numbers the records, whereas one that is read from them picks within a record.
    read = [index.dim for index in indices if is_private(index.tag)]
    return sorted(range(call.get("self").ndim), key=lambda axis: (axis not in masked, axis in read))


def _put(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    """Find rows for the destination under which every written value lands in its own record's row."""
    target, indices = call.get("self"), _indices(call, inputs)
    values = next((call.get(name) for name in ("values", "source", "value") if name in call.values), None)
    written, own = _tag(inputs, values), _tag(inputs, target)
    known = next((given.tag for given in inputs if isinstance(given.tag, Rows)), None)
    if known is None or (written is None and any(isinstance(index.tag, Mixed) for index in indices)):
        return UNKNOWN
    size = known.batch.size
    candidates = [own] if own is not None else [
        leading_rows(known.batch, axis, inner=length // size, guess=True)
        for axis in _likely_axes(call, inputs, indices)
        if (length := target.shape[axis]) and length % size == 0
    ]  # fmt: skip
    for rows in candidates:
        region, rank = _select(target, rows, indices)
        joined = _join([region, _shifted(written, rank - getattr(values, "ndim", 0))])
        if isinstance(rows, Rows) and joined is not UNKNOWN and not _hides_records(joined, inputs):
            return rows._replace(guess=rows.guess and (not isinstance(joined, Rows) or joined.guess))
    return UNKNOWN


def _gather(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    source, (index,) = call.get("self"), _indices(call, inputs)
    rows = _tag(inputs, source)
    if isinstance(rows, Rows) and rows.axis == index.dim:
        rows = _picked(rows, source.shape[index.dim], index, out.ndim)
    elif isinstance(rows, Rows) and rows.axis is not None and source.shape[rows.axis] != out.shape[rows.axis]:
        return UNKNOWN
    return _join([rows, index.tag])


def _nonzero(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    return _hits(inputs[0].tensor, inputs[0].tag, out) if isinstance(inputs[0].tag, Rows) else UNKNOWN


def _concatenate(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    stack = call.operator.name == "stack"
    dim = call.get("dim") % out.ndim
    pieces = [(piece, _tag(inputs, piece)) for piece in call.get("tensors") if piece.numel()]
    tagged = [tag for _, tag in pieces if isinstance(tag, Rows)]
    if len(tagged) < len(inputs):
        return UNKNOWN
    if all(rows.axis is not None and (stack or rows.axis != dim) for rows in tagged):
        return _join([_shifted(rows, stack and (rows.axis or 0) >= dim) for rows in tagged])

    first = tagged[0]
    split = first.batch.part_of is not None and any(rows.batch is not first.batch for rows in tagged)
    batch = first.batch.part_of[0] if split and first.batch.part_of else first.batch
    owners = []
    for piece, tag in pieces:
        length = 1 if stack else piece.shape[dim]
        rows = tag if isinstance(tag, Rows) else first
        if (rows.axis is not None and (stack or rows.axis != dim)) or (
            tag is None and (split or length % (first.inner * first.slots))
        ):
            return UNKNOWN
        records = rows.row_owners(length)
        if split and rows.batch.part_of and rows.batch.part_of[0] is batch:
            records = torch.tensor(rows.batch.part_of[1], device="cpu")[records]
        elif joined := batch.join(rows.batch):
            batch = joined
        else:
            return UNKNOWN
        owners.append(records)
    whole = rows_with_owners(batch, dim, torch.cat(owners), all(rows.guess for rows in tagged))
    # Records of different lengths may be joined, if none comes twice and none with any rows is left out.
    is_each_once = len({rows.batch for rows in tagged}) == len(tagged) and all(rows.batch.size == 1 for rows in tagged)
    is_whole = is_each_once and len(call.get("tensors")) == batch.size
    return UNKNOWN if whole is None or (split and not is_whole and not is_even(whole)) else whole


def sorted_rows(call: Operation, given: Input, order: Tensor) -> Tag | None:
    """Return the rows of a sorted vector, which is how packed sequences order their lengths."""
    rows = given.tag
    if not isinstance(rows, Rows) or given.tensor.ndim != 1:
        return UNKNOWN
    return rows_with_owners(rows.batch, 0, rows.row_owners(len(order))[order.cpu()], rows.guess)


def _pack(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    padded, lengths = call.get("input"), call.get("lengths")
    axis = 0 if call.get("batch_first") else 1
    rows = _join([_tag(inputs, padded), _shifted(_tag(inputs, lengths), axis)])
    if not isinstance(rows, Rows) or rows.axis != axis:
        return UNKNOWN
    running = torch.arange(int(lengths.max()), device="cpu")[:, None] < lengths
    return rows_with_owners(rows.batch, 0, rows.row_owners(len(lengths)).expand_as(running)[running], rows.guess)


def _come_from(tensor: Tensor, tag: Tag | None, rows: Rows, owners: Tensor) -> bool:
    """Return whether the first elements of `tensor` come from the records `owners`, or from none."""
    if not isinstance(tag, Rows) or rows.batch.join(tag.batch) is None:
        return tag is None
    axis = tag.axis or 0
    places = torch.arange(len(owners), device="cpu") // tensor.shape[axis + 1 :].numel() % tensor.shape[axis]
    return torch.equal(tag.row_owners(tensor.shape[axis])[places], owners)


def _masked_scatter(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    target, mask, source = (call.get(name) for name in ("self", "mask", "source"))
    rows = _join([_shifted(_tag(inputs, tensor), out.ndim - tensor.ndim) for tensor in (target, mask)])
    # Which of a shared source's values a record got would depend on the records before it.
    if not isinstance(rows, Rows) or rows.axis is None or _tag(inputs, source) is None:
        return UNKNOWN
    owners = rows.row_owners(out.shape[rows.axis])[mask.expand_as(out).nonzero()[:, rows.axis].cpu()]
    return rows if _come_from(source, _tag(inputs, source), rows, owners) else UNKNOWN


def _ctc_loss(call: Operation, inputs: list[Input], out: Tensor) -> Tag | None:
    targets = call.get("targets")
    flat = targets.ndim == 1
    by_row = [given for given in inputs if not (flat and given.name == "targets")]
    rows = _join([_shifted(given.tag, -(given.name == "log_probs")) for given in by_row])
    if not isinstance(rows, Rows) or rows.axis != 0:
        return UNKNOWN
    owners = rows.row_owners(len(out)).repeat_interleave(torch.as_tensor(call.get("target_lengths")).cpu())
    return rows if not flat or _come_from(targets, _tag(inputs, targets), rows, owners) else UNKNOWN


SELECTION_RULES: dict[str, SelectionRule] = {
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "masked_select"), _index),
    **dict.fromkeys(("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"), _put),
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss"), _ctc_loss),
    "gather": _gather,
    "masked_scatter": _masked_scatter,
    "nonzero": _nonzero,
    "cat": _concatenate,
    "stack": _concatenate,
    "_pack_padded_sequence": _pack,
}

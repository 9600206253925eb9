"""What becomes of the doubt about a joined batch's indices, in a call that has no rule in joined_rules.py."""

from dpgrad._base.torch_private import TO_COPY
from dpgrad.tracing.doubts import by_place
from dpgrad.tracing.joined_rows import are_row_counts
from dpgrad.tracing.joined_rules import Followed, offsets_of, with_doubt
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.scope import where
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, is_even

# These only pick or copy the entries of their first argument.
_PICKING = frozenset({"clone", TO_COPY, "index", "index_select", "masked_select", "gather", "flip", "repeat", "sort"})
_JOINING = frozenset({"cat", "stack"})
# An offset that both arguments have cancels in these.
_COMPARING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "sub"})


def as_joined(call: Operation, batch: Batch, ordinary: Followed) -> Followed:
    """Return what the ordinary rules have found for a call on the joined `batch`, with its operands' true doubts."""
    tag, inputs, constants = ordinary
    if isinstance(tag, Pooled):
        _note_unequal_total(batch, inputs[0])
    if isinstance(tag, Mixed) and _multiplies_by_adjacency(call, inputs):
        reason = f"{where()} multiplies by a matrix over all rows of the batch, such as an adjacency matrix"
        tag = Mixed(reason, remedy=f"Give the layer an edge_index, which dpgrad can follow. {ONE_BY_ONE}")
    # A record's number of rows is its own, however it was found.
    constants = [constant for constant in constants if not are_row_counts(constant.tensor, batch)]
    return Followed(tag, _with_doubts_after(call, inputs), constants)


def _with_doubts_after(call: Operation, inputs: list[Input]) -> list[Input]:
    """Return `inputs`, of which only those have `Offsets` whose entries the result holds unchanged."""
    all_offsets = [offsets_of(given.tag) for given in inputs]
    if not any(all_offsets):
        return inputs
    name = call.operator.name
    first = all_offsets[0]
    have_same_offsets = all(offsets is first for offsets in all_offsets)
    if first is not None and have_same_offsets:
        if name in _COMPARING and len(inputs) == 2 and first.are_comparable and call.get("alpha") in (1, None):
            return [with_doubt(given, None) for given in inputs]
        if name in _JOINING and len(inputs) == sum(bool(tensor.numel()) for tensor in call.get("tensors")):
            return inputs

    doubt = by_place(f"`{name}` in {where()}")
    # `Offsets` may be dropped later, so they must not take the place of another doubt.
    others = [given.tag for given in inputs if given.name != "self"]
    only_picks = name in _PICKING and not any(isinstance(tag, Rows) and tag.doubt for tag in others)
    doubted = []
    for given, offsets in zip(inputs, all_offsets, strict=True):
        is_unchanged = offsets is None or (only_picks and given.name == "self")
        doubted.append(given if is_unchanged else with_doubt(given, doubt))
    return doubted


def _multiplies_by_adjacency(call: Operation, inputs: list[Input]) -> bool:
    """Return whether a call multiplies rows by a square matrix of the records' that has no gradient."""
    if call.operator.name != "mm" or len(inputs) != 2 or not all(isinstance(given.tag, Rows) for given in inputs):
        return False
    matrix = inputs[0].tensor
    return matrix.shape[0] == matrix.shape[1] and not matrix.requires_grad


def _note_unequal_total(batch: Batch, summed: Input) -> None:
    """Note the numbers by which a loss must not divide a sum, if that is over unequal rows."""
    rows = summed.tag
    if isinstance(rows, Rows) and rows.axis is not None and summed.tensor.requires_grad and not is_even(rows):
        batch.unequal_totals.update((summed.tensor.shape[rows.axis], summed.tensor.numel()))

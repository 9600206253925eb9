"""Arguments with two records, for a model that is called on an empty batch.

A model may validate its input, so a gap is filled from a stand-in where possible. Values are made up for the gaps that
no stand-in fits, and for all gaps if the model fails on the stand-ins.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, copied, map_tensors, replaced
from dpgrad.capture.gaps import Gap, Path, as_dense_tensor, bag_offset_paths, filled_shape, find_gaps, matchings
from dpgrad.capture.record_lists import converted_lists, record_lists
from dpgrad.capture.stand_ins import RECORDS, StandIn, latest_empty_draw, packed_rows, record_rows
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.joined_rows import joined_rows
from dpgrad.tracing.storage import is_sparse, set_tag
from dpgrad.tracing.tags import Batch, Rows, leading_rows

# Where a Hugging Face model takes its token ids: `args[0]` or `kwargs["input_ids"]`.
_TOKEN_PATHS = ((0, 0), (1, "input_ids"))


def filled_arguments(module: nn.Module, arguments: Any, filler: Batch) -> Iterator[Any]:
    """Yield versions of (args, kwargs) whose gaps hold the records of `filler`, the most likely to work first."""
    assert filler.fills is not None
    latest = latest_empty_draw()
    stand_ins = filler.fills.stand_ins
    if not stand_ins and latest is not None:
        stand_ins = latest.stand_ins
    gaps = find_gaps(arguments, stand_ins, bag_offset_paths(module, arguments))
    integer_choices = _integers_to_try(module, gaps)
    # The record that stands in may happen to have no rows.
    if not all(isinstance(stand_in.full, Tensor) and not stand_in.full.numel() for stand_in in stand_ins):
        for matching in matchings(gaps, stand_ins):
            filled = _fill_gaps(arguments, gaps, matching, filler, integer_choices[0])
            yield from _with_lists_converted(module, filled, filler)
    no_stand_ins = [None] * len(gaps)
    for integers in integer_choices:
        yield _fill_gaps(arguments, gaps, no_stand_ins, filler, integers)


def _with_lists_converted(module: nn.Module, arguments: Any, filler: Batch) -> Iterator[Any]:
    """Yield `arguments` with their lists of records as the loop may have passed them, the likeliest first.

    An empty list does not show that the loop moves its items to the model's device, or makes floats of its images.
    """
    weight = next(module.parameters(), None)
    if weight is None or not record_lists(arguments, filler):
        yield arguments
        return

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(weight.device, copy=True)

    def cast(tensor: Tensor) -> Tensor:
        is_real = tensor.is_floating_point() or tensor.dtype is torch.uint8
        return tensor.to(weight.device, weight.dtype if is_real else tensor.dtype, copy=True)

    if not weight.is_cpu:
        yield converted_lists(arguments, filler, moved)
    yield arguments
    yield converted_lists(arguments, filler, cast)


def _integers_to_try(module: nn.Module, gaps: list[Gap]) -> list[list[int]]:
    """Return the values to try for made-up integers. Each attempt has one value for each gap."""
    values = (1, 0)  # A model may refuse a length of 0, or accept no id but 0.
    uniform_attempts = [[value] * len(gaps) for value in values]
    end_token = _end_token(module)
    if end_token is None:
        return uniform_attempts
    # A Hugging Face classifier may look for the end token.
    end_token_attempts = []
    for value in values:
        end_token_attempts.append([end_token if gap.path in _TOKEN_PATHS else value for gap in gaps])
    return end_token_attempts + uniform_attempts


def _end_token(module: nn.Module) -> int | None:
    """Return the id of a Hugging Face model's end-of-sequence token, if it has one that is in its vocabulary."""
    config = getattr(module, "config", None)
    token = getattr(config, "eos_token_id", None)
    vocabulary_size = getattr(config, "vocab_size", None)
    if isinstance(token, int) and isinstance(vocabulary_size, int) and 0 <= token < vocabulary_size:
        return token
    return None


def _fill_gaps(
    arguments: Any, gaps: list[Gap], matching: Sequence[StandIn | None], filler: Batch, integers: list[int]
) -> Any:
    """Return `arguments` with each gap filled from its stand-in in `matching`, or else with made-up values."""
    for gap, stand_in, integer in zip(gaps, matching, integers, strict=True):
        value = _made_up(gap, filler, integer) if stand_in is None else _from_stand_in(gap, stand_in, filler)
        arguments = _replaced_at(arguments, gap.path, value)
    return arguments


def _replaced_at(container: Any, path: Path, value: Any) -> Any:
    """Return a copy of `container` that has `value` at `path`."""
    if not path:
        return value
    key = path[0]
    item = (children(container) or {})[key]
    return replaced(container, {key: _replaced_at(item, path[1:], value)})


def _tagged_like(values: Tensor, empty: Tensor, rows: Rows | None) -> Tensor:
    """Return a copy of `values` that is tagged with `rows`, and has the device and dtype of `empty`."""
    tensor = values.detach().to(empty.device, empty.dtype, copy=True, memory_format=torch.contiguous_format)
    if empty.requires_grad:
        tensor += empty.sum()  # Keeps the result connected, in autograd's graph, to whatever made the argument.
    set_tag(tensor, rows)
    return follow(tensor)


def _rows_along(tensor: Tensor, axis: int, filler: Batch) -> Rows | None:
    """Return the rows of a tensor that has two equal records along `axis`. Offsets that give the end have none."""
    rows_per_record, left_over = divmod(tensor.shape[axis], RECORDS)
    if left_over or rows_per_record == 0:
        return None
    return leading_rows(filler, axis, inner=rows_per_record)


def _rows_of_stand_in(full: Tensor, stand_in: StandIn, filler: Batch) -> Rows | None:
    """Return the rows of `full`, which has the values of `stand_in`."""
    if stand_in.owners is None:
        return _rows_along(full, stand_in.axis, filler)
    rows = joined_rows(filler, stand_in.axis, stand_in.owners)
    return None if rows is None else rows.doubted(stand_in.doubt)


def _made_up(gap: Gap, filler: Batch, integer: int) -> Any:
    """Return two made-up records for `gap`: `integer` for integers, and ones for other tensors.

    A gap that is no dense tensor or packed sequence stays empty.
    """
    empty = gap.value
    if isinstance(empty, PackedSequence):
        data = _made_up(gap._replace(value=empty.data), filler, integer)
        batch_sizes = torch.tensor([RECORDS], device="cpu")
        return PackedSequence._make((data, batch_sizes, None, None))
    if not isinstance(empty, Tensor) or empty.is_nested or empty.layout is not torch.strided:
        return empty
    if gap.is_offsets:
        offsets = torch.arange(RECORDS + len(empty), device="cpu")
        return _tagged_like(offsets, empty, _rows_along(offsets, 0, filler))
    if 0 not in empty.shape:
        return empty
    value = 1 if empty.is_floating_point() or empty.dtype is torch.bool else integer
    values = torch.full(filled_shape(empty.shape), value, device="cpu")
    record_axis = empty.shape.index(0)
    return _tagged_like(values, empty, leading_rows(filler, record_axis))


def _from_stand_in(gap: Gap, stand_in: StandIn, filler: Batch) -> Any:
    """Return the stand-in's records with the type, device and shape that the loop has given `gap`."""
    empty, full = gap.value, stand_in.full
    if isinstance(empty, PackedSequence):
        full = full.to(empty.data.device)
        data = _tagged_like(full.data, empty.data, packed_rows(full, filler, stand_in.owners))
        return PackedSequence._make((data, *full[1:]))
    dense = as_dense_tensor(full)
    if not isinstance(empty, Tensor):
        return _tagged_items(full, filler)
    if isinstance(full, Tensor) and is_sparse(full):
        sparse = full.to(empty.device, empty.dtype, copy=True)
        set_tag(sparse, _rows_of_stand_in(full, stand_in, filler))
        return follow(sparse)
    if dense is None:
        return copied(full)
    if empty.shape == getattr(stand_in.empty, "shape", None) or 0 not in empty.shape:
        return _tagged_like(dense, empty, _rows_of_stand_in(dense, stand_in, filler))
    return _resized_to_fit(dense, stand_in.axis, empty, filler)


def _resized_to_fit(full: Tensor, full_axis: int, empty: Tensor, filler: Batch) -> Tensor:
    """Return two records for `empty`, which the loop has reshaped, cropped or padded.

    The values of the first record in `full` are cut off, or repeated, to fit.
    """
    record_axis = empty.shape.index(0)
    record_shape = filled_shape((*empty.shape[:record_axis], *empty.shape[record_axis + 1 :]))
    rows_per_record = max(full.shape[full_axis] // RECORDS, 1)
    values = full.narrow(full_axis, 0, rows_per_record).flatten()
    cyclic_index = torch.arange(record_shape.numel(), device=values.device) % len(values)
    record = values[cyclic_index].view(record_shape)
    records = torch.stack([record] * RECORDS, record_axis)
    return _tagged_like(records, empty, leading_rows(filler, record_axis))


def _tagged_items(full: Any, filler: Batch) -> Any:
    """Return a copy of a container. If it has an item for each record, the tensors in each are tagged with that one."""
    items = children(full) or {}
    if len(items) != RECORDS:
        return copied(full)
    tagged = {}
    for record, (key, item) in enumerate(items.items()):
        tagged[key] = _tagged_as_record(copied(item), filler, record)
    return replaced(full, tagged)


def _tagged_as_record(item: Any, filler: Batch, record: int) -> Any:
    return map_tensors(lambda tensor: _tagged_like(tensor, tensor, record_rows(filler, record)), item)

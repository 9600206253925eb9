"""Arguments with two records, for a model that is called on none.

Where it can, this uses the two copies of a real record that the loader collates for an empty draw, because a model
may validate its input. Only the rest is made up.
"""

import weakref
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, copied, find_tensors, is_sequence, map_tensors, replaced
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, leading_rows, rows_with_owners

#: How many records stand in.
RECORDS = 2
_MOST_MATCHINGS = 8

_Path = tuple[Any, ...]


class StandIn(NamedTuple):
    """One part of an empty draw."""

    #: Its key or attribute in the batch, if it has a name.
    name: str | None
    #: What the training loop got.
    empty: Any
    #: The same with two copies of a record, and without tags.
    full: Any
    axis: int


_offered: list["weakref.ref[Batch]"] = []


def offer(batch: Batch) -> None:
    """Let the stand-ins of an empty draw also serve arguments that have lost their tags."""
    _offered[:] = [weakref.ref(batch)]


def empty_draw_in(arguments: Any) -> Batch | None:
    """Return the latest empty draw if it has yet to be stepped on, and `arguments` have an empty list but no tensor."""
    latest = _offered[0]() if _offered else None
    if latest is None or latest.piece is None or latest.piece.draw.spent or find_tensors(arguments):
        return None
    return latest if _gaps(arguments, latest.stand_ins, []) else None


def record_rows(batch: Batch, record: int) -> Rows:
    """Return the tag of a tensor that comes from one record of `batch`."""
    return leading_rows(batch if batch.size == 1 else batch.part(range(record, record + 1)))


def packed_rows(packed: PackedSequence, batch: Batch) -> Rows | None:
    """Return the rows of the data of `packed`, which has a sequence for each record."""
    if batch.size <= 1:
        return leading_rows(batch)
    places = torch.arange(batch.size, device="cpu")
    order = places if packed.sorted_indices is None else packed.sorted_indices.cpu()
    running = places < packed.batch_sizes[:, None]
    return rows_with_owners(batch, 0, order.expand_as(running)[running])


def filled_arguments(module: nn.Module, arguments: Any, filler: Batch) -> Iterator[Any]:
    """Yield ways to give `arguments` the records of `filler`, the likeliest first."""
    assert filler.fills is not None
    latest = _offered[0]() if _offered else None
    stand_ins = filler.fills.stand_ins or (latest.stand_ins if latest else [])
    gaps = _gaps(arguments, stand_ins, _offsets(module, arguments))
    integers = _integers(module, gaps)
    if stand_ins:
        for matching in _matchings(gaps, stand_ins):
            yield _filled(arguments, gaps, matching, filler, integers[0])
    for values in integers:
        yield _filled(arguments, gaps, [None] * len(gaps), filler, values)


class _Gap(NamedTuple):
    """An argument with no records in it."""

    path: _Path
    value: Any
    is_offsets: bool


def _walk(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    items = None if isinstance(value, PackedSequence) else children(value)
    if not items:
        yield path, value
    for key, item in (items or {}).items():
        yield from _walk(item, (*path, key))


def _offsets(module: nn.Module, arguments: Any) -> list[_Path]:
    """Return where `arguments` seem to have an EmbeddingBag's offsets: right after its flat ids."""
    if not any(isinstance(layer, nn.EmbeddingBag) for layer in module.modules()):
        return []
    tensors = [(path, value) for path, value in _walk(arguments) if isinstance(value, Tensor)]
    vectors = [path for path, value in tensors if value.ndim == 1 and len(value) < 2 and not value.is_floating_point()]
    return [path for path in vectors if "offset" in str(path[-1])] or vectors[1::2]


def _gaps(arguments: Any, stand_ins: list[StandIn], offsets: list[_Path]) -> list[_Gap]:
    def is_gap(path: _Path, value: Any) -> bool:
        if isinstance(value, PackedSequence):
            return not len(value.data)
        if isinstance(value, (Tensor, np.ndarray)):
            is_given = any(value is stand_in.empty for stand_in in stand_ins)
            return is_given or path in offsets or (not getattr(value, "is_nested", False) and 0 in value.shape)
        return len(path) > 1 and (is_sequence(value) or isinstance(value, dict)) and not len(value)

    return [_Gap(path, value, path in offsets) for path, value in _walk(arguments) if is_gap(path, value)]


def _integers(module: nn.Module, gaps: list[_Gap]) -> list[list[int]]:
    """Return the values to try for made-up integers, with one for each gap."""
    # Lengths may not be 0, and ids may have to be.
    attempts = [[value] * len(gaps) for value in (1, 0)]
    config = getattr(module, "config", None)
    end, vocabulary = getattr(config, "eos_token_id", None), getattr(config, "vocab_size", None)
    if not isinstance(end, int) or not isinstance(vocabulary, int) or not 0 <= end < vocabulary:
        return attempts
    # A Hugging Face classifier may look for the end token.
    are_tokens = [gap.path in ((0, 0), (1, "input_ids")) for gap in gaps]
    ending = [[end if is_tokens else value for is_tokens in are_tokens] for value in (1, 0)]
    return ending + attempts


def _likeness(gap: _Gap, stand_in: StandIn) -> tuple[bool, ...] | None:
    """Return how likely it is that the loop made `gap` from `stand_in`, as a key to sort by. None if it cannot have."""
    value, empty = gap.value, stand_in.empty
    # A cast or a move hands on the very same tag, and each part of a draw has its own.
    tags = [tag_of(each) for each in (value, empty) if isinstance(each, Tensor)]
    is_derived = len(tags) == 2 and tags[0] is not None and tags[0] is tags[1]
    identity = value is empty, is_derived, gap.path[-1] == stand_in.name
    if isinstance(value, PackedSequence) or isinstance(empty, PackedSequence):
        return identity if type(value) is type(empty) else None
    if not isinstance(value, (Tensor, np.ndarray)):
        # An empty list may as well be an option of the model, so a list of the draw must have tensors to replace it.
        could_be = not isinstance(empty, (Tensor, np.ndarray)) and (any(identity) or find_tensors(stand_in.full))
        return identity if could_be else None
    numbers = _numbers(stand_in.full)
    if numbers is None or value is empty:
        return identity if value is empty else None
    if not isinstance(value, Tensor) or value.layout is not torch.strided or not numbers.numel():
        return None
    same_shape = value.shape == getattr(empty, "shape", None)
    same_count = numbers.numel() == torch.Size(size or RECORDS for size in value.shape).numel()
    same_kind = value.is_floating_point() == numbers.is_floating_point()
    if gap.is_offsets and not (is_derived or (same_shape and numbers[0] == 0)):
        return None
    if not (is_derived or same_shape or same_count or (same_kind and value.ndim == numbers.ndim)):
        return None
    return *identity, same_shape, same_count, same_kind, value.dtype == numbers.dtype


def _numbers(value: Any) -> Tensor | None:
    """Return `value` as a dense tensor, if it is a regular array of numbers."""
    if isinstance(value, Tensor):
        return value if value.layout is torch.strided and not value.is_nested else None
    try:
        return torch.as_tensor(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        return None


def _matchings(gaps: list[_Gap], stand_ins: list[StandIn]) -> Iterator[tuple[StandIn | None, ...]]:
    """Yield a stand-in, or None, for each gap. Between equals, arguments are taken to come in the batch's order."""
    choices: list[list[StandIn | None]] = []
    taken: set[int] = set()
    for gap in gaps:
        scores = {place: score for place, each in enumerate(stand_ins) if (score := _likeness(gap, each)) is not None}
        ranked = sorted(scores, key=lambda place: (scores[place], place not in taken, -place), reverse=True)
        if ranked and scores[ranked[0]][0]:
            del ranked[1:]
        taken.update(ranked[:1])
        likely: list[StandIn | None] = [stand_ins[place] for place in ranked]
        choices.append(likely if likely and isinstance(gap.value, Tensor) else [*likely, None])
    return islice(product(*choices), _MOST_MATCHINGS)


def _filled(arguments: Any, gaps: list[_Gap], matching: Any, filler: Batch, integers: list[int]) -> Any:
    for gap, stand_in, integer in zip(gaps, matching, integers, strict=True):
        value = _made_up(gap, filler, integer) if stand_in is None else _real(gap, stand_in, filler)
        arguments = _put(arguments, gap.path, value)
    return arguments


def _put(container: Any, path: _Path, value: Any) -> Any:
    if not path:
        return value
    inner = (children(container) or {})[path[0]]
    return replaced(container, {path[0]: _put(inner, path[1:], value)})


def _tagged(values: Tensor, empty: Tensor, rows: Rows | None) -> Tensor:
    """Return a copy of `values` with `rows`, to be used in place of `empty`."""
    tensor = values.detach().to(empty.device, empty.dtype, copy=True, memory_format=torch.contiguous_format)
    if empty.requires_grad:
        tensor += empty.sum()  # Keeps the way back to whatever made the argument.
    set_tag(tensor, rows)
    return follow(tensor)


def _rows(tensor: Tensor, axis: int, filler: Batch) -> Rows | None:
    """Return the rows of a tensor that has two equal records along `axis`. Offsets with an end have none."""
    each, rest = divmod(tensor.shape[axis], RECORDS)
    return None if rest or not each else leading_rows(filler, axis, inner=each)


def _made_up(gap: _Gap, filler: Batch, integer: int) -> Any:
    empty = gap.value
    if isinstance(empty, PackedSequence):
        data = _made_up(gap._replace(value=empty.data), filler, integer)
        return PackedSequence._make((data, torch.tensor([RECORDS], device="cpu"), None, None))
    if not isinstance(empty, Tensor) or empty.is_nested or empty.layout is not torch.strided:
        return empty
    if gap.is_offsets:
        offsets = torch.arange(RECORDS + len(empty))
        return _tagged(offsets, empty, _rows(offsets, 0, filler))
    if 0 not in empty.shape:
        return empty
    value = 1 if empty.is_floating_point() or empty.dtype is torch.bool else integer
    values = torch.full([size or RECORDS for size in empty.shape], value)
    return _tagged(values, empty, leading_rows(filler, empty.shape.index(0)))


def _real(gap: _Gap, stand_in: StandIn, filler: Batch) -> Any:
    """Return the stand-in's records with the type, device and shape that the loop has given `gap`."""
    empty, full = gap.value, stand_in.full
    if isinstance(empty, PackedSequence):
        full = full.to(empty.data.device)
        return PackedSequence._make((_tagged(full.data, empty.data, packed_rows(full, filler)), *full[1:]))
    numbers = _numbers(full)
    if not isinstance(empty, Tensor):
        return _real_items(full, filler)
    if numbers is None:
        return copied(full)
    if empty.shape == getattr(stand_in.empty, "shape", None) or 0 not in empty.shape:
        return _tagged(numbers, empty, _rows(numbers, stand_in.axis, filler))
    # The loop has reshaped, cropped or padded it. The record's values are cut off, or repeated, to fit.
    axis = empty.shape.index(0)
    shape = torch.Size(size or RECORDS for size in (*empty.shape[:axis], *empty.shape[axis + 1 :]))
    record = numbers.narrow(stand_in.axis, 0, max(numbers.shape[stand_in.axis] // RECORDS, 1)).flatten()
    record = record[torch.arange(shape.numel(), device=record.device) % len(record)].view(shape)
    return _tagged(torch.stack([record] * RECORDS, axis), empty, leading_rows(filler, axis))


def _real_items(full: Any, filler: Batch) -> Any:
    """Return a copy of a list with an item for each record."""
    items = children(full) or {}
    if len(items) != RECORDS:
        return copied(full)

    def own(item: Any, record: int) -> Any:
        return map_tensors(lambda tensor: _tagged(tensor, tensor, record_rows(filler, record)), copied(item))

    return replaced(full, {key: own(item, record) for record, (key, item) in enumerate(items.items())})

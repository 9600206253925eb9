"""Arguments with two records, for a model that is called on an empty batch.

A *gap* is an argument that has no records in it. A model may validate its input, so a gap is filled, where possible,
from a *stand-in*: two copies of a real record, which the loader collates for each part of an empty draw. Values are
made up only for the gaps that no stand-in fits.
"""

import weakref
from collections.abc import Iterator, Sequence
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
# How many ways of assigning stand-ins to gaps are tried.
_MAX_MATCHINGS = 8
# Where a Hugging Face model takes its token ids: `args[0]` or `kwargs["input_ids"]`.
_TOKEN_PATHS = ((0, 0), (1, "input_ids"))

# The keys that lead from (args, kwargs) to a value.
Path = tuple[Any, ...]


class StandIn(NamedTuple):
    """One part of an empty draw."""

    #: Its key or attribute in the batch, if it has a name.
    name: str | None
    #: What the training loop got.
    empty: Any
    #: The same with two copies of a record, and without tags.
    full: Any
    #: The axis of `full` that holds the records.
    axis: int


# The latest empty draw, if there has been one.
_offered: list["weakref.ref[Batch]"] = []


def offer(batch: Batch) -> None:
    """Remember `batch` as the latest empty draw, so that its stand-ins can fill arguments that have lost their tags."""
    _offered[:] = [weakref.ref(batch)]


def latest_empty_draw() -> Batch | None:
    """Return the batch that was last passed to `offer`, if it is still alive."""
    return _offered[0]() if _offered else None


def empty_draw_in(arguments: Any) -> Batch | None:
    """Return the latest empty draw if it has yet to be stepped on, and `arguments` have an empty list but no tensor."""
    latest = latest_empty_draw()
    if latest is None or latest.piece is None or latest.piece.draw.spent:
        return None
    if find_tensors(arguments):
        return None
    has_gaps = bool(find_gaps(arguments, latest.stand_ins, offset_paths=[]))
    return latest if has_gaps else None


def record_rows(batch: Batch, record: int) -> Rows:
    """Return the tag of a tensor that comes from one record of `batch`."""
    if batch.size == 1:
        return leading_rows(batch)
    return leading_rows(batch.part(range(record, record + 1)))


def packed_rows(packed: PackedSequence, batch: Batch) -> Rows | None:
    """Return the rows of the data of `packed`, which has a sequence for each record."""
    if batch.size <= 1:
        return leading_rows(batch)
    places = torch.arange(batch.size, device="cpu")
    longest_first = places if packed.sorted_indices is None else packed.sorted_indices.cpu()
    # The data holds one time step after another, each with a row for every sequence that has not yet ended.
    has_not_ended = places < packed.batch_sizes[:, None]
    owners = longest_first.expand_as(has_not_ended)[has_not_ended]
    return rows_with_owners(batch, 0, owners)


def filled_arguments(module: nn.Module, arguments: Any, filler: Batch) -> Iterator[Any]:
    """Yield versions of (args, kwargs) whose gaps hold the records of `filler`, the most likely to work first."""
    assert filler.fills is not None
    latest = latest_empty_draw()
    stand_ins = filler.fills.stand_ins
    if not stand_ins and latest is not None:
        stand_ins = latest.stand_ins
    gaps = find_gaps(arguments, stand_ins, bag_offset_paths(module, arguments))
    integer_choices = _integers_to_try(module, gaps)
    if stand_ins:
        for matching in matchings(gaps, stand_ins):
            yield _fill_gaps(arguments, gaps, matching, filler, integer_choices[0])
    no_stand_ins = [None] * len(gaps)
    for integers in integer_choices:
        yield _fill_gaps(arguments, gaps, no_stand_ins, filler, integers)


# --- Finding the gaps ---


class Gap(NamedTuple):
    """An argument with no records in it."""

    path: Path
    value: Any
    #: Whether it seems to be an EmbeddingBag's offsets, which have one element even for no bags if they give the end.
    is_offsets: bool


def _walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each leaf in `value`. Empty containers and packed sequences are leaves."""
    items = None if isinstance(value, PackedSequence) else children(value)
    if not items:
        yield path, value
        return
    for key, item in items.items():
        yield from _walk(item, (*path, key))


def bag_offset_paths(module: nn.Module, arguments: Any) -> list[Path]:
    """Return where `arguments` seem to have an EmbeddingBag's offsets."""
    if not any(isinstance(layer, nn.EmbeddingBag) for layer in module.modules()):
        return []
    vector_paths = []
    for path, value in _walk(arguments):
        is_short_vector = isinstance(value, Tensor) and value.ndim == 1 and len(value) < 2
        if is_short_vector and not value.is_floating_point():
            vector_paths.append(path)
    named_offsets = [path for path in vector_paths if "offset" in str(path[-1])]
    # Without such a name, each vector of flat ids is taken to be followed by its offsets.
    return named_offsets or vector_paths[1::2]


def find_gaps(arguments: Any, stand_ins: list[StandIn], offset_paths: list[Path]) -> list[Gap]:
    """Return the arguments that have no records in them, in order."""
    gaps = []
    for path, value in _walk(arguments):
        is_offsets = path in offset_paths
        if _is_gap(path, value, stand_ins, is_offsets):
            gaps.append(Gap(path, value, is_offsets))
    return gaps


def _is_gap(path: Path, value: Any, stand_ins: list[StandIn], is_offsets: bool) -> bool:
    if isinstance(value, PackedSequence):
        return len(value.data) == 0
    if isinstance(value, (Tensor, np.ndarray)):
        is_part_of_draw = any(value is stand_in.empty for stand_in in stand_ins)
        if is_part_of_draw or is_offsets:
            return True
        is_nested = getattr(value, "is_nested", False)
        return not is_nested and 0 in value.shape
    is_argument = len(path) > 1  # A shorter path leads to `args` or `kwargs` itself.
    is_container = is_sequence(value) or isinstance(value, dict)
    return is_argument and is_container and len(value) == 0


def filled_shape(empty_shape: Sequence[int]) -> torch.Size:
    """Return `empty_shape` with `RECORDS` in place of each 0."""
    return torch.Size(size or RECORDS for size in empty_shape)


# --- Matching stand-ins to gaps ---


def as_dense_tensor(value: Any) -> Tensor | None:
    """Return `value` as a dense tensor, if it is a regular array of numbers."""
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return value if is_dense else None
    try:
        return torch.as_tensor(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        return None


def _share_a_tag(first: Any, second: Any) -> bool:
    """Return whether both are tensors with the very same tag object.

    A cast or a move to another device hands that object on, and each part of a draw has its own.
    """
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    tag = tag_of(first)
    return tag is not None and tag is tag_of(second)


def _match_score(gap: Gap, stand_in: StandIn) -> tuple[bool, ...] | None:
    """Return how likely it is that the loop made `gap` from `stand_in`, or None if it cannot have.

    The score is a key to sort by. It has the strongest evidence first, which is that they are the same object.
    """
    value, empty = gap.value, stand_in.empty
    is_same_object = value is empty
    same_tag = _share_a_tag(value, empty)
    same_name = gap.path[-1] == stand_in.name
    identity = (is_same_object, same_tag, same_name)

    if isinstance(value, PackedSequence) or isinstance(empty, PackedSequence):
        return identity if type(value) is type(empty) else None
    if not isinstance(value, (Tensor, np.ndarray)):
        if isinstance(empty, (Tensor, np.ndarray)):
            return None
        # An empty list may as well be an option of the model. So a list of the draw replaces it only if something
        # identifies the two, or if that list has tensors.
        return identity if any(identity) or find_tensors(stand_in.full) else None

    full = as_dense_tensor(stand_in.full)
    if is_same_object:
        return identity
    if full is None or not isinstance(value, Tensor) or value.layout is not torch.strided or not full.numel():
        return None
    same_shape = value.shape == getattr(empty, "shape", None)
    same_count = full.numel() == filled_shape(value.shape).numel()
    same_kind = value.is_floating_point() == full.is_floating_point()
    same_dtype = value.dtype == full.dtype
    if gap.is_offsets:
        could_match = same_tag or (same_shape and bool(full[0] == 0))  # Offsets start at 0.
    else:
        could_match = same_tag or same_shape or same_count or (same_kind and value.ndim == full.ndim)
    if not could_match:
        return None
    return (*identity, same_shape, same_count, same_kind, same_dtype)


def _ranked_stand_ins(gap: Gap, stand_ins: list[StandIn], taken: set[int]) -> list[int]:
    """Return the indices of the stand-ins that may fill `gap`, the best first.

    Between equal scores, arguments are taken to come in the batch's order: the earliest stand-in that is not `taken`
    by an earlier gap goes first.
    """
    scores = {}
    for index, stand_in in enumerate(stand_ins):
        score = _match_score(gap, stand_in)
        if score is not None:
            scores[index] = score
    if not scores:
        return []
    ranked = sorted(scores, key=lambda index: (scores[index], index not in taken, -index), reverse=True)
    best_is_same_object = scores[ranked[0]][0]
    return ranked[:1] if best_is_same_object else ranked


def matchings(gaps: list[Gap], stand_ins: list[StandIn]) -> Iterator[tuple[StandIn | None, ...]]:
    """Yield the likeliest assignments of a stand-in, or None, to each gap."""
    choices_by_gap = []
    taken: set[int] = set()
    for gap in gaps:
        ranked = _ranked_stand_ins(gap, stand_ins, taken)
        if ranked:
            taken.add(ranked[0])
        choices: list[StandIn | None] = [stand_ins[index] for index in ranked]
        if not choices or not isinstance(gap.value, Tensor):
            choices.append(None)
        choices_by_gap.append(choices)
    return islice(product(*choices_by_gap), _MAX_MATCHINGS)


# --- Filling the gaps ---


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
        offsets = torch.arange(RECORDS + len(empty))
        return _tagged_like(offsets, empty, _rows_along(offsets, 0, filler))
    if 0 not in empty.shape:
        return empty
    value = 1 if empty.is_floating_point() or empty.dtype is torch.bool else integer
    values = torch.full(filled_shape(empty.shape), value)
    record_axis = empty.shape.index(0)
    return _tagged_like(values, empty, leading_rows(filler, record_axis))


def _from_stand_in(gap: Gap, stand_in: StandIn, filler: Batch) -> Any:
    """Return the stand-in's records with the type, device and shape that the loop has given `gap`."""
    empty, full = gap.value, stand_in.full
    if isinstance(empty, PackedSequence):
        full = full.to(empty.data.device)
        data = _tagged_like(full.data, empty.data, packed_rows(full, filler))
        return PackedSequence._make((data, *full[1:]))
    dense = as_dense_tensor(full)
    if not isinstance(empty, Tensor):
        return _tagged_items(full, filler)
    if dense is None:
        return copied(full)
    if empty.shape == getattr(stand_in.empty, "shape", None) or 0 not in empty.shape:
        return _tagged_like(dense, empty, _rows_along(dense, stand_in.axis, filler))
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

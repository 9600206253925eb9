"""Finding the records in a model's arguments.

The private loader's tensors are tagged already. Any other tensor is taken to hold records if it has the batch's size on
the axis that `batch_first` declares, unless it looks like something that all records share.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, find_tensors, map_tensors
from dpgrad._base.torch_private import version_of
from dpgrad.capture.gaps import empty_draw_in
from dpgrad.capture.input_gradients import note_tagged_copy
from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.sources import UntraceableError, find_source
from dpgrad.capture.stand_ins import packed_rows
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.doubts import by_place, came_back
from dpgrad.tracing.escapes import may_have_come_back
from dpgrad.tracing.lent_memory import check_lent
from dpgrad.tracing.origins import Origin, origin_of, seems_random
from dpgrad.tracing.places import is_by_place
from dpgrad.tracing.scope import drawn_batch, where
from dpgrad.tracing.storage import is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, Tag, is_private, leading_rows

#: The keys that lead from (args, kwargs) to a tensor.
Path = tuple[Any, ...]


def known_batch(arguments: Any) -> Batch | None:
    """Return the batch that some argument is already known to come from."""
    tags = [tag_of(tensor) for tensor in find_tensors(arguments)]
    row_tags = [tag for tag in tags if isinstance(tag, Rows)]
    if not row_tags:
        return None
    batch = min(row_tags, key=lambda rows: rows.guess).batch  # The first that is no guess, if there is one.
    if batch.part_of is None:
        return batch
    # A list with a tensor for each record holds all those records, though each tensor is tagged with only one.
    parts = dict.fromkeys(rows.batch for rows in row_tags if rows.batch.whole is batch.whole and not rows.guess)
    held = dict.fromkeys(position for part in parts for position in part.positions)
    if len(parts) <= 1:
        return next(iter(parts), batch)
    return batch.whole if len(held) == batch.whole.size else batch.whole.part(list(held))


def declare_batch(module: nn.Module, arguments: Any, batch_first: bool, shared: set[Path]) -> tuple[Batch | None, Any]:
    """Return the batch of (args, kwargs), and them with tagged copies of the untagged tensors that hold records.

    Such a tensor is taken to have the records on the declared axis. `shared` is kept from call to call: see
    `_row_tags`.
    """
    batch = known_batch(arguments)
    candidates = _untagged_candidates(arguments)
    axis = 0 if batch_first else 1
    if batch is not None:
        tags = _row_tags(candidates, batch, axis, shared) if batch.size else {}
        tags = _with_doubts(candidates, tags, batch)
        return batch, _with_tags(arguments, tags)
    if any(map(_is_empty_chunk, find_tensors(arguments))) and not candidates:
        return Batch(0, is_empty_selection=True), arguments
    if not candidates:
        return empty_draw_in(arguments), arguments
    if any(is_private(tag_of(tensor)) for tensor in find_tensors(arguments)):
        return None, arguments

    packed_sequences = _packed_sequences(arguments)
    if packed_sequences:
        batch = Batch(int(packed_sequences[0].batch_sizes[0]))
        tags = {id(packed.data): packed_rows(packed, batch) for packed in packed_sequences}
        return batch, _with_tags(arguments, tags)
    bag_count = _bag_count(module, list(candidates.values()))
    if bag_count is not None:
        return Batch(bag_count), arguments

    main = _main_argument(candidates, axis)
    batch = Batch(_size(main, axis), is_empty_selection=origin_of(main) is Origin.EMPTY_SELECTION)
    tags = _row_tags(candidates, batch, axis, shared)
    tags[id(main)] = leading_rows(batch, _record_axis(main, axis))
    return batch, _with_tags(arguments, tags)


def write_back(given: Any, used: Any) -> None:
    """Copy into the caller's tensors, `given`, what the model has written into their tagged copies, `used`."""
    for original, copy in zip(find_tensors(given), find_tensors(used), strict=False):
        if copy is original or copy.shape != original.shape:
            continue
        was_written = not copy.is_inference() and version_of(copy) != 0  # An inference tensor has no version.
        if was_written:
            original.copy_(copy)


def doubt_about_arguments(arguments: Any, known: Batch | None) -> str | None:
    """Return the doubt about a model's results, if an untagged argument may hold values that left the drawn batch."""
    known_rows = None if known is None else leading_rows(known)
    batch = drawn_batch(known_rows)
    if batch is None:
        return None
    for value in _leaves(arguments):
        if isinstance(value, Tensor) and is_tagged(value):
            check_lent(value)
            continue
        # With no tag on any argument, these may be the records' own text, tokenised.
        if known is None and batch.has_text and isinstance(value, Tensor):
            return came_back("the loader yields text", _describe_call())
        where_values_left = may_have_come_back(batch, value)
        if where_values_left:
            return came_back(where_values_left, _describe_call())
    return None


def _is_empty_chunk(tensor: Tensor) -> bool:
    """Return whether `tensor` is a view of none of a batch's records, as `tensor_split` gives for a small draw."""
    return not tensor.numel() and is_tagged(tensor) and tag_of(tensor) is None


def _describe_call() -> str:
    return f"the call of the model in {where()}"


# --- Walking the arguments ---


def _leaves(value: Any) -> list[Any]:
    """Return everything in `value` that is not a container."""
    items = children(value)
    if items is None:
        return [value]
    leaves = []
    for item in items.values():
        leaves += _leaves(item)
    return leaves


def _packed_sequences(value: Any) -> list[PackedSequence]:
    if isinstance(value, PackedSequence):
        return [value]
    found = []
    for item in (children(value) or {}).values():
        found += _packed_sequences(item)
    return found


def _untagged_candidates(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Return the untagged tensors in `value` that could have rows, by their paths."""
    if isinstance(value, Tensor):
        is_weight = isinstance(value, nn.Parameter) and (value.requires_grad or find_tracked(value) is not None)
        could_have_rows = value.ndim > 0 and value.layout is torch.strided and not is_weight
        return {path: value} if could_have_rows and not is_tagged(value) else {}
    candidates = {}
    for key, item in (children(value) or {}).items():
        candidates.update(_untagged_candidates(item, (*path, key)))
    return candidates


# --- Finding the number of records ---


def _record_axis(tensor: Tensor, axis: int) -> int:
    """Return the declared `axis`, or the last one of a tensor that has too few, as a vector of labels does."""
    return min(axis, tensor.ndim - 1)


def _size(tensor: Tensor, axis: int) -> int:
    """Return how many records `tensor` has, if it has any."""
    return tensor.shape[_record_axis(tensor, axis)]


def _bag_count(module: nn.Module, tensors: list[Tensor]) -> int | None:
    """Return the number of bags, if the arguments start with an EmbeddingBag's flat ids and their offsets."""
    if len(tensors) < 2:
        return None
    ids, offsets = tensors[:2]
    if any(tensor.ndim != 1 or tensor.is_floating_point() for tensor in (ids, offsets)):
        return None
    bag = next((layer for layer in module.modules() if isinstance(layer, nn.EmbeddingBag)), None)
    if bag is None or not _are_valid_offsets(offsets, ids):
        return None
    return len(offsets) - 1 if bag.include_last_offset else len(offsets)


def _are_valid_offsets(offsets: Tensor, ids: Tensor) -> bool:
    """Return whether `offsets` start at 0, stay within `ids`, and never fall."""
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] > len(ids):
        return False
    return not (offsets.diff() < 0).any()


def _looks_shared(tensor: Tensor) -> bool:
    """Return whether `tensor` is like a grid of positions, or a mask or an adjacency matrix over them."""
    if tensor.ndim == 1:
        steps = tensor.real.cpu().double().diff()  # Not every device has float64.
        if len(tensor) <= 2 or steps[0] == 0:
            return False
        return torch.allclose(steps, steps[0], rtol=1e-3, atol=0)  # Evenly spaced.
    is_square = tensor.ndim == 2 and len(tensor) == tensor.shape[1]
    if not is_square or len(tensor) < 2:
        return False
    has_constant_diagonals = torch.equal(tensor[1:, 1:], tensor[:-1, :-1])  # As a causal mask has.
    return has_constant_diagonals or torch.equal(tensor, tensor.T)


def _describes_positions(tensor: Tensor, arguments: list[Tensor], axis: int) -> bool:
    """Return whether `tensor`, a grid or a square matrix, seems to run over the positions in another argument."""
    if tensor.ndim > 2:
        return False
    if tensor.ndim == 2 and tensor.shape[0] != tensor.shape[1]:
        return False
    if tensor.ndim == 1 and not _looks_shared(tensor):
        return False
    length = len(tensor)
    for other in arguments:
        if length not in other.shape or other.shape == tensor.shape:
            continue
        if _size(other, axis) != length:
            return True
        # There are as many positions as records, so only the values can tell.
        if other.ndim > 1 and _looks_shared(tensor):
            return True
    return False


def _main_argument(candidates: dict[Path, Tensor], axis: int) -> Tensor:
    """Return the argument that says how many records there are."""
    tensors = list(candidates.values())
    # Each of these two filters is skipped if it would leave nothing.
    likely = {path: tensor for path, tensor in candidates.items() if not _describes_positions(tensor, tensors, axis)}
    likely = likely or candidates
    not_broadcast = {path: tensor for path, tensor in likely.items() if _size(tensor, axis) != 1}
    likely = not_broadcast or likely

    positional = _positional(likely) or _positional(candidates)
    if positional:
        return positional[0]
    # Keyword arguments come in no telling order, so the most common size decides.
    sizes = Counter(_size(tensor, axis) for tensor in likely.values())
    most_common_size, _ = sizes.most_common(1)[0]
    return next(tensor for tensor in likely.values() if _size(tensor, axis) == most_common_size)


def _positional(tensors: dict[Path, Tensor]) -> list[Tensor]:
    """Return those of `tensors` that are in `args`, and not in `kwargs`."""
    return [tensor for path, tensor in tensors.items() if path[0] == 0]


# --- Tagging the arguments ---


def _is_learned(tensor: Tensor) -> bool:
    """Return whether `tensor` is a private parameter, or is computed from parameters alone."""
    try:
        return tensor.requires_grad and find_source(tensor) is not None
    except UntraceableError:
        return False


def _is_shared_argument(tensor: Tensor, path: Path, batch: Batch) -> bool:
    """Return `_looks_shared(tensor)`. Noise on a device, such as diffusion's time steps, is read only now and then."""
    checks = batch.late_checks
    if tensor.is_cpu or checks is None or not seems_random(tensor, batch):
        return _looks_shared(tensor)
    return checks.sample(path, lambda: _looks_shared(tensor))


def _has_size_by_chance(tensor: Tensor, batch: Batch) -> bool:
    """Return whether the loop cannot have given `tensor` a row for each record, since it does not know their number."""
    if batch.piece is None or batch.may_be_counted:
        return False
    # Where all batches have one size, the loop may have it as a constant. It would use that for noise, not for ids.
    return batch.piece.draw.sizes_vary or not (tensor.is_floating_point() or seems_random(tensor, batch))


def _row_tags(candidates: dict[Path, Tensor], batch: Batch, axis: int, shared: set[Path]) -> dict[int, Tag | None]:
    """Return, by `id`, the rows of the arguments that have the batch's size on `axis`, unless that is by chance.

    `shared` collects the paths of the arguments that have ever had another size, which are not taken to hold records.
    If such an argument does hold records, the gradients are still exact, but the step is unchecked.
    """
    for path, tensor in candidates.items():
        if _size(tensor, axis) != batch.size:
            shared.add(path)
    tags: dict[int, Tag | None] = {}
    for path, tensor in candidates.items():
        if path in shared or _has_size_by_chance(tensor, batch):
            continue
        if not _is_shared_argument(tensor, path, batch) and not _is_learned(tensor):
            tags[id(tensor)] = leading_rows(batch, _record_axis(tensor, axis))
    return tags


def _with_doubts(candidates: dict[Path, Tensor], tags: dict[int, Tag | None], batch: Batch) -> dict[int, Tag | None]:
    """Return `tags`, with a doubt on each argument that may set the records of a drawn batch apart by their place.

    These arguments have been given rows for their size alone.
    """
    doubted = dict(tags)
    if batch.whole.piece is None:
        return doubted
    for tensor in candidates.values():
        rows = tags.get(id(tensor))
        if isinstance(rows, Rows) and is_by_place(tensor, rows, batch.whole):
            doubted[id(tensor)] = rows.doubted(by_place(_describe_call()))
    return doubted


def _with_tags(arguments: Any, tags: dict[int, Tag | None]) -> Any:
    """Return `arguments` with a tagged copy of each tensor whose `id` is in `tags`.

    A tag belongs to a storage, and the caller's storage may be a whole dataset, so the original cannot be tagged.
    """
    if not tags:
        return arguments
    copies: dict[int, Tensor] = {}  # Arguments that were one object stay one.

    def tagged(tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key not in tags:
            return tensor
        if key not in copies:
            copies[key] = tensor.clone()
            set_tag(copies[key], tags[key])
            note_tagged_copy(copies[key], tags[key])
        return follow(copies[key])

    return map_tensors(tagged, arguments)

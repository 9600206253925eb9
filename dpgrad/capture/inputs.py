"""Finding the records in a model's arguments."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, find_tensors, map_tensors
from dpgrad._base.torch_private import version_of
from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.sources import UntraceableError, find_source
from dpgrad.capture.stand_ins import empty_draw_in, packed_rows
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.doubts import by_place, came_back
from dpgrad.tracing.escapes import may_have_come_back
from dpgrad.tracing.lent_memory import check_lent
from dpgrad.tracing.origins import Origin, origin_of
from dpgrad.tracing.places import is_by_place
from dpgrad.tracing.scope import drawn_batch, where
from dpgrad.tracing.storage import is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, Tag, is_private, leading_rows

#: The keys that lead from (args, kwargs) to a tensor.
Path = tuple[Any, ...]


def known_batch(arguments: Any) -> Batch | None:
    """Return the batch that some argument is already known to come from."""
    tags = [tag for tag in map(tag_of, find_tensors(arguments)) if isinstance(tag, Rows)]
    if not tags:
        return None
    batch = min(tags, key=lambda rows: rows.guess).batch
    # A list with a tensor for each record holds the whole batch.
    held = {place for rows in tags if rows.batch.whole is batch.whole for place in rows.batch.positions}
    return batch.whole if batch.part_of and len(held) == batch.whole.size else batch


def _packed_sequences(value: Any) -> list[PackedSequence]:
    if isinstance(value, PackedSequence):
        return [value]
    return [packed for item in (children(value) or {}).values() for packed in _packed_sequences(item)]


def _bag_count(module: nn.Module, tensors: list[Tensor]) -> int | None:
    """Return the number of bags, if the arguments start with an EmbeddingBag's flat ids and their offsets."""
    if len(tensors) < 2 or any(tensor.ndim != 1 or tensor.is_floating_point() for tensor in tensors[:2]):
        return None
    bag = next((layer for layer in module.modules() if isinstance(layer, nn.EmbeddingBag)), None)
    ids, offsets = tensors[:2]
    if bag is None or not len(offsets) or offsets[0] != 0 or offsets[-1] > len(ids) or (offsets.diff() < 0).any():
        return None
    return len(offsets) - bag.include_last_offset


def _looks_shared(tensor: Tensor) -> bool:
    """Return whether `tensor` is like a grid of positions, or a mask or an adjacency matrix over them."""
    if tensor.ndim == 1:
        steps = tensor.real.double().diff()
        return len(tensor) > 2 and bool(steps[0] != 0) and torch.allclose(steps, steps[0], rtol=1e-3, atol=0)
    if tensor.ndim != 2 or len(tensor) != tensor.shape[1] or len(tensor) < 2:
        return False
    return torch.equal(tensor[1:, 1:], tensor[:-1, :-1]) or torch.equal(tensor, tensor.T)


def _candidates(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Return the untagged tensors in `value` that could have rows, by where they are."""
    if isinstance(value, Tensor):
        is_weight = isinstance(value, nn.Parameter) and (value.requires_grad or find_tracked(value) is not None)
        usable = value.ndim and value.layout is torch.strided and not is_weight
        return {path: value} if usable and not is_tagged(value) else {}
    items = (children(value) or {}).items()
    return {place: tensor for key, item in items for place, tensor in _candidates(item, (*path, key)).items()}


def _size(tensor: Tensor, axis: int) -> int:
    return tensor.shape[min(axis, tensor.ndim - 1)]


def _main_argument(tensors: dict[Path, Tensor], axis: int) -> Tensor:
    """Return the argument that says how many records there are."""

    def describes_positions(tensor: Tensor) -> bool:
        if tensor.ndim > 2 or len(set(tensor.shape)) > 1 or (tensor.ndim == 1 and not _looks_shared(tensor)):
            return False
        others = [other for other in tensors.values() if len(tensor) in other.shape and other.shape != tensor.shape]
        return any(_size(other, axis) != len(tensor) or (other.ndim > 1 and _looks_shared(tensor)) for other in others)

    likely = {path: t for path, t in tensors.items() if not describes_positions(t)} or tensors
    likely = {path: t for path, t in likely.items() if _size(t, axis) != 1} or likely
    if any(path[0] == 0 for path in tensors):
        positional = [t for path, t in likely.items() if path[0] == 0]
        return (positional or [t for path, t in tensors.items() if path[0] == 0])[0]
    size = Counter(_size(tensor, axis) for tensor in likely.values()).most_common(1)[0][0]
    return next(tensor for tensor in likely.values() if _size(tensor, axis) == size)


def _row_tags(tensors: dict[Path, Tensor], batch: Batch, axis: int, shared: set[Path]) -> dict[int, Tag | None]:
    """Return the rows of the arguments that have the batch's size on `axis`, unless that is chance.

    `shared` remembers the arguments that have had another size. Left untagged, an argument is exact, but unchecked.
    """
    shared.update(path for path, tensor in tensors.items() if _size(tensor, axis) != batch.size)
    return {
        id(tensor): leading_rows(batch, min(axis, tensor.ndim - 1))
        for path, tensor in tensors.items()
        if path not in shared and not _looks_shared(tensor) and not _is_learned(tensor)
    }


def _with_doubts(tensors: dict[Path, Tensor], tags: dict[int, Tag | None], batch: Batch) -> dict[int, Tag | None]:
    """Return `tags`, doubting each argument that has been given rows for its size alone, and that sets them apart."""
    doubted = dict(tags)
    for tensor in tensors.values() if batch.piece is not None else ():
        rows = tags.get(id(tensor))
        if isinstance(rows, Rows) and is_by_place(tensor, rows, batch):
            doubted[id(tensor)] = rows.doubted(by_place(f"the call of the model in {where()}"))
    return doubted


def _leaves(value: Any) -> list[Any]:
    items = children(value)
    return [value] if items is None else [leaf for item in items.values() for leaf in _leaves(item)]


def doubt_about_arguments(arguments: Any, known: Batch | None) -> str | None:
    """Return the doubt about a model's results, if an untagged argument may hold values that left the drawn batch."""
    batch = drawn_batch(None if known is None else leading_rows(known))
    if batch is None:
        return None
    for value in _leaves(arguments):
        if isinstance(value, Tensor) and is_tagged(value):
            check_lent(value)
            continue
        # With no tag on any argument, these may be the records' own text, tokenised.
        if known is None and batch.has_text and isinstance(value, Tensor):
            return came_back("the loader yields text", f"the call of the model in {where()}")
        if exit_ := may_have_come_back(batch, value):
            return came_back(exit_, f"the call of the model in {where()}")
    return None


def _is_learned(tensor: Tensor) -> bool:
    try:
        return tensor.requires_grad and find_source(tensor) is not None
    except UntraceableError:
        return False


def _with_tags(arguments: Any, tags: dict[int, Tag | None]) -> Any:
    copies: dict[int, Tensor] = {}

    def tagged(tensor: Tensor) -> Tensor:
        # A copy, because the caller's storage may be a whole dataset. Arguments that were one object stay one.
        if id(tensor) in tags and id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()
            set_tag(copies[id(tensor)], tags[id(tensor)])
        return follow(copies[id(tensor)]) if id(tensor) in tags else tensor

    return map_tensors(tagged, arguments) if tags else arguments


def declare_batch(module: nn.Module, arguments: Any, batch_first: bool, shared: set[Path]) -> tuple[Batch | None, Any]:
    """Return the batch of (args, kwargs), and them with tagged copies of the untagged tensors that hold records.

    Such a tensor is taken to have the records on the declared axis.
    """
    batch, tensors, axis = known_batch(arguments), _candidates(arguments), int(not batch_first)
    if batch is not None:
        tags = _row_tags(tensors, batch, axis, shared) if batch.size else {}
        return batch, _with_tags(arguments, _with_doubts(tensors, tags, batch))
    if not tensors and (empty := empty_draw_in(arguments)):
        return empty, arguments
    if not tensors or any(is_private(tag_of(tensor)) for tensor in find_tensors(arguments)):
        return None, arguments
    if packed := _packed_sequences(arguments):
        batch = Batch(int(packed[0].batch_sizes[0]))
        return batch, _with_tags(arguments, {id(each.data): packed_rows(each, batch) for each in packed})
    if (bags := _bag_count(module, list(tensors.values()))) is not None:
        return Batch(bags), arguments
    main = _main_argument(tensors, axis)
    batch = Batch(_size(main, axis), is_empty_selection=origin_of(main) is Origin.EMPTY_SELECTION)
    tags = _row_tags(tensors, batch, axis, shared) | {id(main): leading_rows(batch, min(axis, main.ndim - 1))}
    return batch, _with_tags(arguments, tags)


def write_back(given: Any, used: Any) -> None:
    """Pass on to the caller's tensors what the model has written into their copies."""
    for original, copy in zip(find_tensors(given), find_tensors(used), strict=False):
        if copy is not original and copy.shape == original.shape and not copy.is_inference() and version_of(copy):
            original.copy_(copy)

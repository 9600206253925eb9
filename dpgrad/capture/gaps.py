"""Finding a model's arguments that have no records in them, and the stand-ins that could fill each of these *gaps*."""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dpgrad._base.containers import children, find_tensors, is_sequence
from dpgrad.capture.stand_ins import RECORDS, StandIn, latest_empty_draw
from dpgrad.tracing.storage import is_sparse, tag_of
from dpgrad.tracing.tags import Batch

# How many ways of assigning stand-ins to gaps are tried.
_MAX_MATCHINGS = 8

# The keys that lead from (args, kwargs) to a value.
Path = tuple[Any, ...]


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
        is_part_of_draw = any(value is stand_in.empty or _is_moved(value, stand_in) for stand_in in stand_ins)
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


def empty_draw_in(arguments: Any) -> Batch | None:
    """Return the latest empty draw if it has yet to be stepped on, and `arguments` have an empty list but no tensor."""
    latest = latest_empty_draw()
    if latest is None or latest.piece is None or latest.piece.draw.spent:
        return None
    if find_tensors(arguments):
        return None
    has_gaps = bool(find_gaps(arguments, latest.stand_ins, offset_paths=[]))
    return latest if has_gaps else None


# --- Matching stand-ins to gaps ---


def as_dense_tensor(value: Any) -> Tensor | None:
    """Return `value` as a dense tensor, if it is a regular array of numbers."""
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return value if is_dense else None
    try:
        return torch.as_tensor(np.array(value), device="cpu")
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


def _is_moved(value: Any, stand_in: StandIn) -> bool:
    """Return whether `value` is the stand-in's empty part after a cast or a move. Offsets have an element even then."""
    return _share_a_tag(value, stand_in.empty) and value.shape == stand_in.empty.shape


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
    if is_same_object or (_is_moved(value, stand_in) and is_sparse(empty)):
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

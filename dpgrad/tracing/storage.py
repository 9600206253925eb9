"""Tags live on a tensor's storage, so that no view, alias or in-place write can lose one.

Rows are stored as a period in bytes. A view's own rows follow from its sizes, strides and offset.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import base_of, disable_torch_function
from dpgrad.tracing.filling import Filling
from dpgrad.tracing.periodic_rows import Periodic, locate, view_of
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, leading_rows

_KEY = "_dpgrad_tag"

SCRAMBLED = Mixed("a view, reshape or slice cuts across the records' rows")
_UNEQUAL_WRITES = "an in-place write changes some records and not others, or each in its own way, by their place"


def notes_on(tensor: Tensor) -> dict[str, Any]:
    """Return the place for facts about the memory of `tensor`, which all its views and aliases share."""
    try:
        with disable_torch_function():  # Asking for the storage would otherwise count as a way out of torch.
            return tensor.untyped_storage().__dict__
    except (RuntimeError, NotImplementedError):  # Sparse and wrapper tensors have no storage.
        return tensor.__dict__


def _stored(tensor: Tensor) -> Periodic | Tag | None:
    stored = notes_on(tensor).get(_KEY)
    return stored.resolve() if isinstance(stored, Filling) else stored


def _view_tag(tensor: Tensor, stored: Periodic) -> Tag | None:
    rows = stored.rows
    if not tensor.numel():
        return None
    found = locate(
        tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.element_size(), stored.step, rows.slots
    )
    if found is not None:
        axis, inner, held = found
        if held is None:
            rows = rows.doubted(_UNEQUAL_WRITES) if stored.writes else rows
            return rows if (axis, inner) == rows[1:3] else Rows(rows.batch, axis, inner, *rows[3:])
        if rows.owners is None and not rows.guess:
            return leading_rows(rows.batch.part(held), axis or 0, inner=inner).doubted(rows.doubt)
    return None if rows.guess else SCRAMBLED


def tag_of(tensor: Tensor) -> Tag | None:
    """Return what `tensor` depends on."""
    stored = _stored(tensor)
    return _view_tag(tensor, stored) if isinstance(stored, Periodic) else stored


def is_tagged(tensor: Tensor) -> bool:
    """Return whether anything in the tensor's storage has a tag."""
    return _KEY in notes_on(tensor)


def _for_storage(tensor: Tensor, tag: Tag | None) -> Periodic | Tag | None:
    if not isinstance(tag, Rows) or tag.axis is None:
        return tag
    if tensor.layout is torch.strided and not tensor.is_nested and tensor.stride(tag.axis):
        stored = Periodic(tag, tensor.stride(tag.axis) * tensor.element_size() * tag.inner)
        back = _view_tag(tensor, stored)
        if back is tag or not tensor.numel():
            return stored
    return None if tag.guess else SCRAMBLED


def set_tag(tensor: Tensor, tag: Tag | None) -> None:
    """Tag a tensor that has its storage to itself."""
    stored = _for_storage(tensor, tag)
    if stored is None:
        notes_on(tensor).pop(_KEY, None)
    else:
        notes_on(tensor)[_KEY] = stored


def add_doubt(tensor: Tensor, doubt: str | None) -> None:
    """Give `doubt` to everything in the tensor's storage, unless that has a doubt already or has no tag."""
    stored = _stored(tensor)
    if isinstance(stored, Periodic):
        notes_on(tensor)[_KEY] = stored._replace(rows=stored.rows.doubted(doubt))
    elif isinstance(stored, (Rows, Pooled)):
        notes_on(tensor)[_KEY] = stored.doubted(doubt)


def fills_storage(tensor: Tensor) -> bool:
    """Return whether `tensor` covers all of its storage."""
    try:
        with disable_torch_function():
            return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    except (RuntimeError, NotImplementedError):
        return True


def _held_slots(tensor: Tensor, stored: Periodic) -> range | None:
    """Return the slots that a view holds, if it holds some and not all."""
    found = locate(*view_of(tensor), stored.step, stored.rows.slots) if tensor.numel() else None
    return found and found[2]


def start_in_slot(tensor: Tensor) -> tuple[int, int] | None:
    """Return in which period, and how far into its slot, a view of some records begins."""
    stored = notes_on(tensor).get(_KEY)
    if not isinstance(stored, Periodic) or _held_slots(tensor, stored) is None:
        return None
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return offset // (stored.step * stored.rows.slots), offset % stored.step


def writes_to(tensor: Tensor) -> frozenset[int]:
    """Return the digests of what has been written to the records in `tensor` and not to all others."""
    stored = _stored(tensor)
    if not isinstance(stored, Periodic) or stored.writes is None:
        return frozenset()
    return frozenset(stored.writes[slot] for slot in _held_slots(tensor, stored) or ()) - {0}


def _after_write(tensor: Tensor, stored: Periodic, treatment: int | None) -> Periodic:
    """Return `stored`, remembering a write to `tensor` if that reaches only some of the slots."""
    held = _held_slots(tensor, stored)
    if held is None or treatment is None:
        return stored
    writes = list(stored.writes or [0] * stored.rows.slots)
    for slot in held:
        writes[slot] = hash((writes[slot], treatment))
    return stored._replace(writes=tuple(writes) if len(set(writes)) > 1 else None)


def _fill(tensor: Tensor, tag: Tag | None, where: Callable[[], str], treatment: int | None) -> bool:
    """Take in a write of some records into a buffer that has had no other kind. Return whether this is one."""
    notes = notes_on(tensor)
    filling = notes.get(_KEY)
    if not isinstance(tag, Rows) or tag.batch.part_of is None:
        return isinstance(filling, Filling) and tag is None
    if filling is None and (base := base_of(tensor)) is not None:
        filling = notes[_KEY] = Filling(tag.batch.part_of[0], view_of(base), where())
    if not isinstance(filling, Filling) or filling.batch is not tag.batch.part_of[0]:
        return False
    filling.add(view_of(tensor), tag, treatment or 0)
    return True


def write_tag(tensor: Tensor, tag: Tag | None, where: Callable[[], str], treatment: int | None = None) -> None:
    """Record that `tensor`, which may be a view of a larger one, now holds a value with `tag`.

    `treatment` is a digest of the write. Records that get different ones are no longer treated alike.
    """
    if fills_storage(tensor):
        set_tag(tensor, tag)
        return
    if _fill(tensor, tag, where, treatment):
        return
    notes = notes_on(tensor)
    rest, current = _stored(tensor), tag_of(tensor)
    if isinstance(rest, Periodic) and rest.rows.guess and not (isinstance(current, Rows) and tag is not None):
        del notes[_KEY]
        rest = None
    if isinstance(rest, Periodic):
        rest = notes[_KEY] = _after_write(tensor, rest, treatment)
    if tag is None or isinstance(rest, Mixed):
        return
    if rest is None or isinstance(tag, Mixed):
        set_tag(tensor, tag)
    elif isinstance(tag, Rows) and isinstance(current, Rows) and (joined := current.join(tag)):
        if isinstance(rest, Periodic) and joined.batch.size == rest.rows.batch.size:
            notes[_KEY] = rest._replace(rows=rest.rows._replace(batch=joined.batch, guess=joined.guess))
        elif isinstance(rest, Rows):
            notes[_KEY] = joined
        add_doubt(tensor, tag.doubt)
    elif isinstance(tag, Pooled) and isinstance(rest, Pooled):
        add_doubt(tensor, tag.doubt)
    else:
        notes[_KEY] = Mixed(f"an in-place write in {where()} puts values of some records among the rows of others")

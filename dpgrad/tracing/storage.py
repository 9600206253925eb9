"""Reading and writing tags. They live on a tensor's storage, so that all its views and aliases share them.

Rows are stored as a period in bytes (`Periodic`). A view's own rows follow from its sizes, strides and offset.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.torch_private import base_of, disable_torch_function
from dpgrad.tracing.filling import Filling
from dpgrad.tracing.periodic_rows import Periodic, locate, view_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows, Tag, leading_rows

TAG_KEY = "_dpgrad_tag"
LOST_GUESS_KEY = "_dpgrad_lost_guess"
PIECES_KEY = "_dpgrad_pieces"

#: The tag of a view in which no axis tells the records apart, though its storage has rows. Compare with `is`.
SCRAMBLED = Mixed("a view, reshape or slice cuts across the records' rows")
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_UNEQUAL_WRITES = "an in-place write changes some records and not others, or each in its own way, by their place"


def notes_on(tensor: Tensor) -> dict[str, Any]:
    """Return the dictionary for facts about the memory of `tensor`, which all its views and aliases share."""
    try:
        with disable_torch_function():  # Asking for the storage would otherwise count as a way out of torch.
            return tensor.untyped_storage().__dict__
    except (RuntimeError, NotImplementedError):  # Sparse and wrapper tensors have no storage.
        return tensor.__dict__


def is_sparse(tensor: Tensor) -> bool:
    """Return whether `tensor` has one of the sparse layouts whose rows can be tagged."""
    return tensor.layout in _SPARSE_LAYOUTS


def shares_storage(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    """Return whether `tensor` lies in the same block of memory as one of `others`."""
    notes = notes_on(tensor)
    return any(notes_on(other) is notes for other in others)


def _storage_tag(tensor: Tensor) -> Periodic | Tag | None:
    """Return the tag of the tensor's whole storage."""
    stored = notes_on(tensor).get(TAG_KEY)
    return stored.resolve() if isinstance(stored, Filling) else stored


def _view_tag(tensor: Tensor, stored: Periodic) -> Tag | None:
    """Return the tag of `tensor`, given that its storage has the tag `stored`."""
    rows = stored.rows
    if not tensor.numel():
        return None
    location = locate(
        tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.element_size(), stored.step, rows.slots
    )
    if location is None or location.held is not None:
        pieces = notes_on(tensor).get(PIECES_KEY)
        if pieces is not None and pieces.stored is stored and (piece := pieces.rows_of(tensor)) is not None:
            return piece.doubted(rows.doubt)
    if location is not None:
        axis, inner, held = location
        if held is None:  # The view holds every record.
            if stored.writes:
                rows = rows.doubted(_UNEQUAL_WRITES)
            if axis == rows.axis and inner == rows.inner:
                return rows
            return Rows(rows.batch, axis, inner, rows.owners, rows.only, rows.guess, rows.doubt)
        if rows.owners is None and not rows.guess:
            part = rows.batch.part(held)
            return leading_rows(part, axis or 0, inner=inner).doubted(rows.doubt)
        record = _record_that_starts(rows, held)
        if record is not None:
            return leading_rows(rows.batch.part(range(record, record + 1))).doubted(rows.doubt)
    # Guessed rows hold nothing of the records, so a view that does not keep them is an ordinary constant.
    return None if rows.guess else SCRAMBLED


def _record_that_starts(rows: Rows, held: range) -> int | None:
    """Return the record whose first rows are the slots `held`, as after `x.split(lengths)`.

    The rows must be those of a joined batch, or of a list of records that has been concatenated.
    """
    if rows.owners is None or rows.guess or held.step != 1:
        return None
    whole = rows.batch.whole
    if rows.batch.row_counts is None and len(whole.parts) < whole.size:
        return None
    owners = rows.owners.numpy()  # Unlike torch's operators, NumPy's are never traced.
    record = owners[held.start]
    is_first_row = record not in owners[: held.start]
    return int(record) if is_first_row and (owners[held.start : held.stop] == record).all() else None


def tag_of(tensor: Tensor) -> Tag | None:
    """Return what `tensor` depends on."""
    stored = _storage_tag(tensor)
    return _view_tag(tensor, stored) if isinstance(stored, Periodic) else stored


def is_tagged(tensor: Tensor) -> bool:
    """Return whether anything in the tensor's storage has a tag."""
    return TAG_KEY in notes_on(tensor)


def _as_storage_tag(tensor: Tensor, tag: Tag | None) -> Periodic | Tag | None:
    """Return what the storage must hold for `tensor` to have `tag`."""
    if not isinstance(tag, Rows) or tag.axis is None:
        return tag
    if is_sparse(tensor) and not tag.guess:
        return tag  # It has no storage, and shares its tag with no view.
    if tensor.layout is torch.strided and not tensor.is_nested and tensor.stride(tag.axis) != 0:
        step = tensor.stride(tag.axis) * tensor.element_size() * tag.inner
        stored = Periodic(tag, step)
        # With some strides, no period describes the rows. Reading the tag back shows that.
        read_back = _view_tag(tensor, stored)
        if read_back is tag or not tensor.numel():
            return stored
    return None if tag.guess else SCRAMBLED


def set_tag(tensor: Tensor, tag: Tag | None) -> None:
    """Tag a tensor that has its storage to itself."""
    stored = _as_storage_tag(tensor, tag)
    if stored is None:
        _remove_tag(notes_on(tensor))
    else:
        notes_on(tensor)[TAG_KEY] = stored


def _remove_tag(notes: dict[str, Any]) -> None:
    """Remove a storage's tag. If that was a guess, leave a note for `has_lost_guess`."""
    stored = notes.pop(TAG_KEY, None)
    rows = stored.rows if isinstance(stored, Periodic) else stored
    # In a batch of one, no gradient can go to the wrong record.
    if isinstance(rows, Rows) and rows.guess and rows.batch.size > 1:
        notes[LOST_GUESS_KEY] = True


def note_lost_guess(tensor: Tensor) -> None:
    """Note that the history of `tensor` has taps that split gradients by guessed rows."""
    notes_on(tensor)[LOST_GUESS_KEY] = True


def has_lost_guess(untagged: Tensor) -> bool:
    """Return whether a tensor without a tag is a view that cuts across guessed rows, or had them before a write."""
    notes = notes_on(untagged)
    return LOST_GUESS_KEY in notes or (TAG_KEY in notes and untagged.numel() > 0)


def add_doubt(tensor: Tensor, doubt: str | None) -> None:
    """Give `doubt` to everything in the tensor's storage, unless that has a doubt already or has no tag."""
    stored = _storage_tag(tensor)
    if isinstance(stored, Periodic):
        notes_on(tensor)[TAG_KEY] = stored._replace(rows=stored.rows.doubted(doubt))
    elif isinstance(stored, (Rows, Pooled)):
        notes_on(tensor)[TAG_KEY] = stored.doubted(doubt)


def fills_storage(tensor: Tensor) -> bool:
    """Return whether `tensor` covers all of its storage. One that has no storage is taken to."""
    try:
        with disable_torch_function():
            return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    except (RuntimeError, NotImplementedError):
        return True


def is_all_entries(tensor: Tensor) -> bool:
    """Do `fills_storage`, but also accept a loss such as `mse_loss`, which keeps the larger storage of its terms."""
    if fills_storage(tensor):
        return True
    base = base_of(tensor)
    return tensor.ndim == 0 and (base is None or base.numel() == 1)


def _held_slots(tensor: Tensor, stored: Periodic) -> range | None:
    """Return the slots that a view holds, if it holds some and not all."""
    if not tensor.numel():
        return None
    location = locate(*view_of(tensor), stored.step, stored.rows.slots)
    return None if location is None else location.held


def batch_around(tensor: Tensor) -> Batch | None:
    """Return the batch that the tensor's storage holds, if the tensor is a view of only some of its records."""
    stored = _storage_tag(tensor)
    return stored.rows.batch if isinstance(stored, Periodic) and _held_slots(tensor, stored) is not None else None


def start_in_slot(tensor: Tensor) -> tuple[int, int] | None:
    """Return in which period, and how many bytes into its slot, a view of some records begins."""
    stored = notes_on(tensor).get(TAG_KEY)
    if not isinstance(stored, Periodic) or _held_slots(tensor, stored) is None:
        return None
    byte_offset = int(tensor.storage_offset()) * tensor.element_size()
    period = stored.step * stored.rows.slots
    return byte_offset // period, byte_offset % stored.step


def writes_to(tensor: Tensor) -> frozenset[int]:
    """Return the digests of what has been written to the records in `tensor` and not to all others."""
    stored = _storage_tag(tensor)
    if not isinstance(stored, Periodic) or stored.writes is None:
        return frozenset()
    held = _held_slots(tensor, stored) or ()
    digests = frozenset(stored.writes[slot] for slot in held)
    return digests - {0}  # A slot that nothing has written to has the digest 0.


def _with_write(tensor: Tensor, stored: Periodic, treatment: int | None) -> Periodic:
    """Return `stored`, remembering a write to `tensor` if that reaches only some of the slots."""
    held = _held_slots(tensor, stored)
    if held is None or treatment is None:
        return stored
    digests = list(stored.writes) if stored.writes else [0] * stored.rows.slots
    for slot in held:
        digests[slot] = hash((digests[slot], treatment))
    are_treated_alike = len(set(digests)) <= 1
    return stored._replace(writes=None if are_treated_alike else tuple(digests))


def _add_to_filling(tensor: Tensor, tag: Tag | None, where: Callable[[], str], treatment: int | None) -> bool:
    """Record a write into a buffer that is being filled with parts of one batch. Return False for any other write."""
    notes = notes_on(tensor)
    filling = notes.get(TAG_KEY)
    if tag is None:
        return isinstance(filling, Filling)  # A constant, such as padding, changes nothing.
    if not isinstance(tag, Rows) or tag.batch.part_of is None:
        return False

    batch, _ = tag.batch.part_of
    if filling is None:
        buffer = base_of(tensor)
        if buffer is not None:
            filling = Filling(batch, view_of(buffer), where())
            notes[TAG_KEY] = filling
    if not isinstance(filling, Filling) or filling.batch is not batch:
        return False
    filling.add(view_of(tensor), tag, treatment or 0)
    return True


def write_tag(tensor: Tensor, tag: Tag | None, where: Callable[[], str], treatment: int | None = None) -> None:
    """Record that `tensor`, which may be a view of a larger one, now holds a value with `tag`.

    `where` names the running layer. `treatment` is a digest of the write. Records that get different ones are no
    longer treated alike.
    """
    if fills_storage(tensor):
        set_tag(tensor, tag)
        return
    if _add_to_filling(tensor, tag, where, treatment):
        return

    notes = notes_on(tensor)
    stored = _storage_tag(tensor)
    old_tag = tag_of(tensor)
    if isinstance(stored, Periodic) and stored.rows.guess:
        # A guess lasts only if the view keeps its rows and the written value has a tag.
        guess_holds = isinstance(old_tag, Rows) and tag is not None
        if not guess_holds:
            _remove_tag(notes)
            stored = None
    if isinstance(stored, Periodic):
        stored = _with_write(tensor, stored, treatment)
        notes[TAG_KEY] = stored

    # A constant adds no dependence on records, and a storage that is mixed stays so.
    if tag is None or isinstance(stored, Mixed):
        return
    becomes_total = isinstance(tag, Pooled) and isinstance(stored, Rows) and is_all_entries(tensor)
    if stored is None or isinstance(tag, Mixed) or becomes_total:
        set_tag(tensor, tag)
        return
    if isinstance(tag, Pooled) and isinstance(stored, Pooled):
        add_doubt(tensor, tag.doubt)
        return

    # Otherwise, each record's new values must go to that record's own rows.
    joined = None
    if isinstance(tag, Rows) and isinstance(old_tag, Rows):
        joined = old_tag.join(tag)
    if joined is None:
        notes[TAG_KEY] = Mixed(f"an in-place write in {where()} puts values of some records among the rows of others")
        return
    if isinstance(stored, Periodic) and joined.batch.size == stored.rows.batch.size:
        rows = stored.rows._replace(batch=joined.batch, guess=joined.guess)
        notes[TAG_KEY] = stored._replace(rows=rows)
    elif isinstance(stored, Rows):
        notes[TAG_KEY] = joined
    add_doubt(tensor, tag.doubt)

"""What is known about a tensor's dependence on records.

`Rows` says which record each row comes from, `Pooled` is a sum of terms from one record each, and `Mixed` is anything
else. A tensor with no tag was not seen to depend on any record.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from dpgrad._base.devices import upload
from dpgrad.tracing.late_checks import EvenDivisors, LateChecks, UnreadCheck
from dpgrad.tracing.loader_memory import LoaderMemory


class BatchDraw(Protocol):
    """What the tracer needs from the draw that a batch belongs to. The loader's draws provide it."""

    @property
    def spent(self) -> bool:
        """Whether a step has released the draw."""

    @property
    def one_by_one(self) -> bool:
        """Whether its loader never yields more than one record at a time."""

    @property
    def memory(self) -> LoaderMemory:
        """What is remembered of its loader's batches from step to step."""

    def note_broken(self, text: str) -> None:
        """Warn of a broken assumption, and record it in the draw's ledger."""


@dataclass(eq=False, slots=True)
class Readings:
    """What Python has seen of a part of a batch: see `readings.py`."""

    #: The sizes that it has read from the part's tensors.
    sizes: set[int] = field(default_factory=set)
    #: The first few of those, in order.
    first_sizes: list[int] = field(default_factory=list)
    #: A digest of all of them, in order.
    digest: int = 0
    #: A digest of the conditions that it has read, in order.
    flags: int = 0
    #: Whether a selection from the part has been empty.
    selected_nothing: bool = False
    #: What a model that took the part as a list has multiplied its loss by, for all of the part's records at once.
    loss_scales: set[float] = field(default_factory=set)


@dataclass(eq=False)
class Batch:
    """Records that go through the model together."""

    #: How many batches the private loaders have yielded so far.
    yielded: ClassVar[int] = 0

    #: The number of records.
    size: int
    #: Where the private loader put the batch, or None if it came from elsewhere. The tracer uses only its `draw`.
    piece: Any = None
    #: For records picked by position, the whole batch that they came from and their positions in it.
    part_of: tuple[Batch, Sequence[int]] | None = None
    #: Whether the records' values may have been read.
    used: bool = False
    #: For made-up records, the empty batch that they stand in for.
    fills: Batch | None = None
    #: How many batches the private loaders had yielded when this one was first seen.
    moment: int = field(default_factory=lambda: Batch.yielded)
    #: Whether another batch has been taken for the same records because of its size alone.
    merged: bool = False
    #: A clause that says where whole tensors of these records left torch, as through `.numpy()`, if they have.
    left: str | None = None
    #: A clause that says where one number was read from the whole batch, as with `.item()`, if one was.
    number_left: str | None = None
    #: Where the records met a tensor that gets an ordinary gradient, which then holds their values, if they did.
    outside_learner: str | None = None
    #: Whether the user's code has asked a tensor for its sizes, and so may know how many records there are.
    size_read: bool = False
    #: The element counts that the user's code has read from tensors, as with `.numel()`.
    counts_read: set[int] = field(default_factory=set)
    #: The lengths that the training loop has read from selections of its rows, as with `len(x[mask])`.
    selection_sizes: frozenset[int] = frozenset()
    #: Whether the user's code has read a condition from the records, as in `if y[0] == 1`.
    has_read_flags: bool = False
    #: The state that torch's generators are in for as long as the training loop draws nothing from them.
    random_state: dict[torch.device, Tensor] | None = None
    #: Whether a model has taken a mean cross-entropy of its own on them.
    has_own_loss: bool = False
    #: Whether it is a selection from another batch that happens to hold no record.
    is_empty_selection: bool = False
    #: Whether some of the records' values are text, which no tag can follow.
    has_text: bool = False
    #: For an empty draw, the `StandIn`s that a model can run on in place of its empty parts.
    stand_ins: list[Any] = field(default_factory=list, repr=False)
    #: The `id` of each tracked parameter for which rows of this batch have been guessed.
    guessed_for: set[int] = field(default_factory=set)
    #: How many of its last records are padding, which count for nothing.
    padding: int = 0
    #: If its records may have any number of rows: each record's number, for all the parts that differ in those.
    row_counts: tuple[Tensor, ...] | None = field(default=None, repr=False)
    #: The numbers of rows and of elements in the tensors with unequal rows that a loss has added up.
    unequal_totals: set[int] = field(default_factory=set)
    #: The checks of the model that was last called on it, or None if none has been.
    late_checks: LateChecks | None = None
    #: For a whole batch, the checks that the step on it must see through.
    unread_checks: list[UnreadCheck] = field(default_factory=list, repr=False)
    #: For an anonymous batch whose rows may be public and shared by drawn records, its `PublicPass`.
    public: Any = None
    #: How often each place in the loop has called a model on untagged rows beside this batch.
    public_calls: dict[str, int] = field(default_factory=dict)
    #: The sizes of the anonymous batches whose rows have been lined up with these records', one to one.
    paired_counts: frozenset[int] = frozenset()
    #: Whether the user's code has made something with an item for each record, as `randn_like(x)` does.
    shape_used: bool = False
    #: For a part, whether the training loop has called a model on it.
    is_model_input: bool = False
    #: For a part, what Python has seen of it.
    readings: Readings = field(default_factory=Readings, repr=False)
    #: For a whole batch, the batches that `part` has returned.
    _parts: dict[Sequence[int], Batch] = field(default_factory=dict, repr=False)

    @property
    def draw(self) -> BatchDraw | None:
        """The draw that the batch belongs to, or None if the private loader did not yield it."""
        return None if self.piece is None else self.piece.draw

    @property
    def records(self) -> int:
        """The number of real records: `size` without the padding."""
        return self.size - self.padding

    @property
    def may_be_counted(self) -> bool:
        """Whether the user's code may know how many records a drawn batch has."""
        has_items = self._parts or self.has_text or self.piece.opaque  # A list has a length that no tensor reports.
        return bool(self.size_read or self.shape_used or self.left or has_items)

    @property
    def anonymous(self) -> bool:
        """Whether nothing but its size says which records it holds."""
        return self.piece is None and self.part_of is None

    @property
    def whole(self) -> Batch:
        """The batch that this one is a part of, or itself."""
        return self if self.part_of is None else self.part_of[0]

    @property
    def positions(self) -> Sequence[int]:
        """The records' positions in the whole batch. They are a range if they rise in equal steps."""
        return range(self.size) if self.part_of is None else self.part_of[1]

    @property
    def parts(self) -> Collection[Batch]:
        """The parts that have been picked from this whole batch so far."""
        return self._parts.values()

    def part(self, places: Sequence[int]) -> Batch:
        """Return the batch of the distinct records at `places` in this one.

        It is the same object whenever those records are asked for in that order, even through another part.
        """
        whole = self.whole
        if whole is self and isinstance(places, range):
            positions: Sequence[int] = places
        else:
            own_positions = self.positions
            positions = _as_range_if_possible([own_positions[place] for place in places])
        if positions == whole.positions:
            return whole
        if positions not in whole._parts:
            # A part's padding is at its end only if its positions rise. No other part gets a step of its own.
            padding = sum(position >= whole.records for position in positions) if whole.padding else 0
            part = Batch(len(positions), part_of=(whole, positions), padding=padding, fills=whole.fills)
            whole._parts[positions] = part
        return whole._parts[positions]

    def join_for_step(self, other: Batch) -> Batch | None:
        """Return the batch that one step is on if it has gradients of both, or None if there can be no such step.

        For different parts of one batch, that is the whole.
        """
        return self.join(other) or self.whole.join(other.whole)

    def join(self, other: Batch) -> Batch | None:
        """Return the better known of two batches that can hold the same records, or None if they cannot.

        Two anonymous batches of one size are both marked as `merged`.
        """
        if other is self:
            return self
        if other.size != self.size:
            return None
        if self.anonymous and other.anonymous:
            self.merged = True
            other.merged = True
            return self if other.moment == self.moment else None
        if not self.anonymous and not other.anonymous:
            return None
        known = self if other.anonymous else other
        known.whole.paired_counts |= {self.size}
        return known


def _as_range_if_possible(positions: Sequence[int]) -> Sequence[int]:
    """Return `positions` as a range if they rise in equal steps, and otherwise as a tuple."""
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    evenly_spaced = range(positions[0], positions[-1] + 1, max(step, 1))
    return evenly_spaced if list(evenly_spaced) == list(positions) else tuple(positions)


class Rows(NamedTuple):
    """Each row, which is one index along `axis`, comes from one known record.

    The axis is divided into *slots* of `inner` rows each, which repeat if the axis is longer. So index i lies in slot
    `i // inner % slots`, and slot s comes from record `owners[s]`. For example, `inner` is 1 for [B, ...] and for
    [T·B, ...], and is T for [B·T, ...].
    """

    batch: Batch
    #: None if the whole tensor comes from the record `only`.
    axis: int | None
    #: How many consecutive rows belong to one slot.
    inner: int = 1
    #: The record of each slot, on the CPU. None if slot s is record s.
    owners: Tensor | None = None
    only: int = 0
    #: The tensor depends on no record, and is expected to be used as if it had these rows.
    guess: bool = False
    #: Why the rows may not be each record's own after all. A step whose gradient comes through them is unchecked.
    doubt: str | None = None

    @property
    def slots(self) -> int:
        """The number of slots before they repeat."""
        return self.batch.size if self.owners is None else len(self.owners)

    def on(self, axis: int) -> Rows:
        """Return the same rows on another axis."""
        if axis == self.axis:
            return self
        return Rows(self.batch, axis, self.inner, self.owners, self.only, self.guess, self.doubt)

    def doubted(self, doubt: str | None) -> Rows:
        """Return the same rows with `doubt`, unless they have one already."""
        if self.doubt or not doubt:
            return self
        return self._replace(doubt=doubt)

    def join(self, other: Rows) -> Rows | None:
        """Return the rows of a value computed from both, or None if that value would mix records."""
        batch = self.batch.join(other.batch)
        if batch is None:
            return self._join_within_whole(other)
        if self.axis != other.axis or self.inner != other.inner or self.only != other.only:
            return None
        if self.owners is not other.owners:
            if self.owners is None or other.owners is None:
                return None
            if not _repeat_alike(self.owners, other.owners):
                return None
        guess = self.guess and other.guess
        doubt = self.doubt or other.doubt
        return Rows(batch, self.axis, self.inner, self.owners, self.only, guess, doubt)

    def _join_within_whole(self, other: Rows) -> Rows | None:
        """Do `join` for the rows of a part and rows of its whole batch that are of the same records."""
        part, whole = (self, other) if self.batch.part_of is not None else (other, self)
        if part.batch.whole is not whole.batch or part.guess or part.axis != whole.axis:
            return None
        length = part.inner * part.slots
        if part.axis is not None and length != whole.inner * whole.slots:
            return None
        is_same = torch.equal(part.positions_in_whole(length), whole.row_owners(length))
        return part.doubted(whole.doubt) if is_same else None

    def positions_in_whole(self, length: int) -> Tensor:
        """Return, on the CPU, the position in the whole batch of the record of each of `length` rows."""
        owners = self.row_owners(length)
        if self.batch.part_of is None:
            return owners
        return torch.tensor(self.batch.positions, device="cpu")[owners]

    def row_owners(self, length: int) -> Tensor:
        """Return the record of each of `length` rows, on the CPU."""
        if self.axis is None:
            return torch.full((length,), self.only, device="cpu")
        slot_of_row = torch.arange(length, device="cpu") // self.inner % self.slots
        return slot_of_row if self.owners is None else self.owners[slot_of_row]


def _repeat_alike(first: Tensor, second: Tensor) -> bool:
    """Return whether two lists of owners give the same rows, since each is repeated along a longer axis."""
    shorter, longer = sorted((first, second), key=len)
    repeats, left_over = divmod(len(longer), len(shorter))
    return left_over == 0 and torch.equal(shorter if repeats == 1 else shorter.repeat(repeats), longer)


@dataclass(frozen=True, eq=False)
class Pooled:
    """Each element is a sum of terms from one record each, as a loss must be."""

    #: Where the records were added up. It starts the error if the value is used as anything but a loss.
    reason: str
    #: Each record's term, if the value is a plain total, such as a count.
    terms: Tensor | None = None
    #: Why the terms may not be each record's own after all, as for `Rows`.
    doubt: str | None = None
    #: What the mean losses in it have assumed, in order not to wait for a device.
    assumptions: tuple[EvenDivisors, ...] = ()

    def doubted(self, doubt: str | None) -> Pooled:
        """Return the same tag with `doubt`, unless it has one already."""
        if self.doubt or not doubt:
            return self
        return replace(self, doubt=doubt)


@dataclass(frozen=True)
class Mixed:
    """The value cannot be split by record."""

    #: Where the records were mixed, for the error if the value reaches a gradient.
    reason: str
    #: The value is still the records' own entries end to end, which offsets can tell apart.
    concatenated: bool = False
    #: No mixing was seen, only an operator without a rule.
    unknown: bool = False
    #: What the user can do about it, in whole sentences, if that is not to rewrite the step.
    remedy: str | None = None


Tag = Rows | Pooled | Mixed


def is_private(tag: Tag | None) -> bool:
    """Return whether a tensor with this tag depends on records."""
    if isinstance(tag, Rows):
        return not tag.guess
    return tag is not None


def leading_rows(batch: Batch, axis: int = 0, *, inner: int = 1, guess: bool = False) -> Rows:
    """Return the rows of a tensor that has the batch's records in order along `axis`."""
    if batch.size <= 1:
        return Rows(batch, None, guess=guess)
    return Rows(batch, axis, inner, guess=guess)


def rows_with_owners(batch: Batch, axis: int, owners: Tensor, guess: bool = False) -> Rows | None:
    """Return the simplest rows for which index i along `axis` comes from record `owners[i]`; None if it is empty."""
    if not len(owners):
        return None
    first_record = int(owners[0])
    rows_of_others = (owners != first_record).nonzero()
    if not len(rows_of_others):
        return Rows(batch, None, only=first_record, guess=guess)
    # The records may be in order, each with as many consecutive rows as the first.
    inner = int(rows_of_others[0])
    in_order = Rows(batch, axis, inner, guess=guess)
    period = inner * batch.size
    if len(owners) % period == 0 and torch.equal(in_order.row_owners(len(owners)), owners):
        return in_order
    return Rows(batch, axis, owners=owners, guess=guess)


def is_even(rows: Rows) -> bool:
    """Return whether every record has the same number of rows."""
    if rows.axis is None:
        return rows.batch.size <= 1
    if rows.owners is None:
        return True
    counts = torch.bincount(rows.owners, minlength=rows.batch.size)
    return bool((counts == counts[0]).all())


def by_record(tensor: Tensor, rows: Rows) -> Tensor:
    """Return [B, *tensor.shape], with the row axis cut down to each record's own rows, in order.

    Records with fewer rows than others are padded with zeros.
    """
    size = rows.batch.size
    axis = rows.axis
    if axis is None:
        if size <= 1:
            return tensor.unsqueeze(0)[:size]
        padded = tensor.new_zeros(size, *tensor.shape)
        padded[rows.only] = tensor
        return padded

    if rows.owners is None:
        shape = tensor.shape
        if axis == 0 and shape[0] == size * rows.inner:
            return tensor.view(size, rows.inner, *shape[1:])
        split = tensor.unflatten(axis, (-1, size, rows.inner))  # [..., repeats, B, inner, ...]
        records_first = split.movedim(axis + 1, 0)  # [B, ..., repeats, inner, ...]
        return records_first.flatten(axis + 1, axis + 2)

    # Sorted by record, a row's position among its record's rows is its distance from the first of them.
    owners = rows.row_owners(tensor.shape[axis])
    counts = torch.bincount(owners, minlength=size)
    order = owners.argsort(stable=True)
    record_starts = counts.cumsum(0) - counts
    position_in_record = torch.empty_like(owners)
    position_in_record[order] = torch.arange(len(owners), device="cpu") - record_starts[owners[order]]

    rows_first = tensor.movedim(axis, 0)
    padded = rows_first.new_zeros(size, int(counts.max()), *rows_first.shape[1:])
    record_of_row, position_of_row = upload(torch.stack([owners, position_in_record]), tensor.device)
    padded[record_of_row, position_of_row] = rows_first
    return padded.movedim(1, axis + 1)


def keep_record(tensor: Tensor, rows: Rows, record: int) -> Tensor:
    """Return `tensor` with zeros in the rows of every other record."""
    if rows.axis is None:
        return tensor if record == rows.only else torch.zeros_like(tensor)
    owners = rows.row_owners(tensor.shape[rows.axis])
    is_own = upload(owners == record, tensor.device)
    later_axes = [1] * (tensor.ndim - rows.axis - 1)
    return torch.where(is_own.view(-1, *later_axes), tensor, 0)

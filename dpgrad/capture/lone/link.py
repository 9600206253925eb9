"""Which lone record a model is being trained on, for when no tag says so."""

import weakref
from typing import Protocol

from dpgrad.capture.parameters import Conventions
from dpgrad.tracing.tags import Batch


class LoaderProgress(Protocol):
    """What a model needs to know of the loader that it was made private with."""

    #: The batch that was yielded last.
    latest: Batch | None

    def is_due(self, empty: Batch, rows: int) -> bool:
        """Return whether a step whose only gradients are of so many untagged `rows` is for the draw `empty`."""

    def next_lone_piece(self, is_empty: bool | None) -> Batch | None:
        """Return the piece that the next step is for, if the loader yields lone records and one is waiting."""


class LoneLink:
    """One model's tie to its loader."""

    def __init__(self) -> None:
        self._progress: weakref.ref[LoaderProgress] | None = None
        #: Whether the model was made private with a loader that yields lone records.
        self.is_expected = False
        #: The lone record that the model was last given. It is None after a call on any other batch.
        self.last_given: Batch | None = None
        #: The lone record whose results a backward pass has last reached.
        self.last_differentiated: Batch | None = None

    def attach(self, progress: LoaderProgress, one_by_one: bool) -> None:
        """Look for lone records in the loader that has `progress`."""
        self._progress = weakref.ref(progress)
        self.is_expected = one_by_one

    def waiting(self, is_empty: bool | None = None) -> Batch | None:
        """Return the lone piece that the next step is for, if any. `is_empty` says whether it seems to be empty."""
        progress = None if self._progress is None else self._progress()
        return None if progress is None else progress.next_lone_piece(is_empty)

    def is_latest(self, piece: Batch) -> bool:
        """Return whether the loader has yielded nothing since `piece`."""
        progress = None if self._progress is None else self._progress()
        return progress is not None and progress.latest is piece

    def is_due(self, empty: Batch, rows: int) -> bool:
        """Return whether a step whose only gradients are of so many untagged `rows` is for the draw `empty`."""
        progress = None if self._progress is None else self._progress()
        return progress is not None and progress.is_due(empty, rows)

    def owner_of_untagged_loss(self) -> Batch | None:
        """Return the batch whose gradient a loss without a tag gives, or None unless that is a lone record."""
        given = self.last_given
        waiting = self.waiting()
        if given is not None and (given.size == 0 or given is self.last_differentiated):
            is_due = waiting is None or given is self.waiting(is_empty=given.size == 0)
            if is_due:
                return given
        beside = waiting or given
        if beside is None:
            return None
        # No loss is known to come from the record, so this is a term on other data, or on the weights alone. It joins
        # the record's own gradient if that follows. Otherwise it may be of any rows, so its step must be unchecked,
        # or be charged as one in which a record can move the sum by 2C.
        return Batch(beside.size, merged=True)


_links: weakref.WeakKeyDictionary[Conventions, LoneLink] = weakref.WeakKeyDictionary()


def link_of(model: Conventions) -> LoneLink:
    """Return the link of the model that has these conventions."""
    link = _links.get(model)
    if link is None:
        link = _links[model] = LoneLink()
    return link

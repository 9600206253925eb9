"""The latest sorts of a batch's rows, against which an order or offsets from the whole batch are checked.

A mixture of experts gives each row a *key*, the number of its expert, and sorts all the batch's rows by key. The order
and each expert's count depend on every record, so their tags are `Mixed`. Yet they do nothing but bring each row to
the expert that its own record chose. The rules confirm that on each call, by comparing their values with the sort's.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.tags import Batch, Rows

# A layer uses its sort before the next layer makes one. It may make a few more in between, as to undo the first.
_REMEMBERED = 4


@dataclass(eq=False)
class Sort:
    """One sort of a vector of keys, each of which comes from one record."""

    #: The keys after sorting, on the device that sorted them.
    sorted_keys: Tensor
    #: For each place after sorting, the place before it. It is on the host, like `owners`.
    order: Tensor
    #: The record of each place after sorting.
    owners: Tensor
    #: The keys' doubt.
    doubt: str | None

    @cached_property
    def keys(self) -> Tensor:
        """The keys after sorting, on the host."""
        return self.sorted_keys.cpu()


_sorts: WeakKeyDictionary[Batch, deque[Sort]] = WeakKeyDictionary()


def note_sort(rows: Rows, sorted_keys: Tensor, order: Tensor, owners: Tensor) -> None:
    """Remember a sort of keys that had `rows`. The other arguments are as in `Sort`."""
    # They are copied because the model may go on to write to its own.
    sort = Sort(sorted_keys.detach().clone(), order.clone(), owners, rows.doubt)
    _sorts.setdefault(rows.batch, deque(maxlen=_REMEMBERED)).appendleft(sort)


def has_sorts(batch: Batch) -> bool:
    """Return whether any keys from `batch` have been sorted."""
    return batch in _sorts


def sorts_of(batch: Batch, length: int) -> Iterator[Sort]:
    """Yield the remembered sorts of `length` keys from `batch`, the latest first."""
    return (sort for sort in _sorts.get(batch, ()) if len(sort.order) == length)


def follows_sort(index: Tensor, rows: Rows, length: int) -> bool:
    """Return whether `index` takes each sorted key to its own row, among `length` `rows` that have K keys each.

    The keys were flattened from [length, K] or from [K, length], so the index is `order // K` or `order % length`.
    """
    if index.ndim != 1 or not length or len(index) % length != 0:
        return False
    for sort in sorts_of(rows.batch, len(index)):
        values = values_on_host(index).long()
        keys_per_row = len(index) // length
        is_order = torch.equal(values, sort.order // keys_per_row) or torch.equal(values, sort.order % length)
        if is_order and torch.equal(rows.row_owners(length)[values], sort.owners):
            return True
    return False

"""Which consecutive rows of a batch belong to each privacy unit.

In shapes, B is the number of rows and U the number of units. All of this is known on the host, so nothing here waits
for a device.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.devices import upload
from dpgrad.grad_samplers.sample_grads import wide_type

# Up to this many values, a CPU takes less time for one more pass over their sums than for a call for each size.
_FEW_VALUES = 1 << 18


class EqualUnits(NamedTuple):
    """Consecutive units with `size` rows each. A view of their rows puts each unit's together."""

    units: slice
    rows: slice
    size: int
    #: If it is given, `rows` are those of the batch once that has been put in this order.
    order: Tensor | None = None

    @classmethod
    def of_single_rows(cls, rows: slice) -> "EqualUnits":
        """Return `rows`, each as a unit of its own."""
        return cls(rows, rows, size=1)

    def split(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Return these units' rows of `tensor`, with the rows' `axis` split in two: the units, and each one's rows."""
        if self.order is not None:
            tensor = tensor.index_select(axis, upload(self.order, tensor.device))
        row_count = self.rows.stop - self.rows.start
        if row_count != tensor.shape[axis]:
            tensor = tensor.narrow(axis, self.rows.start, row_count)
        return torch.unflatten(tensor, axis, (row_count // self.size, self.size))

    def join_terms(self, factor: Tensor, axis: int = 0) -> Tensor:
        """Return a [..., B, T, ...] `factor` as [..., U, size T, ...]: a unit has the terms of all its rows."""
        return self.split(factor, axis).flatten(axis + 1, axis + 2)


class Units:
    """Units whose numbers of rows are `sizes`, in the order of their rows."""

    def __init__(self, sizes: Sequence[int], row_order: Sequence[int] | None = None) -> None:
        self.sizes = tuple(sizes)
        #: If a batch does not have the rows in that order, where it has each of them.
        self.row_order = row_order
        #: Each unit's first row, and then the number of all rows.
        self.starts = list(accumulate(self.sizes, initial=0))
        self._uploaded: dict[tuple[str, torch.device], Tensor] = {}
        self._selected: dict[tuple[int, int], Units] = {}

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def row_count(self) -> int:
        return self.starts[-1]

    @cached_property
    def by_size(self) -> list[EqualUnits]:
        """All units, in stretches of one size. Each stretch takes calls of its own, so sorted units are fastest."""
        stretches = []
        start = 0
        for size, members in groupby(self.sizes):
            units = slice(start, start + len(list(members)))
            stretches.append(EqualUnits(units, self.rows_of(units), size))
            start = units.stop
        return stretches

    def rows_of(self, units: slice) -> slice:
        """Return the rows of the chosen `units`."""
        start, stop, _ = units.indices(len(self))
        return slice(self.starts[start], self.starts[stop])

    def select(self, units: slice) -> "Units":
        """Return the chosen `units`, as those of a batch that has only their rows."""
        start, stop, _ = units.indices(len(self))
        if stop - start == len(self):
            return self
        if (start, stop) not in self._selected:
            self._selected[start, stop] = Units(self.sizes[start:stop])
        return self._selected[start, stop]

    def owners(self, device: torch.device) -> Tensor:
        """Return [B]: the unit of each row."""
        if ("owners", device) not in self._uploaded:
            owners = np.repeat(np.arange(len(self), dtype=np.int64), self.sizes)
            self._uploaded["owners", device] = upload(torch.from_numpy(owners), device)
        return self._uploaded["owners", device]

    def size_tensor(self, device: torch.device) -> Tensor:
        """Return the [U] `sizes` as integers on `device`."""
        if ("sizes", device) not in self._uploaded:
            self._uploaded["sizes", device] = upload(torch.from_numpy(np.array(self.sizes, dtype=np.int64)), device)
        return self._uploaded["sizes", device]

    def spread(self, values: Tensor) -> Tensor:
        """Return [U] `values` as [B], so that each row has its unit's."""
        return values.index_select(0, self.owners(values.device))

    def add_up(self, rows: Tensor) -> Tensor:
        """Return the [U, ...] sums of each unit's [B, ...] `rows`, in float32 or wider.

        The order of the additions is fixed, so a second call gives the same bits even on a GPU.
        """
        dtype = wide_type(rows)
        if len(self.by_size) == 1:
            return self.by_size[0].split(rows).sum(1, dtype=dtype)
        if rows.is_cpu and rows.dtype is dtype and rows.numel() <= _FEW_VALUES:
            return rows.new_zeros((len(self), *rows.shape[1:])).index_add_(0, self.owners(rows.device), rows)
        sums = rows.new_empty((len(self), *rows.shape[1:]), dtype=dtype)
        for equal in self.by_size:
            torch.sum(equal.split(rows), 1, dtype=dtype, out=sums[equal.units])
        return sums

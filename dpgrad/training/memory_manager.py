"""Opacus's way to ask for large batches in pieces."""

from typing import Any

from torch.utils.data import DataLoader

from dpgrad.data.loader import DPDataLoader
from dpgrad.errors import InvalidArgumentError


class BatchMemoryManager:
    """A context whose loader yields each draw in pieces of at most `max_physical_batch_size` records.

    Call `optimizer.step()` after every piece. It clips and adds up, and releases after a draw's last piece.
    """

    def __init__(self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Any) -> None:
        if not isinstance(data_loader, DPDataLoader) or not hasattr(optimizer, "_abandon"):
            raise InvalidArgumentError(
                "BatchMemoryManager takes the loader and the optimizer that make_private returned."
            )
        self._loader, self._optimizer = data_loader._split(max_physical_batch_size), optimizer

    def __enter__(self) -> DPDataLoader:
        return self._loader

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is KeyboardInterrupt:
            self._optimizer._abandon()
        else:
            self._optimizer._drop_partial_sum()

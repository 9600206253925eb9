"""Opacus's way to ask for large batches in pieces."""

from typing import Any

from torch.utils.data import DataLoader

from dpgrad.data.loader import DPDataLoader, in_pieces
from dpgrad.errors import InvalidArgumentError
from dpgrad.training.optimizer import has_parts, parts_of


class BatchMemoryManager:
    """A context whose loader yields each draw in pieces, as `make_private(max_physical_batch_size=...)` does.

    Call `optimizer.step()` after every piece. It clips and adds up, and releases after a draw's last piece.

    Args:
        data_loader: The loader that `make_private` returned.
        max_physical_batch_size: The most records in one piece.
        optimizer: The optimizer that `make_private` returned. If the block ends within a draw, its partial sum is
            dropped, and the report says so.
    """

    def __init__(self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Any) -> None:
        if not isinstance(data_loader, DPDataLoader) or not has_parts(optimizer):
            raise InvalidArgumentError(
                "BatchMemoryManager takes the loader and the optimizer that make_private returned."
            )
        self._loader = in_pieces(data_loader, max_physical_batch_size)
        self._optimizer = optimizer

    def __enter__(self) -> DPDataLoader:
        return self._loader

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        accumulator = parts_of(self._optimizer).accumulator
        if kind is KeyboardInterrupt:
            accumulator.abandon()
        else:
            accumulator.drop()

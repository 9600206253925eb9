"""The inputs and results of a compiled graph whose memory its gradients are computed from.

The code around the graph can write to these, and so could put one record's values into another's gradient. Autograd
does not always notice: the ids of a lookup are not saved through it, and a backend may lay a saved tensor out inside a
result, as Inductor does with the parts of a `cat`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import (
    disable_torch_function,
    saved_by_backend,
    sequence_number_of,
    storage_address,
    version_of,
)
from dpgrad.capture.autograd_graph import history
from dpgrad.errors import DpgradError


def _address(tensor: Tensor) -> int:
    return storage_address(tensor.untyped_storage())


def saved_among(values: Sequence[Any], results: Sequence[Any], first_node: int) -> set[int]:
    """Return the positions of those `values` that share memory with a tensor which the backend has saved.

    `results` are those of a call that has just been made. Its autograd nodes have numbers from `first_node` on.
    """

    def is_older(node: Any) -> bool:
        return sequence_number_of(node) < first_node

    roots = {result.grad_fn for result in results if isinstance(result, Tensor) and result.grad_fn is not None}
    nodes = {node for root in roots for node in history(root, stops_at=is_older)}
    with disable_torch_function():
        saved = {_address(tensor) for node in nodes for tensor in saved_by_backend(node)}
        return {index for index, value in enumerate(values) if isinstance(value, Tensor) and _address(value) in saved}


class Reads:
    """Those tensors in one call, each with its version when the graph had run."""

    def __init__(self) -> None:
        self._versions: list[tuple[Tensor, int]] = []

    def add(self, tensor: Tensor) -> None:
        """Have a write to `tensor` noticed from now on."""
        self._versions.append((tensor.detach(), version_of(tensor)))

    def check(self) -> None:
        """Raise if one of them has been written to."""
        if any(version_of(tensor) != version for tensor, version in self._versions):
            raise DpgradError(
                "An argument or a result of a compiled module was changed in place before backward(), and gradients "
                "are computed from it. Change a copy instead."
            )

    def behind(self, factors: Iterable[Tensor]) -> list[Tensor]:
        """Return those that share memory with `factors`, which the step will read."""
        addresses = set(map(_address, factors))
        return [tensor for tensor, _ in self._versions if _address(tensor) in addresses]

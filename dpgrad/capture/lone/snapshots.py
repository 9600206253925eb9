"""Copies of a model's parameters and buffers, to find which of them a call has changed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import buffers_of, parameters_of, unsaved_buffers_of
from dpgrad.distributed.shards import is_sharded
from dpgrad.tracing.state_writes import write_count

# A larger tensor is not copied in every call. Only the writes that an operator declares are noticed there.
_LARGEST_COPIED = 1 << 18


class Slot(NamedTuple):
    """A place in a layer that holds a parameter or a buffer."""

    registry: Any
    key: str
    #: False for a buffer that `state_dict` leaves out.
    is_saved: bool

    @property
    def tensor(self) -> Tensor | None:
        """What the slot holds now."""
        tensor: Tensor | None = self.registry[self.key]
        return tensor


def slots_of(root: nn.Module, buffers_only: bool) -> Iterator[tuple[str, Slot]]:
    """Yield each of a model's slots, with its full name."""
    for path, layer in root.named_modules():
        prefix = f"{path}." if path else ""
        unsaved = unsaved_buffers_of(layer)
        registries = [buffers_of(layer)] if buffers_only else [buffers_of(layer), parameters_of(layer)]
        for registry in registries:
            for key, _ in registry.items():  # A scripted module's registries have no `__iter__`.
                yield prefix + key, Slot(registry, key, key not in unsaved)


def _can_be_copied(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or is_sharded(tensor):
        return False
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return is_dense and 0 < tensor.numel() <= _LARGEST_COPIED


class Snapshot:
    """A model's parameters and buffers at one moment."""

    def __init__(self, slots: dict[str, Slot]) -> None:
        self.tensors: dict[str, Tensor | None] = {name: slot.tensor for name, slot in slots.items()}
        #: For each tensor that is not copied, how often it has been written to.
        self._writes: dict[str, int] = {}
        self._shapes: dict[str, torch.Size] = {}
        # The values are joined end to end, so that a device makes one copy, and is waited for once.
        self._names: dict[tuple[torch.device, torch.dtype], list[str]] = defaultdict(list)
        flat: dict[str, Tensor] = {}
        for name, tensor in self.tensors.items():
            if tensor is None:
                continue
            if _can_be_copied(tensor):
                self._names[tensor.device, tensor.dtype].append(name)
                self._shapes[name] = tensor.shape
                flat[name] = tensor.detach().reshape(-1)
            else:
                self._writes[name] = write_count(tensor)
        self._joined = {kind: torch.cat([flat[name] for name in names]) for kind, names in self._names.items()}

    def values(self) -> dict[str, Tensor]:
        """Return the values of the tensors that were copied, by name."""
        values = {}
        for kind, names in self._names.items():
            parts = self._joined[kind].split([self._shapes[name].numel() for name in names])
            for name, part in zip(names, parts, strict=True):
                values[name] = part.view(self._shapes[name])
        return values

    def is_uncopied(self, name: str, slot: Slot) -> bool:
        """Return whether `slot` still holds the tensor `name`, whose values were not copied."""
        return name not in self._shapes and slot.tensor is self.tensors.get(name)

    def changes_to(self, later: "Snapshot") -> list[str]:
        """Return the names of the tensors that differ in `later`."""
        changed = []
        for name, writes in later._writes.items():
            if later.tensors[name] is not self.tensors.get(name) or writes != self._writes.get(name):
                changed.append(name)
        have_same_values = self._shapes == later._shapes and self._names == later._names
        if have_same_values and all(_is_same(self._joined[kind], later._joined[kind]) for kind in self._joined):
            return changed
        before, after = self.values(), later.values()
        for name, value in after.items():
            if name not in before or not _is_same(before[name], value):
                changed.append(name)
        return changed


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Return whether two contiguous tensors have the same bits, so that NaN equals NaN."""
    if first.shape != second.shape or first.dtype != second.dtype or first.device != second.device:
        return False
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def put_back_values(slots: dict[str, Slot], before: Snapshot, changed: list[str]) -> None:
    """Give the `changed` tensors their earlier values, as far as those were kept."""
    values = before.values()
    for name in changed:
        tensor = before.tensors.get(name)
        slots[name].registry[slots[name].key] = tensor
        if tensor is not None and name in values:
            tensor.data = values[name].clone()

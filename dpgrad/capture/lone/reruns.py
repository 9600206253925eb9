"""Making a lone record's call again, on other values and on copies of all that the model keeps."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad._base.torch_private import (
    disable_torch_function,
    forward_hooks_of,
)
from dpgrad.capture.lone.snapshots import Slot, Snapshot
from dpgrad.capture.repeatable import keeping_random_state
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Batch, Rows, is_private
from dpgrad.tracing.unwinding import undoing

# Each test replaces a real number x by `scale * x + shift`. The first keeps order and sign, for a model that checks.
_ALTERATIONS = ((1.5, 0.25), (-8.0, -0.5))
#: The attributes that a call can change in place.
CONTAINERS = (list, deque, dict, np.ndarray)
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


def own_attributes(layer: nn.Module) -> dict[str, Any]:
    """Return a layer's attributes, but for those that every module has."""
    return {name: value for name, value in vars(layer).items() if name not in _TORCHS_ATTRIBUTES}


class Rerun:
    """Repeats a call that has been made. `before` is what the model's `slots` held when that began."""

    def __init__(
        self, forward: Forward, scope: Scope, arguments: Any, slots: dict[str, Slot], before: Snapshot
    ) -> None:
        self.scope = scope
        self.slots = slots
        self.before = before
        self._forward = forward
        self._arguments = arguments
        # The runs are another record's. So if the loop gets hold of one of their tensors, it cannot train on that.
        self._batch = scope.batch
        if scope.batch is not None and scope.batch.piece is not None:
            self._batch = Batch(scope.batch.size, scope.batch.piece)

    def versions(self) -> list[Any]:
        """Return a copy of the arguments, and then some with other values. Return none if no argument has a tag."""
        with disable_torch_function():
            unaltered = self._altered(scale=1.0, shift=0.0)
            if unaltered is self._arguments:
                return []
            return [unaltered, *(self._altered(scale, shift) for scale, shift in _ALTERATIONS)]

    def state_after(self, arguments: Any) -> Snapshot | None:
        """Return the state that a call on `arguments` would have left, or None if the model fails on them."""
        with self._on_copies(), suppress(Exception):
            self._call(arguments)
            with disable_torch_function():
                return Snapshot(self.slots)
        return None

    def results_after(self, earlier: Any, arguments: Any) -> list[Tensor] | None:
        """Return the results on `arguments` that follow a call on `earlier`, or None if the model fails on either."""
        with self._on_copies(), suppress(Exception):
            self._call(earlier)
            return find_tensors(self._call(arguments))
        return None

    def _call(self, arguments: Any) -> Any:
        with keeping_random_state(self.scope.root):
            return self._forward(Scope(self.scope.root, self._batch, traced=True), arguments)

    @contextmanager
    def _on_copies(self) -> Iterator[None]:
        """Give the model copies of its state inside the block, since the real backward pass needs its own."""
        layers = list(self.scope.root.modules())
        own_tensors = {name: slot.tensor for name, slot in self.slots.items()}
        # The block changes these.
        dicts: list[dict[Any, Any]] = [*map(vars, layers), *map(forward_hooks_of, layers)]
        registries = [(each, dict(each)) for each in dicts]

        def put_back() -> None:
            for name, slot in self.slots.items():
                slot.registry[slot.key] = own_tensors[name]
            for now, earlier in registries:
                for added in now.keys() - earlier.keys():
                    del now[added]
                now.update(earlier)

        with torch.no_grad(), undoing(put_back):
            with disable_torch_function():
                self._fill_slots_with_copies()
            for layer in layers:
                forward_hooks_of(layer).clear()  # They often keep features for the loss.
                for name, value in own_attributes(layer).items():
                    if type(value) in CONTAINERS:
                        vars(layer)[name] = copy.copy(value)
            yield

    def _fill_slots_with_copies(self) -> None:
        values = self.before.values()
        for name, slot in self.slots.items():
            earlier = self.before.tensors.get(name)
            if name in values:
                clone = values[name].clone()
                earlier = nn.Parameter(clone, requires_grad=False) if isinstance(earlier, nn.Parameter) else clone
            slot.registry[slot.key] = earlier

    def _altered(self, scale: float, shift: float) -> Any:
        """Return the arguments with copies of the record's tensors. Unless `scale` is 1, those have other values."""

        def alter(tensor: Tensor) -> Tensor:
            tag = tag_of(tensor)
            if not is_private(tag) or tensor.layout is not torch.strided or tensor.is_nested:
                return tensor
            if isinstance(tag, Rows) and self._batch is not None and tag.batch is self.scope.batch:
                tag = tag._replace(batch=self._batch)
            values = _other_values(tensor.detach(), scale, shift).contiguous()
            set_tag(values, tag)
            return follow(values)

        return map_tensors(alter, self._arguments)


def _other_values(values: Tensor, scale: float, shift: float) -> Tensor:
    if scale == 1:
        return values.clone()
    if values.is_floating_point() or values.is_complex():
        return values * scale + shift
    # 0 and 1 are the likeliest to be valid as ids and as labels.
    return (values == 0).to(values.dtype) if scale > 0 else torch.ones_like(values)

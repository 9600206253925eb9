"""Refusing writes of a lone record into saved state that the tracer cannot see.

Such a write goes through NumPy, `.item()` or a kernel. So a model's state is compared before and after each call. A
change may be harmless, as that of a counter or of spectral norm is. To tell, the model runs again on other values.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad._base.containers import map_tensors
from dpgrad._base.torch_private import buffers_of, disable_torch_function, parameters_of, unsaved_buffers_of
from dpgrad.capture.repeatable import keeping_random_state
from dpgrad.capture.traced_tensors import follow
from dpgrad.distributed.shards import is_sharded
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.state_writes import state_error, write_count
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import is_private
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing

# A larger tensor is not copied in every call. Only the writes that an operator declares are noticed there.
_LARGEST_COPIED = 1 << 18
# Each test replaces a real number x by `scale * x + shift`. The first keeps order and sign, for a model that checks.
_ALTERATIONS = ((1.5, 0.25), (-8.0, -0.5))


class _Slot(NamedTuple):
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


def _slots(root: nn.Module, buffers_only: bool) -> Iterator[tuple[str, _Slot]]:
    """Yield each of a model's slots, with its full name."""
    for path, layer in root.named_modules():
        prefix = f"{path}." if path else ""
        unsaved = unsaved_buffers_of(layer)
        registries = [buffers_of(layer)] if buffers_only else [buffers_of(layer), parameters_of(layer)]
        for registry in registries:
            for key, _ in registry.items():  # A scripted module's registries have no `__iter__`.
                yield prefix + key, _Slot(registry, key, key not in unsaved)


def _can_be_copied(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or is_sharded(tensor):
        return False
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return is_dense and 0 < tensor.numel() <= _LARGEST_COPIED


class _Snapshot:
    """A model's parameters and buffers at one moment."""

    def __init__(self, slots: dict[str, _Slot]) -> None:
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

    def changes_to(self, later: "_Snapshot") -> list[str]:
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


class StateWatch:
    """Watches one model. A tensor is tested the 1st, 2nd, 4th, 8th, ... time that a call changes it."""

    def __init__(self) -> None:
        self._changes: Counter[str] = Counter()

    def run(self, forward: Forward, sharded: bool, scope: Scope, arguments: Any) -> Any:
        """Return the result of the call. If it has written the record into the model's state, undo that and raise."""
        with disable_torch_function():
            # A sharded model swaps its parameters in every call.
            before = _Snapshot(dict(_slots(scope.root, buffers_only=sharded)))
        result = forward(scope, arguments)
        with disable_torch_function():
            slots = dict(_slots(scope.root, buffers_only=sharded))
            changed = before.changes_to(_Snapshot(slots))
        self._changes.update(changed)
        if not any(self._changes[name].bit_count() == 1 for name in changed):
            return result

        written = _written_from_record(_Rerun(forward, scope, arguments, slots, before), changed, may_rerun=not sharded)
        if written is None:
            return result
        self._changes.clear()  # So that the next call is tested, and refused, as well.
        with disable_torch_function():
            _put_back(slots, before, changed)
        raise state_error(written, "The model")

    @property
    def updated_by_calls(self) -> Collection[str]:
        """The names of the tensors that the model's own calls change, without the records as far as is known."""
        return self._changes.keys()

    def begin_backward(self, root: nn.Module) -> Callable[[], None]:
        """Return a check for the end of a backward pass, which raises if that has changed a buffer of `root`.

        Gradients have no tags, so any change counts, unless the calls make it too: a checkpoint repeats those.
        """
        with disable_torch_function(), untraced():
            slots = dict(_slots(root, buffers_only=True))
            before = _Snapshot(slots)

        def check() -> None:
            with disable_torch_function(), untraced():
                changed = before.changes_to(_Snapshot(slots))
                written = [name for name in changed if slots[name].is_saved and name not in self.updated_by_calls]
                _put_back(slots, before, written)
            if written:
                raise state_error(written[0], "The backward pass")

        return check


def _put_back(slots: dict[str, _Slot], before: _Snapshot, changed: list[str]) -> None:
    """Give the `changed` tensors their earlier values, as far as those were kept."""
    values = before.values()
    for name in changed:
        tensor = before.tensors.get(name)
        slots[name].registry[slots[name].key] = tensor
        if tensor is not None and name in values:
            tensor.data = values[name].clone()


# --- Running the model again ---


class _Rerun(NamedTuple):
    """A call that has changed the model's state, and the state that it began with."""

    forward: Forward
    scope: Scope
    arguments: Any
    slots: dict[str, _Slot]
    before: _Snapshot

    def state_after(self, arguments: Any) -> _Snapshot | None:
        """Return the state that a call on `arguments` would have left, or None if the model fails on them."""
        root = self.scope.root
        own_tensors = {name: slot.tensor for name, slot in self.slots.items()}
        attributes = [(vars(layer), dict(vars(layer))) for layer in root.modules()]

        def put_back() -> None:
            for name, slot in self.slots.items():
                slot.registry[slot.key] = own_tensors[name]
            for now, earlier in attributes:
                now.update(earlier)

        with torch.no_grad(), undoing(put_back):
            # The run gets copies, since the real call's backward pass needs the model's own tensors untouched.
            with disable_torch_function():
                values = self.before.values()
                for name, slot in self.slots.items():
                    earlier = self.before.tensors.get(name)
                    if name in values:
                        copy = values[name].clone()
                        earlier = nn.Parameter(copy, requires_grad=False) if isinstance(earlier, nn.Parameter) else copy
                    slot.registry[slot.key] = earlier
            with keeping_random_state(root), suppress(Exception):
                self.forward(Scope(root, self.scope.batch, traced=True), arguments)
                with disable_torch_function():
                    return _Snapshot(self.slots)
        return None


def _written_from_record(call: _Rerun, changed: list[str], may_rerun: bool) -> str | None:
    """Return the name of one of the `changed` tensors that depends on the record, if there is one."""
    with disable_torch_function():
        copied = call.before.values()
        for name in changed:
            tensor = call.slots[name].tensor
            if tensor is not None and is_private(tag_of(tensor)):
                return name
            if name not in copied and tensor is call.before.tensors.get(name):
                may_rerun = False  # Another run would write to the model's own tensor again.

    dependent, tested = _compare_reruns(call) if may_rerun else ([], [])
    if dependent:
        return dependent[0]
    # Of an untested change, the tracer's word is taken, unless it knows that values have been out of its sight.
    batch = call.scope.batch
    if not call.scope.escapes and not (batch is not None and batch.has_text):
        return None
    return next((name for name in changed if name not in tested and call.slots[name].is_saved), None)


def _compare_reruns(call: _Rerun) -> tuple[list[str], list[str]]:
    """Return the tensors that come out differently for other values of the record, and those that were tested.

    A change that the model makes only once, such as an initialisation, does not recur, and so is not tested.
    """
    with disable_torch_function():
        unaltered = _altered(call.arguments, scale=1.0, shift=0.0)
        versions = [_altered(call.arguments, scale, shift) for scale, shift in _ALTERATIONS]
    has_tensors_of_record = unaltered is not call.arguments
    baseline = call.state_after(unaltered) if has_tensors_of_record else None
    if baseline is None:
        return [], []
    outcomes = [outcome for outcome in map(call.state_after, versions) if outcome is not None]
    with disable_torch_function():
        copied = baseline.values()
        dependent = [name for outcome in outcomes for name in baseline.changes_to(outcome) if name in copied]
        tested = [name for name in call.before.changes_to(baseline) if name in copied]
    return dependent, tested if outcomes else []


def _altered(arguments: Any, scale: float, shift: float) -> Any:
    """Return `arguments` with copies of the record's tensors. Unless `scale` is 1, those have other values."""

    def alter(tensor: Tensor) -> Tensor:
        tag = tag_of(tensor)
        if not is_private(tag) or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        values = tensor.detach()
        if scale == 1 or values.is_floating_point() or values.is_complex():
            copy = values.clone() if scale == 1 else values * scale + shift
        elif scale > 0:
            copy = (values == 0).to(values.dtype)  # 0 and 1 are the likeliest to be valid as ids and as labels.
        else:
            copy = torch.ones_like(values)
        copy = copy.contiguous()
        set_tag(copy, tag)
        return follow(copy)

    return map_tensors(alter, arguments)

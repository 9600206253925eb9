"""Refusing a hand-written update, such as `p -= lr * p.grad`, while `p.grad` holds only a placeholder of zeros."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import FOREACH_PREFIX, disable_subclass_torch_function, storage_address
from dpgrad.errors import DpgradError
from dpgrad.tracing.tags import Batch

# The calls with which a parameter is updated, by their names without underscores or the prefix of `_foreach` calls.
_WRITES = frozenset({"add", "sub", "subtract", "addcdiv", "addcmul", "copy", "iadd", "isub", "setitem"})
_LEAVE_TORCH = ("numpy", "tolist", "__array__")
#: These are made on a plain alias, so that no pickle, copy or printout has one of dpgrad's classes.
COPYING_OR_SHOWING = ("__reduce_ex__", "__deepcopy__", "__repr__")

HAND_WRITTEN = (
    "A parameter is updated from p.grad before the private step, when p.grad holds only a placeholder of zeros, so "
    "the model would learn nothing. Call the step() of the optimizer that make_private returned. For an update rule "
    "of your own, pass it as a torch.optim.Optimizer, or use SGD with lr=0 and read the noisy p.grad after step()."
)


class Placeholder(Tensor):
    """Zeros in `p.grad`, in place of a gradient that has no noise yet."""

    #: The parameter whose `.grad` it is.
    parameter: "weakref.ref[Tensor]"
    #: The batch whose gradients it stands for, if a backward pass has left any.
    batch: Batch | None = None
    #: Called when its elements are read, and not only its norm.
    on_read: Callable[[], None] | None = None
    #: Whether the user has been told already that an update finds nothing in it.
    update_reported: bool = False


class _FromPlaceholder(Tensor):
    """A tensor computed from placeholders, such as `lr * p.grad`. After their step it acts as a plain one."""

    #: The placeholders that it was computed from.
    sources: "list[weakref.ref[Placeholder]]"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        for kind in types:
            if kind is not cls and kind is not Tensor:
                return NotImplemented  # A placeholder checks the call itself, and a traced tensor must report it.
        with disable_subclass_torch_function():
            if getattr(func, "__name__", "") in COPYING_OR_SHOWING:
                return func(args[0].detach(), *args[1:], **(kwargs or {}))
            return call_reading(func, args, kwargs or {})


def _placeholders_behind(tensors: list[Tensor]) -> list[Placeholder]:
    """Return the placeholders that are still waiting for a step, among `tensors` or what those were computed from."""
    found: dict[int, Placeholder] = {}
    for tensor in tensors:
        behind = [reference() for reference in tensor.sources] if isinstance(tensor, _FromPlaceholder) else [tensor]
        for grad in behind:
            if isinstance(grad, Placeholder) and grad.batch is not None and not grad.update_reported:
                found[id(grad)] = grad
    return list(found.values())


def _address_of(tensor: Tensor | None) -> int | None:
    """Return the address of the storage of a plain dense tensor or parameter, and None for anything else."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    return storage_address(tensor.untyped_storage())


def _is_update(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], sources: list[Placeholder]) -> bool:
    """Return whether the call adds to, or writes into, the parameter of one of `sources`."""
    operation = name.removeprefix(FOREACH_PREFIX).strip("_")
    if operation not in _WRITES:
        return False
    targets = tensors_in((*args[:1], kwargs.get("out")))
    # Storages are compared, because `p.data` is another tensor than `p`.
    target_addresses = {_address_of(target) for target in targets}
    target_addresses.discard(None)
    return any(_address_of(source.parameter()) in target_addresses for source in sources)


def call_reading(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call that reads placeholders, or tensors computed from them. Raise if it updates their parameters."""
    name = getattr(func, "__name__", "")
    given = tensors_in((*args, *kwargs.values()))
    sources = _placeholders_behind(given)
    reads_no_values = name.startswith("new_") or name.endswith("_like")
    if not sources or reads_no_values:
        return func(*args, **kwargs)
    if _is_update(name, args, kwargs, sources):
        raise DpgradError(HAND_WRITTEN)
    result = func(*args, **kwargs)
    # A single number is a norm or another statistic, which loops log all the time.
    outputs = [out for out in tensors_in(result) if type(out) is Tensor and out.ndim]
    if outputs or name in _LEAVE_TORCH:
        for source in sources:
            if source.on_read is not None:
                source.on_read()
    references = [weakref.ref(source) for source in sources]
    given_ids = {id(tensor) for tensor in given}
    for out in outputs:
        if id(out) not in given_ids:  # The caller's own buffer keeps its class.
            out.__class__ = _FromPlaceholder
            vars(out)["sources"] = references
    return result

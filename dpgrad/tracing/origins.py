"""What is known about tensors that have no tag."""

from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_torch_dispatch, disable_torch_function, version_of
from dpgrad.tracing.operation import Constant, Operation
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import fills_storage, notes_on
from dpgrad.tracing.tags import Batch

Result = TypeVar("Result")

_ORIGIN, _MET, _IMPORTED = "_dpgrad_origin", "_dpgrad_met", "_dpgrad_imported"


class Origin(Enum):
    """How the tracer saw an untagged tensor come about."""

    #: From `empty` or its kin, and not written since. Any values in it come from a kernel that nothing traced.
    BLANK = 1
    #: Computed from random draws, which treat every place in a batch alike.
    RANDOM = 2
    #: A selection from the records that happens to have no elements.
    EMPTY_SELECTION = 3


def origin_of(tensor: Tensor) -> Origin | None:
    """Return the origin of `tensor`, if it is one of those that matter."""
    return notes_on(tensor).get(_ORIGIN)


def set_origin(tensor: Tensor, origin: Origin | None) -> None:
    """Give an origin to everything in the tensor's storage."""
    if origin is None:
        notes_on(tensor).pop(_ORIGIN, None)
    else:
        notes_on(tensor)[_ORIGIN] = origin


def reads_values(call: Operation, constant: Constant) -> bool:
    """Return whether a call uses what is in `constant`, and does not just take it as room for its result."""
    is_room = constant.name in call.operator.written or call.values.get("beta") == 0
    return not (is_room and origin_of(constant.tensor) is Origin.BLANK)


def note_imported(tensor: Tensor) -> None:
    """Note that `tensor` has just been made from Python or NumPy values, or from raw bytes."""
    notes_on(tensor)[_IMPORTED] = True


def is_imported(tensor: Tensor) -> bool:
    """Return whether the values in `tensor` were put there by something other than torch's operators."""
    if _IMPORTED in notes_on(tensor) or origin_of(tensor) is Origin.BLANK:
        return True
    with disable_torch_function():
        # Memory that cannot be resized is shared with NumPy or another library. A model's weights may be mapped so.
        return tensor.layout is torch.strided and not tensor.requires_grad and not tensor.untyped_storage().resizable()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def note_public(tensor: Tensor, batch: Batch) -> None:
    """Remember that `tensor` met `batch` before any of its values had left torch, and so holds none of them."""
    notes, version = notes_on(tensor), _version(tensor)
    if _MET not in notes or notes[_MET][0] != version:
        notes[_MET] = version, batch.moment


def is_public(tensor: Tensor) -> bool:
    """Return whether `tensor` is as it was when `note_public` was told of it."""
    met = notes_on(tensor).get(_MET)
    if met is None or met[0] != _version(tensor):
        return False
    # Memory that cannot be resized is shared with NumPy, whose writes leave the version as it is.
    return tensor.layout is not torch.strided or tensor.untyped_storage().resizable()


def random_state() -> list[Tensor]:
    """Return the state of torch's default generators."""
    state = [torch.default_generator.get_state()]
    if torch.cuda.is_initialized():
        state.append(torch.cuda.get_rng_state())
    return state


def has_drawn_numbers(batch: Batch) -> bool:
    """Return whether the training loop, outside any private model, has drawn random numbers since it got `batch`."""
    before = batch.random_state
    if before is None or current.scope is not None:
        return False
    with disable_torch_dispatch():
        return not all(torch.equal(old, new) for old, new in zip(before, random_state(), strict=False))


def loop_draws_nothing(function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`, whose random draws, as for a model's dropout, are not the training loop's."""
    batch = current.drawn
    if batch is None or batch.random_state is None or has_drawn_numbers(batch):
        return function(*args)
    result = function(*args)
    batch.random_state = random_state()
    return result


def seems_random(tensor: Tensor, batch: Batch) -> bool:
    """Return whether `tensor` is taken for the result of random draws.

    A call such as `torch.randn(len(x), 8)` in the training loop has no tensor to report it. So there, a tensor that
    is new is taken for random if the generators have moved.
    """
    if origin_of(tensor) is Origin.RANDOM:
        return True
    met = notes_on(tensor).get(_MET)
    is_old = met is not None and met[0] == _version(tensor) and met[1] != batch.moment
    # A table that is cut to the batch's size does not fill its storage.
    is_cut = 0 not in tensor.stride() and not fills_storage(tensor)
    return not (is_old or is_cut or batch.left or batch.has_text) and has_drawn_numbers(batch)

"""Making autocast's casts before a captured product, so that dpgrad holds the tensors that were multiplied.

Left to itself, autocast casts inside the call. A tap would then keep the float32 input, which is twice as large and
cannot use the tensor cores. Autocast would also cast a detached weight anew for every use, because it keeps only the
casts of tensors that need gradients.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpgrad._base.containers import substitute
from dpgrad._base.torch_private import version_of
from dpgrad.capture.call import CapturedCall
from dpgrad.tracing.periodic_rows import view_of
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import notes_on

#: The captured calls that autocast runs in half precision on every kind of device.
_LOWERED = frozenset(
    {
        *(F.linear, torch.addmm, Tensor.addmm),
        *(torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d),
        *(torch.matmul, torch.mm, torch.bmm),
        *(Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__, Tensor.__rmatmul__),
    }
)
_has_autocast = cache(torch.amp.is_autocast_available)


def _target_type(tensor: Tensor) -> torch.dtype | None:
    """Return the type that autocast would cast an operand of a product to, or None if it would leave it as it is."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if not _has_autocast(kind) or not torch.is_autocast_enabled(kind):
        return None
    dtype = torch.get_autocast_dtype(kind)
    is_left_alone = tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point()
    return None if is_left_alone else dtype


def cast_input(x: Tensor) -> Tensor:
    """Return the tensor that a product under autocast reads in place of `x`.

    On the CPU that is left to autocast. Gradients are computed in float32 there, so a tap is best off with `x` itself.
    """
    dtype = None if x.is_cpu else _target_type(x)
    return x if dtype is None else x.to(dtype)


def cast_weight(weight: Tensor) -> Tensor:
    """Return `weight` detached, for a product. Under autocast, a parameter is cast once in each call of the model."""
    dtype = _target_type(weight)
    scope = current.scope
    if dtype is None or scope is None or type(weight) is not nn.Parameter or not torch.is_autocast_cache_enabled():
        return weight.detach()
    # Neither `weight.data = other` nor a write through `.data` changes the version. So casts go by the memory.
    casts = scope.cast_weights.setdefault(id(notes_on(weight)), {})
    key = (view_of(weight), version_of(weight), dtype)
    if key not in casts:
        original = weight.detach()  # It is kept so that no other memory can get the same id.
        casts[key] = (original, original.to(dtype))
    _, cast = casts[key]
    return cast


def with_casts(call: CapturedCall, x: Tensor) -> tuple[CapturedCall, Tensor]:
    """Return a call with the same result as the product `call`, and the tensor that it reads in place of `x`."""
    if call.func not in _LOWERED or not any(map(_target_type, call.tensors)):
        return call, x
    cast_x = cast_input(x)

    def cast(tensor: Tensor) -> Tensor:
        if tensor is x:
            return cast_x
        return tensor if call.source_of(tensor) is None else cast_weight(tensor)

    return CapturedCall(call.func, substitute(cast, call.args), substitute(cast, call.kwargs), {}), cast_x


def multiplied_type(x: Tensor, out: Tensor) -> torch.dtype:
    """Return the type in which a tap should keep an operand `x` of the product `out`: see `cast_input`."""
    return x.dtype if x.is_cpu or out.element_size() >= 4 else out.dtype


def as_multiplied(x: Tensor, out: Tensor) -> Tensor:
    """Return an operand `x` of the product `out` in the type that it was multiplied in, for a tap to keep.

    This casts only for the few calls whose casts `with_casts` leaves to autocast, since devices treat them differently.
    """
    dtype = multiplied_type(x, out)
    return x if dtype is x.dtype else x.to(dtype)

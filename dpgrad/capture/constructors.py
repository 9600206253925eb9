"""Finding out from the call stack which tensor class is being constructed from a traced tensor.

`nn.Parameter(x)` and `Subclass(x)` first make an alias of `x`, and raise if it has another class than they expect.
torch reports the alias to dpgrad, but not which constructor has asked for it.
"""

import inspect

from torch import Tensor, nn

from dpgrad.tracing.scope import user_frame


def is_making_a_parameter() -> bool:
    """Return whether `nn.Parameter(x)` is the caller. It requires that `x.detach()` has the class of `x`."""
    users_frame = user_frame()
    frame = inspect.currentframe()
    while frame is not None and frame is not users_frame:
        if frame.f_globals is vars(nn.parameter):
            return True
        frame = frame.f_back
    return False


def wanted_class() -> type | None:
    """Return the subclass of Tensor that the calling code may be constructing, as in `Subclass(x)`.

    That is the first one among the caller's local variables, and then among the globals that its code names.
    """
    frame = user_frame()
    if frame is None:
        return None
    local_values = list(frame.f_locals.values())
    global_values = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    for value in local_values + global_values:
        if _is_foreign_tensor_class(value):
            return value
    return None


def _is_foreign_tensor_class(value: object) -> bool:
    """Return whether `value` is a subclass of Tensor, and neither a parameter's class nor a traced tensor's."""
    if not isinstance(value, type) or not issubclass(value, Tensor) or value is Tensor:
        return False
    return not issubclass(value, nn.Parameter) and not hasattr(value, "only_reports")

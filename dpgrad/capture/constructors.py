"""Constructors that insist on the class of an alias of their argument, and do not say that it is they who ask."""

import inspect

from torch import Tensor, nn

from dpgrad.tracing.scope import user_frame


def is_making_a_parameter() -> bool:
    """Return whether `nn.Parameter(x)` is the caller. It insists that `x.detach()` has the class of `x`."""
    frame, user = inspect.currentframe(), user_frame()
    while frame is not None and frame is not user and frame.f_globals is not vars(nn.parameter):
        frame = frame.f_back
    return frame is not user


def wanted_class() -> type | None:
    """Return the subclass of Tensor that the calling code may be constructing, as in `Subclass(x)`.

    torch makes an alias first, and then insists that its class is the wanted one, without having said which that is.
    """
    frame = user_frame()
    if frame is None:
        return None
    named = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    kinds = (kind for kind in named if isinstance(kind, type) and issubclass(kind, Tensor) and kind is not Tensor)
    return next(
        (kind for kind in kinds if not issubclass(kind, nn.Parameter) and not hasattr(kind, "only_reports")), None
    )

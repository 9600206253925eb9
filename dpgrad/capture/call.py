"""One torch call in which sources meet records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from dpgrad._base.containers import substitute, tensors_in
from dpgrad.capture.sources import Source
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Rows
from dpgrad.tracing.tracer import untraced

_NO_DISPATCH = Tensor.__torch_dispatch__


def _has_own_operators(tensor: Tensor) -> bool:
    """Return whether the operators on `tensor` are torch's own, and not those of a class such as DTensor."""
    kind = type(tensor)
    return kind.__torch_dispatch__ is _NO_DISPATCH or getattr(kind, "only_reports", False)


def rows_of(value: Any) -> Rows | None:
    """Return the rows of `value` if it is a tensor with a row axis."""
    tag = tag_of(value) if isinstance(value, Tensor) else None
    return tag if isinstance(tag, Rows) and tag.axis is not None else None


@dataclass
class CapturedCall:
    """A call, and the sources among its arguments by `id`."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sources: dict[int, Source]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    def among(self, *values: Any) -> list[Source]:
        """Return the sources among `values`, in order."""
        return [self.sources[id(value)] for value in values if id(value) in self.sources]

    def shared(self, *values: Any) -> bool:
        """Return whether none of `values` has rows or depends on records."""
        return not any(isinstance(value, Tensor) and tag_of(value) is not None for value in values)

    def detach(self, value: Any) -> Any:
        """Return `value` cut off from autograd if it is a source."""
        if id(value) not in self.sources:
            return value
        with untraced():
            return value.detach()

    def run(self, replace: Callable[[Source], Tensor] | None = None) -> Any:
        """Make the call with each source replaced, by default with its detached self."""

        def swap(tensor: Tensor) -> Tensor:
            source = self.sources.get(id(tensor))
            return replace(source) if source and replace else self.detach(tensor)

        return self.func(*substitute(swap, self.args), **substitute(swap, self.kwargs))

    def run_keeping(self, rows: Rows) -> Tensor:
        """As `run`, for a call that is known to leave `rows` where they are, and so need not be traced."""
        # Only the tracer looks at the loop's untagged tensors, or hands on a doubt about the model's whole call.
        must_trace = current.scope is None or current.scope.doubt is not None
        if must_trace or self.kwargs or not all(map(_has_own_operators, self.tensors)):
            return self.run()
        with untraced():
            out = self.func(*[value.detach() if id(value) in self.sources else value for value in self.args])
        rows.batch.used |= not rows.guess
        set_tag(out, rows)
        return out


def is_in_place(func: Any) -> bool:
    """Return whether `func` writes to its first argument."""
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name == "__setitem__" or name[2:-2] in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod")
    return name.endswith("_")


def uncaptured(call: CapturedCall) -> Any:
    return call.func(*call.args, **call.kwargs)

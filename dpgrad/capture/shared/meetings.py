"""Calls in which the results of a public pass meet drawn records, as in `users @ negatives.T`.

Those results have the rows of another batch, so the call would seem to mix records. They depend on parameters and
public data alone, so they are made sources instead. Each record's gradient is pulled back through the pass's taps.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dpgrad._base.containers import find_tensors, map_tensors, substitute, tensors_in
from dpgrad.capture.call import is_in_place
from dpgrad.capture.guesses import refuse_ordinary_gradient
from dpgrad.capture.shared.public_passes import PublicPass, is_drawn
from dpgrad.capture.shared.row_prints import PRIVATE_ROWS, USE_PUBLIC_ROWS
from dpgrad.capture.sources import UntraceableError, find_source
from dpgrad.tracing.storage import add_doubt, set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, is_private
from dpgrad.tracing.tracer import untraced


def _shared_passes(tensors: list[Tensor]) -> dict[int, PublicPass]:
    """Return the shared pass whose rows each of `tensors` has, by `id`. It is empty unless another has drawn rows."""
    passes = {}
    for tensor in tensors:
        rows = tag_of(tensor)
        public = rows.batch.public if isinstance(rows, Rows) and not rows.guess else None
        if public is not None and public.can_be_shared():
            passes[id(tensor)] = public
    return passes if passes and any(map(is_drawn, tensors)) else {}


class _Sharing:
    """Replaces the results of shared `passes` by sources."""

    def __init__(self, passes: dict[int, PublicPass]) -> None:
        self._passes = passes
        #: The first doubt about a tensor that has been replaced.
        self.doubt: str | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        public = self._passes.get(id(tensor))
        if public is None:
            return tensor
        public.is_presumed_paired = False
        with untraced():
            untagged = tensor.clone()
        if public.has_private_rows():
            set_tag(untagged, Mixed(f"the model in {public.place} {PRIVATE_ROWS}", remedy=USE_PUBLIC_ROWS))
            return untagged
        if untagged.requires_grad:
            if not _is_source(untagged):
                return tensor
            refuse_ordinary_gradient(untagged)  # The pass's taps would take a record's gradient for a public one.
        rows = tag_of(tensor)
        assert isinstance(rows, Rows)
        self.doubt = self.doubt or rows.doubt or public.take_for_public()
        return untagged


def _is_source(tensor: Tensor) -> bool:
    try:
        return find_source(tensor) is not None
    except UntraceableError:
        return False


def call_with_public_rows(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[..., Any]) -> Any:
    """Return `make(args, kwargs)`, with sources in place of the results of shared passes.

    Return NotImplemented, without making the call, unless such results meet drawn records in it.
    """
    passes = _shared_passes(tensors_in((*args, *kwargs.values())))
    writes = is_in_place(func)
    if not passes or (writes and id(args[0]) in passes):
        return NotImplemented

    drawn = next(iter(passes.values())).drawn
    if any(public.count == drawn.size for public in passes.values()):
        # There is a row for each record, so the call may line them up, as `D(x) - D(fakes)` does.
        paired_before = drawn.paired_counts
        result = make(args, kwargs)
        if writes or not any(isinstance(tag_of(out), Mixed) for out in tensors_in(result)):
            return result
        drawn.paired_counts = paired_before

    sharing = _Sharing(passes)
    result = make(substitute(sharing, args), substitute(sharing, kwargs))
    outputs = tensors_in(args[0] if writes else result)
    if outputs and not any(is_private(tag_of(out)) for out in outputs) and all(out.numel() for out in outputs):
        return make(args, kwargs)  # The records gave only a type or a device, as in `scores.type_as(x)`.
    for out in outputs:
        add_doubt(out, sharing.doubt)
    return result


def with_public_sources(arguments: Any) -> tuple[Any, str | None]:
    """Do the same for a model's (args, kwargs). Return them, and any doubt about the model's results."""
    passes = _shared_passes(find_tensors(arguments))
    sharing = _Sharing({key: public for key, public in passes.items() if public.count != public.drawn.size})
    return (map_tensors(sharing, arguments) if passes else arguments), sharing.doubt

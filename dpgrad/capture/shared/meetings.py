"""Calls in which the results of a public pass meet drawn records, as in `users @ negatives.T`, or each other.

Those results have the rows of another batch, so the call would seem to mix records. They depend on parameters and
public data alone, so they are made sources instead. Each record's gradient is pulled back through the pass's taps.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from dpgrad._base.containers import find_tensors, map_tensors, substitute, tensors_in
from dpgrad._base.torch_private import version_of
from dpgrad.capture.call import is_in_place
from dpgrad.capture.guesses import refuse_ordinary_public_gradient
from dpgrad.capture.shared.public_passes import PublicPass, is_drawn
from dpgrad.capture.shared.row_prints import PRIVATE_ROWS, USE_PUBLIC_ROWS
from dpgrad.capture.shared.term_graph import mark_public_result
from dpgrad.capture.sources import UntraceableError, find_source
from dpgrad.tracing.factors import terms_of
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import add_doubt, notes_on, set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Pooled, Rows, is_private
from dpgrad.tracing.tracer import untraced

_TOTAL_KEY = "_dpgrad_public_total"


class _PublicTotal(NamedTuple):
    """The note on a total that was computed from one public pass alone. It holds until the total is written to."""

    public: PublicPass
    tag: Pooled
    version: int


def _pass_of(tensor: Tensor) -> PublicPass | None:
    """Return the public pass whose rows `tensor` has or adds up, if that may be shared."""
    tag = tag_of(tensor)
    public = None
    if isinstance(tag, Rows) and not tag.guess:
        public = tag.batch.public
    elif isinstance(tag, Pooled):
        note = notes_on(tensor).get(_TOTAL_KEY)
        if note is not None and note.tag is tag and note.version == version_of(tensor):
            public = note.public
    return public if public is not None and public.can_be_shared() else None


def _passes_of(tensors: list[Tensor]) -> dict[int, PublicPass]:
    """Return `_pass_of` each of `tensors` that has one, by `id`."""
    return {id(tensor): public for tensor in tensors if (public := _pass_of(tensor)) is not None}


def _rows_beside_records(tensors: list[Tensor]) -> dict[int, PublicPass]:
    """Do `_passes_of` for those of `tensors` that have rows. It is empty unless another has drawn rows."""
    passes = _passes_of([tensor for tensor in tensors if isinstance(tag_of(tensor), Rows)])
    return passes if passes and any(map(is_drawn, tensors)) else {}


def _mixes(result: Any) -> bool:
    return any(isinstance(tag_of(out), Mixed) for out in tensors_in(result))


class _Sharing:
    """Replaces the results of shared `passes` by sources."""

    def __init__(self, passes: dict[int, PublicPass], is_without_records: bool = False) -> None:
        self._passes = passes
        #: Whether the call has no drawn rows among its arguments.
        self._is_without_records = is_without_records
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
            mark_public_result(untagged, terms_of(tensor))
            # The pass's taps would take a record's gradient for a public one. An empty draw's loss has none.
            if public.drawn.size or not self._is_without_records:
                refuse_ordinary_public_gradient(untagged)
        tag = tag_of(tensor)
        assert isinstance(tag, (Rows, Pooled))
        self.doubt = self.doubt or tag.doubt or public.take_for_public()
        return untagged


def _is_source(tensor: Tensor) -> bool:
    try:
        return find_source(tensor) is not None
    except UntraceableError:
        return False


def call_with_public_rows(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[..., Any]) -> Any:
    """Return `make(args, kwargs)`, with sources in place of the results of shared passes.

    Return NotImplemented, without making the call, if there can be no need for that.
    """
    tensors = tensors_in((*args, *kwargs.values()))
    passes = _rows_beside_records(tensors)
    writes = is_in_place(func)
    if not passes and not writes and current.scope is None:
        return _call_on_public_values(tensors, args, kwargs, make)
    if not passes or (writes and id(args[0]) in passes):
        return NotImplemented

    drawn = next(iter(passes.values())).drawn
    if any(public.count == drawn.size for public in passes.values()):
        # There is a row for each record, so the call may line them up, as `D(x) - D(fakes)` does.
        paired_before = drawn.paired_counts
        result = make(args, kwargs)
        if writes or not _mixes(result):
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


def _call_on_public_values(
    tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[..., Any]
) -> Any:
    """Do `call_with_public_rows` for a call in the training loop in which no public rows meet drawn ones.

    Public rows keep their tags for as long as they can, so that their loss may have a backward pass of its own. They
    become sources only where they would seem to mix records, as in `scores.mean(0).square()`.
    """
    passes = _passes_of(tensors)
    if not passes:
        return NotImplemented
    for first, second in pairwise(passes.values()):
        first.meet(second)
    result = make(args, kwargs)
    if not _mixes(result):
        _note_public_totals(tensors_in(result), tensors, passes)
        return result
    if _mixes(tensors) or not any(tensor.requires_grad for tensor in tensors):
        return result

    sharing = _Sharing(passes, is_without_records=not any(map(is_drawn, tensors)))
    result = make(substitute(sharing, args), substitute(sharing, kwargs))
    for out in tensors_in(result) if sharing.doubt else ():
        if is_private(tag_of(out)):
            add_doubt(out, sharing.doubt)
        else:  # It has no tag that could carry the doubt.
            set_tag(out, Mixed(f"rows meet that may not be public, since {sharing.doubt}"))
    return result


def _note_public_totals(outputs: list[Tensor], inputs: list[Tensor], passes: dict[int, PublicPass]) -> None:
    """Note the totals among a call's `outputs`, if all its `inputs` with a tag come from one of the `passes`."""
    public = next(iter(passes.values()))
    if any(is_private(tag_of(tensor)) and passes.get(id(tensor)) is not public for tensor in inputs):
        return
    for out in outputs:
        tag = tag_of(out)
        if isinstance(tag, Pooled) and not out.is_inference():
            notes_on(out)[_TOTAL_KEY] = _PublicTotal(public, tag, version_of(out))


def with_public_sources(arguments: Any) -> tuple[Any, str | None]:
    """Do the same for a model's (args, kwargs). Return them, and any doubt about the model's results."""
    passes = _rows_beside_records(find_tensors(arguments))
    sharing = _Sharing({key: public for key, public in passes.items() if public.count != public.drawn.size})
    return (map_tensors(sharing, arguments) if passes else arguments), sharing.doubt

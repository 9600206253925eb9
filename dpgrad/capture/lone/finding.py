"""Finding the lone record that a model's call is for, and judging the arguments that have no tag."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from dpgrad._base.containers import find_tensors, map_tensors
from dpgrad.capture.gaps import find_gaps
from dpgrad.capture.lone.link import LoneLink
from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.shared.evidence import doubt_about_inputs
from dpgrad.capture.shared.row_prints import PRIVATE_ROWS, RowPrints
from dpgrad.capture.traced_tensors import follow
from dpgrad.tracing.lone import is_lone
from dpgrad.tracing.origins import note_public
from dpgrad.tracing.storage import is_tagged, set_tag
from dpgrad.tracing.tags import Batch, leading_rows

_FETCHED_AHEAD = "the loop fetches ahead, and the model's input was matched to a drawn record by its order alone"
_SEVERAL_ROWS = (
    "the model was given several rows that dpgrad has not followed, and they were all taken for one drawn record's "
    "(make them in the dataset or in the model)"
)


class LoneCall(NamedTuple):
    """A call of a model while the loop works on a lone record."""

    record: Batch
    #: The call's (args, kwargs), with tagged copies of the tensors that may have been made from the record.
    arguments: Any
    #: Whether the model is given the record. If not, the call is a term of that record's loss on other data.
    is_given: bool
    #: Why the arguments may hold other records. A step that trains on the call's results is then unchecked.
    doubt: str | None = None


def find_call(link: LoneLink, arguments: Any, known: Batch | None, batch_axis: int) -> LoneCall | None:
    """Return the call on (args, kwargs), or None if it is no lone record's.

    It goes by `known`, the batch in their tags, and otherwise by the piece that is waiting for its step.
    """
    if known is not None:
        if not is_lone(known):
            return None
        return LoneCall(known, _with_record_tags(arguments, known), is_given=True)
    if link.waiting() is None:
        return None
    has_gaps = bool(find_gaps(arguments, stand_ins=[], offset_paths=[]))
    record = link.waiting(is_empty=has_gaps)
    assert record is not None
    tensors = [tensor for tensor in find_tensors(arguments) if not _is_weight(tensor)]
    is_given = _may_be_made_from(record, tensors, link) if record.size else has_gaps
    rows = next((tensor.size(batch_axis) for tensor in tensors if tensor.ndim > batch_axis), 1)
    if not is_given:
        return _call_on_other_data(record, arguments, tensors, rows)
    doubt = _doubt_about_match(record, rows, link)
    return LoneCall(record, _with_record_tags(arguments, record), is_given=True, doubt=doubt)


def _is_out_of_sight(record: Batch) -> bool:
    """Return whether the loop has values of the record that no tag follows, such as text or arrays."""
    return bool(record.piece.opaque or record.has_text or record.left)


def _may_be_made_from(record: Batch, untagged: list[Tensor], link: LoneLink) -> bool:
    """Return whether a model's `untagged` arguments are to be taken for the `record`'s."""
    if not _is_out_of_sight(record):
        return False
    if record.has_text or link.last_given is not record:
        return True
    # The model has had the record already. A logged loss must not turn a later term on public data into the record.
    return doubt_about_inputs(untagged, record) is not None


def _doubt_about_match(record: Batch, rows: int, link: LoneLink) -> str | None:
    """Return why a model's untagged `rows` that are taken for the `record`'s may hold other records too."""
    if not record.size:
        return None
    if not link.is_latest(record):
        return _FETCHED_AHEAD
    # A record's windows or crops look just like a replay buffer, or like a batch that was never drawn.
    return _SEVERAL_ROWS if rows > 1 else None


def _call_on_other_data(record: Batch, arguments: Any, untagged: list[Tensor], rows: int) -> LoneCall | None:
    """Return the call of a term beside `record`. Return None for a batch of private rows, which needs the rules."""
    prints = RowPrints.of(record.piece.draw.memory)
    if prints.has_private(prints.read(untagged)):
        # A batch of one row would pass for the record, since it has the same size.
        return None if rows > 1 else LoneCall(record, arguments, is_given=False, doubt=f"the model {PRIVATE_ROWS}")
    doubt = doubt_about_inputs(untagged, record) if record.size else None
    if doubt is None:
        for tensor in untagged:
            note_public(tensor, record)  # Values that leave torch later cannot be in it.
    return LoneCall(record, arguments, is_given=False, doubt=doubt)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or find_tracked(tensor) is not None


def _with_record_tags(arguments: Any, record: Batch) -> Any:
    """Return `arguments` with tagged copies of their untagged tensors, if those may have been made from `record`."""
    if not record.size or not _is_out_of_sight(record):
        return arguments
    copies: dict[int, Tensor] = {}  # Arguments that were one object stay one.

    def tagged(tensor: Tensor) -> Tensor:
        if _is_weight(tensor) or is_tagged(tensor):
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()  # A tag covers a whole storage, which may be a whole dataset.
            set_tag(copies[id(tensor)], leading_rows(record))
        return follow(copies[id(tensor)])

    return map_tensors(tagged, arguments)

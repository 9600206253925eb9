"""What the tracer notes about one operator's result besides its rows: doubts, factors, treatments and origins."""

from dataclasses import replace

import torch
from torch import Tensor

from dpgrad._base.torch_private import base_of, storage_address, storage_use_count
from dpgrad.tracing.doubts import doubt_about, is_random_treatment
from dpgrad.tracing.escapes import note_out_of_sight
from dpgrad.tracing.factors import merged, set_terms, terms_after, terms_of
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import Origin, origin_of, reads_values, set_origin
from dpgrad.tracing.places import set_treatment, treatment_by, varies_by_record, write_treatment
from dpgrad.tracing.scope import current, drawn_batch, where
from dpgrad.tracing.state_writes import refuse_write_to_state
from dpgrad.tracing.storage import fills_storage, is_tagged, set_tag, tag_of, write_tag
from dpgrad.tracing.tags import Pooled, Rows, Tag, is_private, leading_rows


def _check_write(tensor: Tensor, tag: Tag) -> None:
    """Look at a tensor that has had no tag, and is about to be given values with `tag`."""
    refuse_write_to_state(tensor)
    if current.scope is not None or tensor.layout is not torch.strided:
        return
    # From now on the tensor and its base report their calls. Other views of the memory, and NumPy's, do not.
    storage = tensor.untyped_storage()
    known_users = 2 if base_of(tensor) is None else 3
    if not storage.resizable() or storage_use_count(storage_address(storage)) > known_users:
        note_out_of_sight(tag, "writes values of the records into memory that other tensors or arrays share")


def _as_it_was(constant: Constant) -> Constant:
    """Return a copy of a constant that is about to be overwritten, since it is examined after the call."""
    copy = constant.tensor.clone()
    set_origin(copy, origin_of(constant.tensor))
    return Constant(constant.name, copy)


def prepare_writes(call: Operation, constants: list[Constant], written: list[Tensor], tag: Tag) -> list[Constant]:
    """Look at what a call is about to write values with `tag` into, and return its constants as they are now."""
    for tensor in written:
        if not is_tagged(tensor):
            _check_write(tensor, tag)
    return [_as_it_was(each) if each.name in call.operator.written else each for each in constants]


def note_unwritten(call: Operation, constants: list[Constant]) -> None:
    """Note it if a call reads memory in which no operator has put anything."""
    for constant in constants:
        if origin_of(constant.tensor) is not Origin.BLANK or not constant.tensor.numel():
            continue
        if "::" in call.operator.name:
            # Operators outside ATen, such as FSDP's all-gather, fill buffers without declaring it.
            set_origin(constant.tensor, None)
        elif reads_values(call, constant):
            note_out_of_sight(None, "reads a tensor that was filled outside of torch's operators")


def _has_origin(constants: list[Constant], origin: Origin) -> bool:
    return any(origin_of(constant.tensor) is origin for constant in constants)


def _scales_by_place(call: Operation, constants: list[Constant], out: Tensor) -> bool:
    """Return whether random values are combined with a table by place, as in `rand(B) * arange(B)`."""
    batch = current.scope.batch if current.scope else None
    if batch is None or not call.operator.pointwise or not out.is_floating_point() or out.shape[:1] != (batch.size,):
        return False
    tables = [tensor for _, tensor in constants if origin_of(tensor) is None and tensor.ndim == out.ndim]
    return any(len(table) == batch.size and varies_by_record(table, leading_rows(batch)) for table in tables)


def store_origin(
    call: Operation, constants: list[Constant], out: Tensor, reads_records: bool, is_written: bool
) -> None:
    """Put on `out` how it came about. `reads_records` says whether the call has read any records."""
    if not out.numel():
        if not is_written and (reads_records or _has_origin(constants, Origin.EMPTY_SELECTION)):
            set_origin(out, Origin.EMPTY_SELECTION)
    elif reads_records:
        if is_written:
            set_origin(out, None)
    elif call.operator.blank:
        set_origin(out, Origin.BLANK)
    else:
        is_random = call.operator.random or _has_origin(constants, Origin.RANDOM)
        set_origin(out, Origin.RANDOM if is_random and not _scales_by_place(call, constants, out) else None)


def store_tag(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Tag | None, is_written: bool
) -> None:
    """Put on `out` its tag, with any doubt about it, and what else is followed for such a tag."""
    terms = None
    if isinstance(tag, (Rows, Pooled)):
        doubt = doubt_about(call, inputs, constants, out, tag)
        if doubt is not tag.doubt:
            tag = tag._replace(doubt=doubt) if isinstance(tag, Rows) else replace(tag, doubt=doubt)
        terms = terms_after(call, inputs, constants, tag)
    is_part = isinstance(tag, Rows) and tag.batch.part_of is not None
    if is_written and not fills_storage(out):
        if terms is not None:
            set_terms(out, merged(terms_of(out), terms) if is_tagged(out) else terms)
        if is_private(tag) or is_tagged(out):
            write_tag(out, tag, where, _write_treatment(call, inputs, constants, out, tag))
        return
    if is_part:
        set_treatment(out, treatment_by(call, inputs, constants))
    if terms is not None:
        set_terms(out, terms)
    if not is_written or is_private(tag) or is_tagged(out):
        set_tag(out, tag)


def _write_treatment(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Tag | None
) -> int | None:
    """Return the digest of a write into a view, or None if it does not set some records apart."""
    if isinstance(tag, Rows) and tag.batch.part_of is None:
        return None
    batch = drawn_batch(tag or tag_of(out))
    if batch is None or (not out.requires_grad and is_random_treatment(inputs, batch)):
        return None
    return write_treatment(call, inputs, constants, out)

"""What the tracer notes about one operator's result besides its rows: doubts, factors, treatments and origins."""

from dataclasses import replace

import torch
from torch import Tensor

from dpgrad._base.devices import is_borrowed
from dpgrad._base.torch_private import base_of, storage_address, storage_use_count
from dpgrad.tracing.doubts import doubt_about, is_random_treatment, some_records
from dpgrad.tracing.escapes import note_out_of_sight
from dpgrad.tracing.factors import Terms, merged, pooled_from, set_terms, terms_after, terms_of
from dpgrad.tracing.known_values import note_copy
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import Origin, origin_of, reads_values, set_origin
from dpgrad.tracing.picked_parts import picked_part
from dpgrad.tracing.places import varies_by_record
from dpgrad.tracing.readings import note_empty_selection
from dpgrad.tracing.recipes import forget_recipe, note_total
from dpgrad.tracing.scales import note_scales_of
from dpgrad.tracing.scope import current, drawn_batch, in_custom_function, where
from dpgrad.tracing.shares import has_shares, part_of, set_shares, shares_after
from dpgrad.tracing.state_writes import refuse_write_to_state
from dpgrad.tracing.storage import (
    add_doubt,
    fills_storage,
    is_all_entries,
    is_tagged,
    note_lost_guess,
    set_tag,
    tag_of,
    write_tag,
)
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, is_private, leading_rows
from dpgrad.tracing.treatments import set_treatment, treatment_by, treatment_of, write_treatment


def _check_first_write(tensor: Tensor, tag: Tag) -> None:
    """Check an untagged tensor that is about to be given values with `tag`.

    Raise if it is a parameter or a buffer. Note an escape if its memory can be read where the tracer cannot see.
    """
    refuse_write_to_state(tensor)
    if current.scope is not None or tensor.layout is not torch.strided:
        return
    # From now on the tensor and its base report their calls. Other views of the memory, and NumPy's, do not.
    storage = tensor.untyped_storage()
    known_users = 2  # `tensor` and `storage`.
    if base_of(tensor) is not None:
        known_users += 1
    is_shared_with_numpy = is_borrowed(storage)
    if is_shared_with_numpy or storage_use_count(storage_address(storage)) > known_users:
        note_out_of_sight(tag, "writes values of the records into memory that other tensors or arrays share")


def _copy_before_write(constant: Constant) -> Constant:
    """Return a copy of a constant that is about to be overwritten, since it is examined after the call."""
    copy = constant.tensor.clone()
    set_origin(copy, origin_of(constant.tensor))
    note_copy(constant.tensor, copy)
    return Constant(constant.name, copy)


def prepare_writes(call: Operation, constants: list[Constant], written: list[Tensor], tag: Tag) -> list[Constant]:
    """Check the tensors that are about to get values with `tag`. Return the constants as they are before the write."""
    for tensor in written:
        if not is_tagged(tensor):
            _check_first_write(tensor, tag)
    before_write = []
    for constant in constants:
        is_written = constant.name in call.operator.written
        before_write.append(_copy_before_write(constant) if is_written else constant)
    return before_write


def note_unwritten(call: Operation, constants: list[Constant], is_declared: bool = False) -> None:
    """Note it if a call reads memory in which no operator has put anything."""
    for constant in constants:
        if origin_of(constant.tensor) is not Origin.BLANK or not constant.tensor.numel():
            continue
        if "::" in call.operator.name and not is_declared:
            # Operators outside ATen, such as FSDP's all-gather, fill buffers without declaring it.
            set_origin(constant.tensor, None)
        elif reads_values(call, constant):
            note_out_of_sight(None, "reads a tensor that was filled outside of torch's operators")


def _has_origin(constants: list[Constant], origin: Origin) -> bool:
    """Return whether any of `constants` has `origin`."""
    return any(origin_of(constant.tensor) is origin for constant in constants)


def _scales_by_place(call: Operation, constants: list[Constant], out: Tensor) -> bool:
    """Return whether random values are combined with a table by place, as in `rand(B) * arange(B)`."""
    batch = None if current.scope is None else current.scope.batch
    # A GPU's dropout draws its mask and multiplies by it in one call.
    is_product = call.operator.pointwise or call.operator.name == "native_dropout"
    if batch is None or not is_product or not out.is_floating_point():
        return False
    if out.shape[:1] != (batch.size,):
        return False
    for _, tensor in constants:
        is_table = origin_of(tensor) is None and tensor.ndim == out.ndim and len(tensor) == batch.size
        if is_table and varies_by_record(tensor, leading_rows(batch)):
            return True
    return False


def store_origin(
    call: Operation, constants: list[Constant], out: Tensor, reads_records: bool, is_written: bool
) -> None:
    """Note the `Origin` of `out`. `reads_records` says whether the call has read any records."""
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
        if is_random and not _scales_by_place(call, constants, out):
            set_origin(out, Origin.RANDOM)
        else:
            set_origin(out, None)


def store_tag(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Tag | None, is_written: bool
) -> None:
    """Give `out` its tag with any doubt about it, its terms, and for a part of a batch its treatment."""
    if is_written and tag is None and not inputs:
        tag = _guess_under_constants(out, constants)
        if tag is not None:
            inputs = [Input("self", out, tag)]
    if is_written and not is_private(tag) and _contradicts_guess(out, tag):
        tag = _after_contradicted_guess()

    # A write gives guessed rows to a tensor that has had no tag only if their taps become all of its history.
    takes_guess = False
    if is_written and not is_private(tag) and not is_tagged(out) and _has_trainable_guess(inputs):
        takes_guess = tag is not None and not out.requires_grad
        note_lost_guess(out)  # This counts only for as long as it has no tag.

    if call.operator.name in ("index", "index_select"):
        picked = picked_part(call, inputs, out, tag)
        if picked is not None:
            # Whether the loop goes on to pick all the other records is judged in the step.
            set_treatment(out, treatment_of(inputs[0].tensor, of_all_records=True))
            set_terms(out, terms_of(inputs[0].tensor))
            set_tag(out, picked.doubted(inputs[0].tag.doubt if isinstance(inputs[0].tag, Rows) else None))
            return
    if not out.numel():
        note_empty_selection(inputs)

    terms = None
    if isinstance(tag, (Rows, Pooled)):
        doubt = doubt_about(call, inputs, constants, out, tag)
        if doubt is not tag.doubt:
            tag = tag._replace(doubt=doubt) if isinstance(tag, Rows) else replace(tag, doubt=doubt)
        terms = terms_after(call, inputs, constants, tag)
        note_scales_of(call, inputs, constants)
        if isinstance(tag, Pooled) or tag.batch.part_of is not None:
            tag = _store_shares(call, inputs, constants, out, tag, terms, is_written)
    if isinstance(tag, Pooled):
        note_total(call, inputs, constants, out, is_written)
    elif is_written:
        forget_recipe(out)
    if terms is not None and inputs and inputs[0].tensor.ndim and (isinstance(tag, Pooled) or not out.ndim):
        terms = pooled_from(terms, inputs[0].tag)

    if is_written and not fills_storage(out):
        # The rest of the storage keeps its values, so what is known about those must be kept too.
        if terms is not None:
            if is_tagged(out):
                terms = merged(terms_of(out), terms)
            set_terms(out, terms)
        if is_private(tag) or is_tagged(out) or takes_guess:
            treatment = _treatment_by_write(call, inputs, constants, out, tag)
            write_tag(out, tag, where, treatment)
        return

    # A model's call on a part is one step of that part's treatment: see `part_calls.py`.
    part = part_of(tag)
    if part is not None and (current.scope is None or current.scope.batch is not part):
        set_treatment(out, treatment_by(call, inputs, constants, out))
    if terms is not None:
        set_terms(out, terms)
    if not is_written or is_private(tag) or is_tagged(out) or takes_guess:
        set_tag(out, tag)


def _store_shares(
    call: Operation,
    inputs: list[Input],
    constants: list[Constant],
    out: Tensor,
    tag: Rows | Pooled,
    terms: Terms,
    is_written: bool,
) -> Rows | Pooled:
    """Give `out` the shares of the parts that it adds up. Return `tag`, with a doubt if they cannot be followed."""
    comes_from_parts = any(has_shares(given.tensor, given.tag) for given in inputs)
    if is_written and not is_all_entries(out):
        # Shares are those of a whole storage.
        is_total_of_parts = isinstance(tag, Pooled) and (comes_from_parts or has_shares(out, tag_of(out)))
        return tag.doubted(some_records(f"a write in {where()}")) if is_total_of_parts else tag
    if not comes_from_parts:
        if is_written:
            set_shares(out, None)
        return tag
    shares = shares_after(call, inputs, constants, out, tag, terms)
    set_shares(out, shares)
    if shares is None and isinstance(tag, Pooled):
        return tag.doubted(some_records(f"`{call.operator.name}` in {where()}"))
    return tag


def store_declared_tag(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Tag, is_written: bool
) -> None:
    """Do `store_tag` for a tag that a declaration has given, which may come with a doubt of its own."""
    store_tag(call, inputs, constants, out, tag, is_written)
    if isinstance(tag, Rows):
        add_doubt(out, tag.doubt)


def _has_trainable_guess(inputs: list[Input]) -> bool:
    """Return whether a gradient of the call's result may reach a tap that splits it by guessed rows."""
    for given in inputs:
        tag = given.tag
        if not isinstance(tag, Rows) or not tag.guess or tag.batch.size <= 1:
            continue
        if in_custom_function() or (torch.is_grad_enabled() and given.tensor.requires_grad):
            return True
    return False


def _contradicts_guess(written: Tensor, tag: Tag | None) -> bool:
    """Return whether writing a constant or a guess, with `tag`, to a view shows that a guess was wrong."""
    if fills_storage(written) or not is_tagged(written) or not written.numel():
        return False
    old_tag = tag_of(written)
    if old_tag is None:  # The view cuts across guessed rows.
        return True
    if not isinstance(old_tag, Rows) or not old_tag.guess or not isinstance(tag, Rows):
        return False
    return old_tag.join(tag) is None


def _after_contradicted_guess() -> Mixed | None:
    """Return the tag for a write that contradicts a guess. With None, the written tensor loses its guess."""
    if not in_custom_function():
        return None
    # There is no autograd graph here on which a lost guess could be guarded.
    return Mixed(
        f"{where()} writes across the rows of a tensor that all records share, and that has as many rows as the batch, "
        "in a reentrant checkpoint or a custom autograd.Function (use_reentrant=False avoids this)"
    )


def _guess_under_constants(written: Tensor, constants: list[Constant]) -> Rows | None:
    """Return the guessed rows of `written` if they still hold now that `constants` have been written to all of them."""
    tag = tag_of(written)
    if not isinstance(tag, Rows) or not tag.guess:
        return None
    if in_custom_function():
        # `requires_grad` says nothing here. The guess is kept, so that a wrong use of these rows is still noticed.
        return tag
    if not written.requires_grad:
        return None
    # No tap splits the gradient of a trainable constant by these rows.
    if any(constant.tensor.requires_grad for constant in constants):
        return None
    return tag


def _treatment_by_write(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Tag | None
) -> int | None:
    """Return the digest of a write into a view, or None if it does not set some records apart."""
    written_tag = tag_of(out) if tag is None else tag
    batch = drawn_batch(written_tag)
    if isinstance(written_tag, Rows) and written_tag.batch.part_of is None:
        return None
    if batch is None:
        return None
    if not out.requires_grad and is_random_treatment(inputs, batch):
        return None
    return write_treatment(call, inputs, constants, out)

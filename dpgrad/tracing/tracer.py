"""The dispatch mode that tags the output of every ATen operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    READ_SCALAR,
    TO_COPY,
    TorchDispatchMode,
    disable_torch_dispatch,
    disable_torch_function,
    has_own_kernel,
)
from dpgrad.tracing.advice import with_advice
from dpgrad.tracing.axis_rules import axis_rule
from dpgrad.tracing.copied_views import COPIED_VIEWS, copy_of_view
from dpgrad.tracing.declarations import argument_rows, declared_operators, result_tags
from dpgrad.tracing.declared_calls import copy_call, keep_call
from dpgrad.tracing.device_rules import results_without_records
from dpgrad.tracing.escapes import check_for_read_numbers, note_coming_back, note_escape
from dpgrad.tracing.flash_attention import FLASH_OPERATORS, flash_attention_tags
from dpgrad.tracing.joined_doubts import as_joined
from dpgrad.tracing.joined_rules import Followed, follow_indices
from dpgrad.tracing.known_values import forget_values, note_download, note_filled, note_values
from dpgrad.tracing.lent_memory import check_lent, note_traced_write
from dpgrad.tracing.lone import is_lone, lone_rows_among, tag_with
from dpgrad.tracing.operation import Constant, Input, Operation, Operator, describe
from dpgrad.tracing.origins import Origin, note_imported, set_origin
from dpgrad.tracing.output_notes import note_unwritten, prepare_writes, store_declared_tag, store_origin, store_tag
from dpgrad.tracing.propagation import output_tag
from dpgrad.tracing.scope import current, drawn_batch, in_custom_function, note_work_on, where
from dpgrad.tracing.sorted_splits import note_split
from dpgrad.tracing.state_writes import count_write
from dpgrad.tracing.storage import (
    add_doubt,
    fills_storage,
    has_lost_guess,
    is_sparse,
    is_tagged,
    notes_on,
    set_tag,
    tag_of,
)
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, is_private, leading_rows
from dpgrad.tracing.varlen_attention import is_varlen_attention, varlen_attention_tags

#: A block whose operators are not traced, because it tags its own results or they hold nothing private.
untraced = disable_torch_dispatch
# The last operator that `torch.tensor`, `from_numpy` and unpickling call is one of these.
_IMPORTING_OPERATORS = ("lift_fresh", "set")
_COPYING_OPERATORS = (TO_COPY, "copy")


def _written_tensors(call: Operation) -> list[Tensor]:
    """Return the tensors that a call writes to in place."""
    names = call.operator.written
    # Batch norm updates its running statistics, but its schema does not mark them as written.
    if call.values.get("training") and "running_mean" in call.values:
        names = ("running_mean", "running_var")
    written = []
    for name in names:
        written += tensors_in(call.values.get(name))
    return written


def _note_write(tensor: Tensor) -> None:
    """Drop whatever was remembered of the values that an operator has just overwritten."""
    note_traced_write(tensor)
    forget_values(tensor)
    scope = current.scope
    if scope is not None and scope.cast_weights:
        scope.cast_weights.pop(id(notes_on(tensor)), None)
    if scope is not None and scope.is_lone:
        count_write(tensor)


def _is_fused(func: Any, operator: Operator, args: tuple[Any, ...]) -> bool:
    """Return whether a composite operator has one kernel on its device, as RMSNorm has on a GPU, and a rule for that.

    Decomposing it would take several launches, and would round differently from the model without privacy.
    """
    first = args[0] if args else None
    if not isinstance(first, Tensor) or first.is_cpu or axis_rule(operator.name, operator.pointwise) is None:
        return False
    return has_own_kernel(func, first.device)


class Tracer(TorchDispatchMode):
    """While active, each new tensor is tagged with the records that it depends on."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = describe(func)
        kwargs = kwargs or {}
        with disable_torch_function():
            if operator.inert:
                # A view shares its storage's tag, and a tensor that takes only a shape needs none.
                result = func(*args, **kwargs)
                if operator.blank or operator.random:
                    set_origin(result, Origin.BLANK if operator.blank else Origin.RANDOM)
                    # This makes the argument's batch the current one. Whatever fills the result is taken to read it.
                    drawn_batch(tag_of(args[0]))
                elif operator.name in _IMPORTING_OPERATORS and current.scope is not None and current.scope.left_in_bulk:
                    note_imported(result)
                    _tag_import_of_lone_record(result)
                elif args and isinstance(args[0], Tensor) and args[0].layout is not torch.strided:
                    _tag_sparse_parts(args[0], result)
                elif operator.name == "split_with_sizes" and current.scope is not None:
                    note_split(*args, **kwargs)
                else:
                    note_filled(operator.name, result)
                written = [args[0]] if operator.written else []
                return self.hand_out(result, written)

            if operator.name == READ_SCALAR:
                number = func(*args)
                note_escape(args[0], number)
                return number

            if operator.name in COPIED_VIEWS and not operator.written and args[0].layout is torch.strided:
                with self:
                    return copy_of_view(operator.name, args, kwargs)

            if operator.composite and not _is_fused(func, operator, args):
                # Such operators get here only in inference mode. The operators that they call are traced instead.
                with self:
                    return func.decompose(*args, **kwargs)

            values_by_name = dict(zip(operator.arguments, args, strict=False), **kwargs)
            call = Operation(operator, values_by_name)
            written = _written_tensors(call)
            result = _run_and_tag(func, call, written, args, kwargs)
            return self.hand_out(result, written)

    def hand_out(self, result: Any, written: list[Tensor]) -> Any:
        """Return what the caller gets for an operator's `result`, once that and the `written` tensors are tagged."""
        return result


def _tag_import_of_lone_record(result: Tensor) -> None:
    """Take real numbers that come back into torch, after a lone record's have left it, for that record's."""
    scope = current.scope
    if scope is None or scope.batch is None or not scope.left_as_reals or not is_lone(scope.batch):
        return
    if result.is_floating_point() and result.numel() > 1 and not is_tagged(result):
        set_tag(result, leading_rows(scope.batch))


def _tag_sparse_parts(sparse: Tensor, result: Any) -> None:
    """Tag the values or the indices of a sparse tensor, which are views of it and yet share no storage with it."""
    tag = tag_of(sparse)
    if not is_private(tag):
        return
    if is_sparse(sparse) and not lone_rows_among([tag]):
        add_doubt(sparse, f"{where()} takes a sparse tensor apart, and may write to its values unseen")
    for view in tensors_in(result):
        if is_tagged(view) and view is not sparse:
            continue
        if isinstance(tag, Mixed) or lone_rows_among([tag]):
            set_tag(view, tag)
        else:
            set_tag(view, Mixed(f"{where()} takes a sparse tensor apart"))


def _wrong_guess_in_custom_function() -> Mixed:
    """Return the tag for guessed rows that prove wrong inside a custom autograd.Function, where no retry can help."""
    return Mixed(
        f"{where()} passes a tensor that all records share, and that has as many rows as the batch, to a reentrant "
        "checkpoint or a custom autograd.Function (use_reentrant=False avoids this)"
    )


def _operands(call: Operation) -> tuple[list[Input], list[Constant]]:
    """Return the tensors that a call reads: those with a tag, and those without."""
    inputs = []
    constants = []
    in_training_loop = current.scope is None
    for name in call.operator.read:
        for tensor in tensors_in(call.values.get(name)):
            if in_training_loop:
                check_lent(tensor)
            tag = tag_of(tensor)
            if tag is not None:
                inputs.append(Input(name, tensor, tag))
                continue
            constants.append(Constant(name, tensor))
            # If its storage has a tag all the same, it is a view that cuts across guessed rows.
            if is_tagged(tensor) and tensor.numel():
                current.misguessed |= tensor.requires_grad
                if in_custom_function():
                    inputs.append(Input(name, tensor, _wrong_guess_in_custom_function()))
            elif tensor.requires_grad and in_custom_function() and has_lost_guess(tensor):
                inputs.append(Input(name, tensor, _wrong_guess_in_custom_function()))
    return inputs, constants


def _run_and_tag(
    func: Any, call: Operation, written: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run an operator and return its result, with tags on that and on the `written` tensors."""
    inputs, constants = _operands(call)
    # The other inputs have only guessed rows.
    private_inputs = [given for given in inputs if is_private(given.tag)]
    lone_record = None
    joined_batch = None
    for given in private_inputs:
        if isinstance(given.tag, Rows):
            if given.tag.batch.row_counts is not None and given.tag.batch.size > 1:
                joined_batch = given.tag.batch
            given.tag.batch.used = True
            note_work_on(given.tag.batch)
            if given.tag.axis is None and is_lone(given.tag.batch):
                lone_record = given.tag
    if lone_record is not None:
        note_unwritten(call, constants)
        prepare_writes(call, [], written, lone_record)
        return _tag_as_lone(func(*args, **kwargs), written, lone_record, private_inputs)

    is_flash_attention = call.operator.full_name in FLASH_OPERATORS or is_varlen_attention(call)
    is_declared = is_flash_attention or call.operator.full_name in declared_operators
    note_unwritten(call, constants, is_declared)
    # An operator from outside ATen may write to a tensor without declaring it.
    if "::" in call.operator.name and not is_flash_attention:
        for tensor in tensors_in(list(call.values.values())):
            forget_values(tensor)
    note_coming_back(constant.tensor for constant in constants)
    if written and private_inputs:
        constants = prepare_writes(call, constants, written, private_inputs[0].tag)
    if is_declared and inputs:
        return _run_declared(func, call, inputs, constants, args, kwargs)

    result = func(*args, **kwargs)

    read_number_tag = None
    if current.numbers:
        has_gradient = torch.is_grad_enabled() and any(given.tensor.requires_grad for given in private_inputs)
        read_number_tag = check_for_read_numbers(call.operator.name, call.numbers, has_gradient)

    outputs = _outputs(result, written)
    extras = results_without_records(call, result) if len(outputs) > 1 else ()
    for position, out in enumerate(outputs):
        if extras and any(out is extra for extra in extras):
            continue
        tag = None
        used_inputs = inputs
        used_constants = constants
        followed = None if joined_batch is None else follow_indices(call, joined_batch, inputs, constants, out)
        if inputs and followed is None:
            tag, used_inputs = _tag_and_its_inputs(call, inputs, private_inputs, outputs, position)
        if isinstance(tag, Mixed):
            tag = with_advice(call, used_inputs, tag)
        if used_inputs is private_inputs:
            # A tensor whose guessed rows did not hold is a constant like any other.
            wrong_guesses = [Constant(given.name, given.tensor) for given in inputs if not is_private(given.tag)]
            used_constants = constants + wrong_guesses
        if joined_batch is not None:
            ordinary = Followed(tag, used_inputs, used_constants)
            tag, used_inputs, used_constants = followed or as_joined(call, joined_batch, ordinary)
        if read_number_tag is not None:
            tag = read_number_tag

        is_written = any(out is tensor for tensor in written)
        store_tag(call, used_inputs, used_constants, out, tag, is_written)
        if is_written:
            _note_write(out)
        elif not out.is_cpu:
            note_values(func, call, inputs, constants, out)
        if call.operator.name in _COPYING_OPERATORS:
            note_download(call, out)
        store_origin(call, constants, out, bool(private_inputs), is_written)
    return result


def _tag_as_lone(result: Any, written: list[Tensor], record: Rows, inputs: list[Input]) -> Any:
    """Tag all that an operator has computed from a lone `record`, whatever the operator is. Return its `result`."""
    tags = [given.tag for given in inputs]
    for tensor in written:
        kept = None if fills_storage(tensor) else tag_of(tensor)  # The rest of its memory keeps its values.
        if kept is not None and is_private(kept):
            tags.append(kept)
    tag = tag_with(record, tags, where)
    for out in _outputs(result, written):
        set_tag(out, tag)
    for tensor in written:
        set_origin(tensor, None)
        _note_write(tensor)
    return result


def _outputs(result: Any, written: list[Tensor]) -> list[Tensor]:
    """Return an operator's outputs. A written tensor is one even if the operator does not return it."""
    outputs = tensors_in(result)
    for tensor in written:
        if not any(tensor is out for out in outputs):
            outputs.append(tensor)
    return outputs


def _outputs_of_call(func: Any, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Call an operator, and return its outputs."""
    operator = describe(func)
    call = Operation(operator, dict(zip(operator.arguments, args, strict=False), **kwargs))
    return _outputs(func(*args, **kwargs), _written_tensors(call))


def _run_declared(
    func: Any,
    call: Operation,
    inputs: list[Input],
    constants: list[Constant],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Do `_run_and_tag` for a custom operator that the user has declared, or that is one of flash-attn's."""
    declaration = declared_operators.get(call.operator.full_name)
    copy = None if declaration is None else copy_call(declaration.name, partial(_outputs_of_call, func), args, kwargs)
    result = func(*args, **kwargs)

    written = _written_tensors(call)
    outputs = _outputs(result, written)
    if declaration is None:
        rule = varlen_attention_tags if is_varlen_attention(call) else flash_attention_tags
        tags = rule(call, inputs, constants, outputs)
    else:
        tags = result_tags(declaration, argument_rows(declaration, inputs, constants), inputs, outputs)
    read_number_tag = check_for_read_numbers(call.operator.name, call.numbers, has_gradient=False)
    reads_records = any(is_private(given.tag) for given in inputs)
    for out, tag in zip(outputs, tags, strict=True):
        is_written = any(out is tensor for tensor in written)
        store_declared_tag(call, inputs, constants, out, read_number_tag or tag, is_written)
        if is_written:
            _note_write(out)
        store_origin(call, constants, out, reads_records, is_written)
    keep_call(copy, outputs)
    return result


def _tag_and_its_inputs(
    call: Operation, inputs: list[Input], private_inputs: list[Input], outputs: list[Tensor], position: int
) -> tuple[Tag | None, list[Input]]:
    """Return the tag of `outputs[position]`, and the list that it follows from: `inputs` or `private_inputs`.

    If guessed rows may have caused the mixing, the tag is computed again without them.
    """
    tag = output_tag(call, inputs, outputs, position, where)
    has_guesses = len(private_inputs) != len(inputs)
    if not has_guesses or tag is None or isinstance(tag, Rows):
        return tag, inputs
    if private_inputs and isinstance(tag, Pooled):
        return tag, inputs

    if in_custom_function() and not any(isinstance(given.tag, Mixed) for given in private_inputs):
        # An operator without a rule has not shown the guess to be wrong.
        has_no_rule = isinstance(tag, Mixed) and tag.unknown
        return tag if has_no_rule else _wrong_guess_in_custom_function(), inputs
    guess_has_gradient = any(given.tensor.requires_grad and not is_private(given.tag) for given in inputs)
    if guess_has_gradient:
        current.misguessed = True
        # That gradient would go to the wrong records, unless the whole call can be made again without the guess.
        if private_inputs and not current.may_retry:
            return tag, inputs

    if not private_inputs:
        return None, private_inputs
    return output_tag(call, private_inputs, outputs, position, where), private_inputs

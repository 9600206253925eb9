"""The dispatch mode that tags the output of every ATen operator."""

from typing import Any

import torch
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import (
    READ_SCALAR,
    TorchDispatchMode,
    disable_torch_dispatch,
    disable_torch_function,
    is_forward_grad_enabled,
)
from dpgrad.tracing.escapes import note_coming_back, note_escape, returning
from dpgrad.tracing.lent_memory import check_lent, note_traced_write
from dpgrad.tracing.operation import Constant, Input, Operation, describe
from dpgrad.tracing.origins import Origin, note_imported, set_origin
from dpgrad.tracing.output_notes import note_unwritten, prepare_writes, store_origin, store_tag
from dpgrad.tracing.propagation import output_tag
from dpgrad.tracing.scope import current, drawn_batch, note_work_on, where
from dpgrad.tracing.storage import is_tagged, set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, is_private

#: A block whose operators are not traced, because it tags its own results or they hold nothing private.
untraced = disable_torch_dispatch
# What `torch.tensor`, `from_numpy` and unpickling end with.
_IMPORTS = ("lift_fresh", "set")


def _written(call: Operation) -> list[Tensor]:
    names = call.operator.written
    # Batch norm's schema does not own up to its writes.
    if call.values.get("training") and "running_mean" in call.values:
        names = ("running_mean", "running_var")
    return [tensor for name in names for tensor in tensors_in(call.values.get(name))]


class Tracer(TorchDispatchMode):
    """While active, each new tensor is tagged with the records that it depends on."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(func), kwargs or {}
        with disable_torch_function():
            if operator.inert:
                result = func(*args, **kwargs)
                if operator.blank or operator.random:
                    set_origin(result, Origin.BLANK if operator.blank else Origin.RANDOM)
                    drawn_batch(tag_of(args[0]))  # Whatever fills it will be taken to have read this batch.
                elif operator.name in _IMPORTS and current.scope is not None and current.scope.left_in_bulk:
                    note_imported(result)
                elif args and isinstance(args[0], Tensor) and args[0].layout is not torch.strided:
                    _tag_innards(args[0], result)
                return self.hand_out(result, [args[0]] if operator.written else [])
            if operator.name == READ_SCALAR:
                number = func(*args)
                note_escape(args[0], number)
                return number
            if not operator.composite:
                call = Operation(operator, dict(zip(operator.arguments, args, strict=False), **kwargs))
                written = _written(call)
                return self.hand_out(_trace(func, call, written, args, kwargs), written)
            with self:  # Only inference mode leaves these whole.
                return func.decompose(*args, **kwargs)

    def hand_out(self, result: Any, written: list[Tensor]) -> Any:
        """Return what the caller gets for an operator's `result`, once that and the `written` tensors are tagged."""
        return result


def _tag_innards(whole: Tensor, result: Any) -> None:
    """Tag the values or the indices of a sparse tensor, which are views of it and yet share no storage with it."""
    tag = tag_of(whole)
    for view in tensors_in(result) if is_private(tag) else ():
        if not is_tagged(view):
            set_tag(view, tag if isinstance(tag, Mixed) else Mixed(f"{where()} takes a sparse tensor apart"))


def _in_function() -> bool:
    """Return whether this is the forward of a custom autograd.Function, where gradients flow unseen."""
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def _misguessed_for_good() -> Mixed:
    return Mixed(
        f"{where()} passes a tensor that all records share, and that has as many rows as the batch, to a reentrant "
        "checkpoint or a custom autograd.Function (use_reentrant=False avoids this)"
    )


def _operands(call: Operation) -> tuple[list[Input], list[Constant]]:
    """Return the tensors that a call reads: those with a tag, and those without."""
    inputs, constants, in_loop = [], [], current.scope is None
    for name in call.operator.read:
        for tensor in tensors_in(call.values.get(name)):
            if in_loop:
                check_lent(tensor)
            if (tag := tag_of(tensor)) is not None:
                inputs.append(Input(name, tensor, tag))
                continue
            constants.append(Constant(name, tensor))
            if is_tagged(tensor) and tensor.numel():  # A view has cut across its guessed rows.
                current.misguessed |= tensor.requires_grad
                if _in_function():
                    inputs.append(Input(name, tensor, _misguessed_for_good()))
    return inputs, constants


def _trace(func: Any, call: Operation, written: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs, constants = _operands(call)
    private = [given for given in inputs if is_private(given.tag)]
    for given in private:
        if isinstance(given.tag, Rows):
            given.tag.batch.used = True
            note_work_on(given.tag.batch)
    note_unwritten(call, constants)
    note_coming_back(constant.tensor for constant in constants)
    if written and private:
        constants = prepare_writes(call, constants, written, private[0].tag)

    result = func(*args, **kwargs)

    returned = None
    if current.numbers:
        learning = torch.is_grad_enabled() and any(given.tensor.requires_grad for given in private)
        returned = returning(call.operator.name, call.numbers, learning)
    outputs = tensors_in(result)
    outputs += [tensor for tensor in written if not any(tensor is out for out in outputs)]
    for position, out in enumerate(outputs):
        tag, used = _tag(call, inputs, private, outputs, position) if inputs else (None, inputs)
        # A guess that did not hold is a constant like any other.
        shared = [Constant(each.name, each.tensor) for each in inputs if used is private and not is_private(each.tag)]
        is_written = any(out is tensor for tensor in written)
        store_tag(call, used, constants + shared, out, returned or tag, is_written)
        if is_written:
            note_traced_write(out)
        store_origin(call, constants, out, bool(private), is_written)
    return result


def _tag(
    call: Operation, inputs: list[Input], private: list[Input], outputs: list[Tensor], position: int
) -> tuple[Tag | None, list[Input]]:
    """Return an output's tag, and the inputs that it follows from: all of them, or those whose rows are no guess."""
    tag = output_tag(call, inputs, outputs, position, where)
    if len(private) == len(inputs) or tag is None or isinstance(tag, Rows) or (private and isinstance(tag, Pooled)):
        return tag, inputs
    if _in_function() and not any(isinstance(given.tag, Mixed) for given in private):
        return _misguessed_for_good(), inputs
    # Only guessed rows may have caused the mixing, so the tag is worked out again without them. But a misguessed
    # tensor's gradient would go to the wrong records, unless the whole call can be made again.
    if any(given.tensor.requires_grad and not is_private(given.tag) for given in inputs):
        current.misguessed = True
        if private and not current.may_retry:
            return tag, inputs
    return (output_tag(call, private, outputs, position, where) if private else None), private

"""The dispatch mode that tags the output of every ATen operator."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dpgrad.tracing.doubts import doubt_about, is_random_treatment
from dpgrad.tracing.escapes import note_escape, note_out_of_sight, returning
from dpgrad.tracing.factors import set_terms, terms_after
from dpgrad.tracing.inference import output_tag
from dpgrad.tracing.operation import Constant, Input, Operation, Operator, describe
from dpgrad.tracing.origins import Origin, origin_of, set_origin
from dpgrad.tracing.places import set_treatment, treatment_by
from dpgrad.tracing.scope import current, drawn_batch, note_work_on, where
from dpgrad.tracing.state import refuse_write_to_state
from dpgrad.tracing.storage import fills_storage, is_tagged, set_tag, tag_of, untraced, write_tag
from dpgrad.tracing.tags import Mixed, Pooled, Rows, Tag, is_private

__all__ = ["Tracer", "tensors_in", "untraced"]

_SCALARS = frozenset({int, float, bool, str, type(None)})


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a torch call's argument or result."""
    if isinstance(value, (list, tuple)):
        found = []
        for item in value:
            if type(item) not in _SCALARS:  # isinstance is slow to say that something is no Tensor.
                found += [item] if isinstance(item, Tensor) else tensors_in(item)
        return found
    return [value] if type(value) not in _SCALARS and isinstance(value, Tensor) else []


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
        with torch._C.DisableTorchFunction():
            if operator.inert:
                result = func(*args, **kwargs)
                if operator.blank or operator.random:
                    set_origin(result, _new_origin(operator, []))
                    drawn_batch(tag_of(args[0]))  # Whatever fills it will be taken to have read this batch.
                return self.hand_out(result, [])
            if operator.name == "_local_scalar_dense":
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


def _in_function() -> bool:
    """Return whether this is the forward of a custom autograd.Function, where gradients flow unseen."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _misguessed_for_good() -> Mixed:
    return Mixed(
        f"{where()} passes a tensor that all records share, and that has as many rows as the batch, to a reentrant "
        "checkpoint or a custom autograd.Function (use_reentrant=False avoids this)"
    )


def _operands(call: Operation) -> tuple[list[Input], list[Constant]]:
    """Return the tensors that a call reads: those with a tag, and those without."""
    inputs, constants = [], []
    for name in call.operator.read:
        for tensor in tensors_in(call.values.get(name)):
            if (tag := tag_of(tensor)) is not None:
                inputs.append(Input(name, tensor, tag))
                continue
            constants.append(Constant(name, tensor))
            if is_tagged(tensor) and tensor.numel():  # A view has cut across its guessed rows.
                current.misguessed |= tensor.requires_grad
                if _in_function():
                    inputs.append(Input(name, tensor, _misguessed_for_good()))
    return inputs, constants


def _has_origin(constants: list[Constant], origin: Origin) -> bool:
    return any(origin_of(constant.tensor) is origin for constant in constants)


def _new_origin(operator: Operator, constants: list[Constant]) -> Origin | None:
    """Return the origin of a result that depends on no record."""
    if operator.blank:
        return Origin.BLANK
    return Origin.RANDOM if operator.random or _has_origin(constants, Origin.RANDOM) else None


def _check_write(tensor: Tensor, tag: Tag) -> None:
    """Look at a tensor that has had no tag, and is about to be given values with `tag`."""
    refuse_write_to_state(tensor)
    if current.scope is not None or tensor.layout is not torch.strided:
        return
    # From now on the tensor and its base report their calls. Other views of the memory, and NumPy's, do not.
    storage = tensor.untyped_storage()
    known_users = 2 if tensor._base is None else 3
    if not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > known_users:
        note_out_of_sight(tag, "writes values of the records into memory that other tensors or arrays share")


def _as_it_was(constant: Constant) -> Constant:
    """Return a copy of a constant that is about to be overwritten, since it is examined after the call."""
    copy = constant.tensor.clone()
    set_origin(copy, origin_of(constant.tensor))
    return Constant(constant.name, copy)


def _is_unwritten(call: Operation, constant: Constant) -> bool:
    """Return whether a call reads memory in which no operator has put anything."""
    is_blank = origin_of(constant.tensor) is Origin.BLANK and constant.tensor.numel() > 0
    return is_blank and constant.name not in call.operator.written and call.values.get("beta") != 0


def _trace(func: Any, call: Operation, written: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs, constants = _operands(call)
    private = [given for given in inputs if is_private(given.tag)]
    for given in private:
        if isinstance(given.tag, Rows):
            given.tag.batch.used = True
            note_work_on(given.tag.batch)
    if any(_is_unwritten(call, constant) for constant in constants):
        note_out_of_sight(None, "reads a tensor that was filled outside of torch's operators")
    if written and private:
        for tensor in written:
            if not is_tagged(tensor):
                _check_write(tensor, private[0].tag)
        constants = [_as_it_was(each) if each.name in call.operator.written else each for each in constants]

    result = func(*args, **kwargs)

    returned = None
    if current.numbers:
        learning = torch.is_grad_enabled() and any(given.tensor.requires_grad for given in private)
        returned = returning(call.operator.name, call.numbers, learning)
    outputs = tensors_in(result)
    outputs += [tensor for tensor in written if not any(tensor is out for out in outputs)]
    for position, out in enumerate(outputs):
        tag = returned or (_tag(call, inputs, private, outputs, position) if inputs else None)
        is_written = any(out is tensor for tensor in written)
        _store(call, inputs, constants, out, tag, is_written)
        if out.numel() and (is_written or not private):
            set_origin(out, None if private else _new_origin(call.operator, constants))
        elif not out.numel() and not is_written and (private or _has_origin(constants, Origin.EMPTY_SELECTION)):
            set_origin(out, Origin.EMPTY_SELECTION)
    return result


def _store(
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
    return treatment_by(call, inputs, constants)


def _tag(
    call: Operation, inputs: list[Input], private: list[Input], outputs: list[Tensor], position: int
) -> Tag | None:
    tag = output_tag(call, inputs, outputs, position, where)
    if len(private) == len(inputs) or tag is None or isinstance(tag, Rows) or (private and isinstance(tag, Pooled)):
        return tag
    if _in_function() and not any(isinstance(given.tag, Mixed) for given in private):
        return _misguessed_for_good()
    # A guess must not be what condemns a model. But the gradient of a misguessed tensor would go to the wrong records.
    if any(given.tensor.requires_grad and not is_private(given.tag) for given in inputs):
        current.misguessed = True
        if private and not current.may_retry:
            return tag
    return output_tag(call, private, outputs, position, where) if private else None

"""What becomes of a torch call once it has been intercepted."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import enable_torch_function, is_torch_dispatch_disabled
from dpgrad.capture.exits import NUMBER_CALLS, POINTER_CALLS
from dpgrad.capture.no_records import EMPTY_RULES
from dpgrad.capture.pending import SET_DATA
from dpgrad.capture.routing import SELF_TAGGING, body_of, route
from dpgrad.capture.rules.class_losses import CLASS_LOSSES, class_loss
from dpgrad.capture.rules.recurrent import CELL_CALLS, cell
from dpgrad.tracing.escapes import note_escape, note_out_of_sight
from dpgrad.tracing.lent_memory import note_lent
from dpgrad.tracing.scope import current, drawn_batch
from dpgrad.tracing.state_writes import refuse_write_to_state
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Rows, is_private
from dpgrad.tracing.tracer import untraced

ACTIVATIONS = frozenset(
    {torch.relu, torch.tanh, torch.sigmoid, F.relu, F.gelu, F.silu, F.leaky_relu, F.elu, F.hardtanh, F.hardswish}
)
_FROM_NUMBERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})


def _divides_by_size(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a loss takes its mean as a sum over a size, which it reads where dpgrad does not see it."""
    if func is F.cross_entropy:
        return len(args) > 1 and args[1].is_floating_point() and kwargs.get("reduction") == "mean"
    return func is F.kl_div and kwargs.get("reduction") == "batchmean"


def make_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mode: type[TorchFunctionMode]) -> Any:
    """Make an intercepted call. If it is made of other calls that must be intercepted, they run under `mode`."""
    if _divides_by_size(func, args, kwargs) and (batch := drawn_batch(tag_of(args[0]))):
        batch.size_read = True
        batch.counts_read.add(args[0].numel() // max(args[0].shape[1:2].numel(), 1))
    if func in CLASS_LOSSES:
        return class_loss(func, args, kwargs)
    if func in EMPTY_RULES and args and not args[0].numel():
        return EMPTY_RULES[func](func, *args, **kwargs)
    tensors = tensors_in((*args, *kwargs.values()))
    learning = torch.is_grad_enabled() and any(t.requires_grad and not is_private(tag_of(t)) for t in reversed(tensors))
    if func in CELL_CALLS or ((learning or func is F.embedding_bag) and body_of(func)):
        with enable_torch_function(), mode():
            return cell(func, *args, **kwargs) if func in CELL_CALLS else body_of(func)(*args, **kwargs)
    if learning or func in SELF_TAGGING:
        return route(func, args, kwargs)
    if func == SET_DATA and is_private(tag_of(args[1])):
        refuse_write_to_state(args[0])
    if func in _FROM_NUMBERS:
        for tensor in tensors_in([value for value in args if isinstance(value, (list, tuple))]):
            note_escape(tensor)
    # torch has all dispatch modes off while it reads the list in `torch.tensor([a, b])`.
    if func in NUMBER_CALLS and is_torch_dispatch_disabled() and is_private(tag := tag_of(args[0])):
        note_out_of_sight(tag, "builds a tensor from a list of values of the records")
    # Inside a model, tools that count or track memory ask for storages all the time.
    lends = func in POINTER_CALLS and not (func is Tensor.untyped_storage and current.scope is not None)
    if lends and is_private(tag := tag_of(args[0])):
        note_out_of_sight(
            tag, "hands the memory of the records to code outside torch", as_reals=args[0].is_floating_point()
        )
        note_lent(args[0])
    return func(*args, **kwargs)


def activation(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Compute one of `ACTIVATIONS` without the tracer, which would take longer to find that rows stay as they are."""
    options = (*args[1:], *kwargs.values())
    plain = all(value is False or type(value) in (float, str) for value in options)  # Not in place, and no tensor.
    if not plain or current.numbers or current.scope is None:
        return None
    rows = tag_of(args[0])
    if not isinstance(rows, Rows) or rows.guess or rows.batch.part_of:
        return None
    with untraced():
        out = func(*args, **kwargs)
    rows.batch.used = True
    set_tag(out, rows)
    return out

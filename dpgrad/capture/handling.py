"""Making a torch call that has been intercepted: capturing its parameters, and noting what leaves torch through it.

`make_call` runs for every call of a forward pass, so it tests for the rare cases in line.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpgrad._base.containers import tensors_in
from dpgrad._base.torch_private import enable_torch_function, is_torch_dispatch_disabled
from dpgrad.capture.exits import NUMBER_CALLS, POINTER_CALLS
from dpgrad.capture.lone.uncaptured import lone_batch_of, note_outside_parameters
from dpgrad.capture.no_records import EMPTY_RULES
from dpgrad.capture.pending import SET_DATA
from dpgrad.capture.routing import SELF_TAGGING, body_of, route
from dpgrad.capture.rules.class_losses import CLASS_LOSSES, LINEAR_CROSS_ENTROPY, class_loss
from dpgrad.capture.rules.joined_means import AVERAGING_CALLS, mean_within_records
from dpgrad.capture.rules.recurrent import CELL_CALLS, cell
from dpgrad.capture.rules.sparse_inputs import SPARSE_PRODUCTS, as_dense_product
from dpgrad.capture.shared.meetings import call_with_public_rows
from dpgrad.capture.shared.public_passes import is_drawn
from dpgrad.tracing.addresses import Address
from dpgrad.tracing.escapes import note_escape, note_out_of_sight
from dpgrad.tracing.known_values import forget_values
from dpgrad.tracing.lent_memory import note_lent
from dpgrad.tracing.scope import current, drawn_batch, where
from dpgrad.tracing.state_writes import refuse_write_to_state
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import is_private

# These read the tensors in a list as plain numbers.
_FROM_NUMBERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
# These tell the caller how many records there are, though it asks for no size.
_ONE_FOR_EACH_ROW = frozenset(
    [getattr(torch, f"{name}_like") for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")]
    + [Tensor.__iter__, Tensor.unbind, torch.unbind, Tensor.split, torch.split, Tensor.expand_as, torch.meshgrid]
)


def _divides_by_size(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a loss takes its mean as a sum over a size, which it reads where dpgrad does not see it."""
    if func is F.cross_entropy:
        has_soft_labels = len(args) > 1 and args[1].is_floating_point()
        return has_soft_labels and kwargs.get("reduction") == "mean"
    return func is F.kl_div and kwargs.get("reduction") == "batchmean"


def _note_hidden_size_read(predictions: Tensor) -> None:
    """Note that a loss divides by the number of `predictions`, as if the user's code had read that number."""
    batch = drawn_batch(tag_of(predictions))
    if batch is None:
        return
    batch.size_read = True
    classes = predictions.shape[1:2].numel()  # 1 if there is no axis of classes.
    batch.counts_read.add(predictions.numel() // max(classes, 1))


def _note_memory_access(func: Any, tensor: Tensor) -> None:
    """Note that code outside torch can now read and write `tensor`, if it depends on records."""
    forget_values(tensor)
    tag = tag_of(tensor)
    if is_private(tag):
        as_reals = tensor.is_floating_point()
        note_out_of_sight(tag, "hands the memory of the records to code outside torch", as_reals=as_reals)
        note_lent(tensor)
        # A raw kernel may write its results into any tensor, even this one, so values may be back at once.
        if current.scope is not None and func not in (Tensor.storage, Tensor.data_ptr):
            current.scope.came_back = current.scope.came_back or where()


def _address_of(tensor: Tensor) -> int:
    """Return `tensor.data_ptr()`. If a model asks that of the records, what it does with the address is noted."""
    if current.scope is None or not is_private(tag_of(tensor)):
        return tensor.data_ptr()
    address = Address(tensor.data_ptr())
    address.user = where()
    current.scope.addresses += (address,)
    return address


def make_call(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mode: type[TorchFunctionMode], shares: bool = True
) -> Any:
    """Make an intercepted call. If it is made of other calls that must be intercepted, they run under `mode`.

    Without `shares`, the results of public passes among its arguments keep their own rows.
    """
    drawn = current.drawn
    if drawn is not None:
        if func in _ONE_FOR_EACH_ROW and any(map(is_drawn, tensors_in((*args, *kwargs.values())))):
            drawn.shape_used = True
        if drawn.public_calls and shares and torch.is_grad_enabled():
            result = call_with_public_rows(func, args, kwargs, partial(make_call, func, mode=mode, shares=False))
            if result is not NotImplemented:
                return result
    if _divides_by_size(func, args, kwargs):
        _note_hidden_size_read(args[0])

    if func is Tensor.register_hook and current.scope is not None:
        current.scope.may_read_gradients = True

    # Calls that dpgrad makes in its own way.
    if func in AVERAGING_CALLS and (mean := mean_within_records(func, args, kwargs)) is not None:
        return mean
    if func is LINEAR_CROSS_ENTROPY and is_private(tag_of(args[0])):
        # Its body is `linear` and `cross_entropy`, unless `options` pick a fused kernel that has no rule.
        with enable_torch_function(), mode():
            return body_of(func)(*args, **(kwargs | {"options": None}))
    if func in CLASS_LOSSES:
        return class_loss(func, args, kwargs)
    if func in EMPTY_RULES and args and not args[0].numel():
        return EMPTY_RULES[func](func, *args, **kwargs)
    if func in CELL_CALLS and lone_batch_of(args, kwargs) is None:
        with enable_torch_function(), mode():
            return cell(func, *args, **kwargs)
    # A tensor that needs a gradient and depends on no record is a weight, or is computed from weights.
    uses_weights = False
    if torch.is_grad_enabled():
        tensors = tensors_in((*args, *kwargs.values()))
        for tensor in reversed(tensors):  # Weights usually come last.
            if tensor.requires_grad and not is_private(tag_of(tensor)):
                uses_weights = True
                break
    needs_rule = uses_weights or func in SELF_TAGGING or func is F.embedding_bag
    lone_batch = lone_batch_of(args, kwargs) if needs_rule else None
    if lone_batch is not None:
        note_outside_parameters(args, kwargs, lone_batch)
        uses_weights = False
    # An empty draw's stand-ins still need their rows followed, so that they can be cut out of the results.
    follows_rows = lone_batch is None or lone_batch.piece is None
    if func in SPARSE_PRODUCTS and lone_batch is None:
        func, args = as_dense_product(func, args, kwargs)
    if uses_weights or (func is F.embedding_bag and follows_rows):
        body = body_of(func)
        if body is not None:
            with enable_torch_function(), mode():
                return body(*args, **kwargs)
    if uses_weights or (func in SELF_TAGGING and follows_rows):
        return route(func, args, kwargs, captures=lone_batch is None)

    # Calls that are made as they are, but that move values where the tracer would not see it.
    if func == SET_DATA and is_private(tag_of(args[1])):
        refuse_write_to_state(args[0])
    if func in _FROM_NUMBERS:
        lists = [value for value in args if isinstance(value, (list, tuple))]
        for tensor in tensors_in(lists):
            note_escape(tensor)
    # torch has all dispatch modes off while it reads the list in `torch.tensor([a, b])`.
    if func in NUMBER_CALLS and is_torch_dispatch_disabled():
        tag = tag_of(args[0])
        if is_private(tag):
            note_out_of_sight(tag, "builds a tensor from a list of values of the records")
    if func in POINTER_CALLS:
        # Inside a model, tools that count or track memory ask for storages all the time.
        is_bookkeeping = func is Tensor.untyped_storage and current.scope is not None
        if not is_bookkeeping:
            _note_memory_access(func, args[0])
        if func is Tensor.data_ptr:
            return _address_of(args[0])
    return func(*args, **kwargs)

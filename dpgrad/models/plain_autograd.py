"""What the checks need in order to take each record's gradient from an unwrapped model, with no tracer."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpgrad._base.containers import find_tensors

_CLASS_LOSSES = {func: inspect.signature(func) for func in (F.cross_entropy, F.nll_loss)}


class _CallDepth:
    """Follows the calls of a model and of its layers."""

    #: How many of them are running. It is 0 outside the model.
    depth = 0

    def _enter(self, layer: nn.Module, args: Any) -> None:
        self.depth += 1

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        self.depth -= 1

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Have `_enter` and `_leave` called around each of the model's layers, inside the block."""
        with ExitStack() as hooks:
            for layer in model.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_pre_hook(self._enter, prepend=True))
                    hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            yield


def _is_mean(arguments: dict[str, Any]) -> bool:
    """Return whether a loss with these arguments takes a mean. torch's two deprecated flags override `reduction`."""
    legacy_flags = arguments["size_average"], arguments["reduce"]
    if legacy_flags == (None, None):
        return arguments["reduction"] == "mean"
    return all(flag is None or flag for flag in legacy_flags)


class _PerRecordLosses(TorchFunctionMode):
    """The mode behind `own_losses_per_record`."""

    def __init__(self, calls: _CallDepth, records: int) -> None:
        super().__init__()
        self._calls = calls
        self._records = records

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _CLASS_LOSSES or self._calls.depth == 0:
            return func(*args, **kwargs)
        bound = _CLASS_LOSSES[func].bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        target = arguments["target"]
        # Only a mean over class indices that divide evenly among the records is replaced.
        if not _is_mean(arguments) or target.is_floating_point() or target.numel() % self._records != 0:
            return func(*args, **kwargs)
        unreduced = arguments | {"reduction": "none", "size_average": None, "reduce": None}
        losses = func(**unreduced)
        is_counted = target != arguments["ignore_index"]
        token_counts = is_counted.reshape(self._records, -1).sum(1)
        loss_sums = losses.reshape(self._records, -1).sum(1)
        return (loss_sums / token_counts.clamp(min=1)).mean()


@contextmanager
def own_losses_per_record(model: nn.Module, records: int) -> Iterator[None]:
    """Compute a mean cross-entropy inside `model` as `per_record_cross_entropy` does, which is how it is trained.

    Even for one record this differs from torch's mean, in which class weights cancel.
    """
    calls = _CallDepth()
    with calls.following(model), _PerRecordLosses(calls, records):
        yield


class OneRowMask(_CallDepth):
    """While it is `following` a model, lets a gradient back into it through only one row of its outputs.

    That is the row of `record`, in a batch of `records`. If `record` is None, the gradient passes through no row.
    """

    def __init__(self, record: int | None, records: int, batch_first: bool) -> None:
        self._record = record
        self._records = records
        self._declared_axis = 0 if batch_first else 1
        #: The outputs of the model and of all its layers, in the call that is running.
        self._all_outputs: list[Tensor] = []

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        super()._leave(layer, args, output)
        outputs = [tensor for tensor in find_tensors(output) if tensor.grad_fn is not None]
        self._all_outputs += outputs
        if self.depth > 0:
            return
        # A model that returns its own loss has added the rows up already. Its layers' outputs still have them.
        has_rows = all(self._row_axis(tensor) is not None for tensor in outputs)
        to_mask = outputs if has_rows else self._all_outputs
        for tensor in to_mask:
            tensor.register_hook(self._keep_row)
        self._all_outputs = []

    def _row_axis(self, tensor: Tensor) -> int | None:
        return records_axis(tensor, self._records, self._declared_axis)

    def _keep_row(self, grad: Tensor | None) -> Tensor | None:
        """Return `grad` with zeros in the rows of all other records."""
        if grad is None:
            return None
        axis = self._row_axis(grad)
        if axis is None:
            return grad
        kept = torch.zeros_like(grad)
        if self._record is not None:
            kept.select(axis, self._record).copy_(grad.select(axis, self._record))
        return kept


def records_axis(tensor: Tensor, records: int, declared_axis: int) -> int | None:
    """Return the declared axis if its length is `records`, or else axis 0 if that one's is, or else None."""
    for axis in (declared_axis, 0):
        if tensor.shape[axis : axis + 1] == (records,):  # A slice, because the tensor may have fewer axes.
            return axis
    return None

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


class _Calls:
    """Follows the calls of a model and of its layers."""

    #: How many of them are running.
    depth = 0

    def _enter(self, layer: nn.Module, args: Any) -> None:
        self.depth += 1

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        self.depth -= 1

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in model.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_pre_hook(self._enter, prepend=True))
                    hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            yield


def _is_mean(arguments: dict[str, Any]) -> bool:
    legacy = arguments["size_average"], arguments["reduce"]
    if legacy == (None, None):
        return arguments["reduction"] == "mean"
    return all(flag is None or flag for flag in legacy)


class _OwnLosses(TorchFunctionMode):
    def __init__(self, calls: _Calls, records: int) -> None:
        super().__init__()
        self._calls, self._records = calls, records

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _CLASS_LOSSES or not self._calls.depth:
            return func(*args, **kwargs)
        bound = _CLASS_LOSSES[func].bind(*args, **kwargs)
        bound.apply_defaults()
        arguments, target = bound.arguments, bound.arguments["target"]
        if not _is_mean(arguments) or target.is_floating_point() or target.numel() % self._records:
            return func(*args, **kwargs)
        losses = func(**arguments | {"reduction": "none", "size_average": None, "reduce": None})
        counts = (target != arguments["ignore_index"]).reshape(self._records, -1).sum(1)
        return (losses.reshape(self._records, -1).sum(1) / counts.clamp(min=1)).mean()


@contextmanager
def own_losses_per_record(model: nn.Module, records: int) -> Iterator[None]:
    """Compute a mean cross-entropy inside `model` as `per_record_cross_entropy` does, which is how it is trained.

    Even for one record this differs from torch's mean, in which class weights cancel.
    """
    calls = _Calls()
    with calls.following(model), _OwnLosses(calls, records):
        yield


class OneRecord(_Calls):
    """Lets a gradient back into a model only through one record's row of its outputs; with None, through no row."""

    def __init__(self, record: int | None, records: int, batch_first: bool) -> None:
        self._record, self._records, self._axis = record, records, int(not batch_first)
        self._inner_outputs: list[Tensor] = []

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        super()._leave(layer, args, output)
        outputs = [tensor for tensor in find_tensors(output) if tensor.grad_fn is not None]
        self._inner_outputs += outputs
        if self.depth:
            return
        # A model that returns its own loss has added the rows up already. Its layers' outputs still have them.
        has_rows = all(self._row_axis(tensor) is not None for tensor in outputs)
        for tensor in outputs if has_rows else self._inner_outputs:
            tensor.register_hook(self._keep_row)
        self._inner_outputs = []

    def _row_axis(self, tensor: Tensor) -> int | None:
        return next((axis for axis in (self._axis, 0) if tensor.shape[axis : axis + 1] == (self._records,)), None)

    def _keep_row(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or (axis := self._row_axis(grad)) is None:
            return grad
        kept = torch.zeros_like(grad)
        if self._record is not None:
            kept.select(axis, self._record).copy_(grad.select(axis, self._record))
        return kept

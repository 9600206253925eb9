"""Checking a model and its loss against one-record autograd."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad._base.containers import children, find_tensors, map_tensors, replaced
from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.inputs import declare_batch
from dpgrad.capture.parameters import Conventions, find_tracked
from dpgrad.capture.pending import PendingGrad
from dpgrad.capture.repeatable import NoChance, leaving_no_trace
from dpgrad.capture.validation import ModuleValidator
from dpgrad.capture.wrapping import wrapped_as
from dpgrad.distributed.shards import is_sharded
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.grad_samplers.sample_grads import SampleGrads, widen
from dpgrad.models.plain_autograd import own_losses_per_record
from dpgrad.models.wrappers import Wrapped
from dpgrad.tracing.tracer import untraced

_TOLERANCES = {8: 1e-7, 4: 2e-3, 2: 1e-1}  # By the narrowest parameter's size in bytes.
# Rounding can put an activation on either side of a ReLU's kink. Errors up to this get a second look in float64.
_KINK = 0.05


@dataclass(frozen=True, repr=False)
class Verification:
    """A passed check."""

    records: int
    parameters: int
    #: The largest relative error of any parameter's gradient.
    error: float

    def __repr__(self) -> str:
        return (
            f"Passed: the gradients of {self.parameters} parameters for {self.records} records equal one-record "
            f"autograd, with a relative error of at most {self.error:.1e}."
        )


def _loss_of(model: nn.Module, loss_fn: Callable[..., Tensor], count: int) -> Callable[..., Tensor]:
    """Return the function from a batch of `count` items to its loss."""
    try:
        parameters = list(
            inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn).parameters.values()
        )
    except (TypeError, ValueError):
        parameters = []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind in positional]
    if len(required) == count + 1 or required[:1] in (["model"], ["module"], ["net"], ["m"]):
        return lambda *batch: loss_fn(model, *batch)
    is_open = not required or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    inputs = 1 if is_open else max(count - len(required) + 1, 1)
    return lambda *batch: loss_fn(
        model(**batch[0]) if inputs == 1 and isinstance(batch[0], Mapping) else model(*batch[:inputs]), *batch[inputs:]
    )


def _record(value: Any, record: int, size: int, axis: int) -> Any:
    """Return a batch of one."""
    if isinstance(value, Tensor):
        axes = [candidate for candidate in (axis, 0) if value.shape[candidate : candidate + 1] == (size,)]
        return value.narrow(axes[0], record, 1).clone() if axes else value
    if isinstance(value, list) and len(value) == size and not find_tensors(value):
        return value[record : record + 1]
    return replaced(value, {key: _record(item, record, size, axis) for key, item in (children(value) or {}).items()})


def _relative(error: Tensor, reference: Tensor, floor: Tensor) -> float:
    return float((error.norm() / (reference.norm() + floor).clamp(min=1e-30)).nan_to_num(nan=torch.inf))


def _captured(named: dict[str, Tensor]) -> dict[str, tuple[SampleGrads, int]]:
    found = {}
    for name, p in named.items():
        tracked = find_tracked(p)
        if tracked and isinstance(p.grad, PendingGrad) and (taken := tracked.take(p.grad)):
            found[name] = taken
    return found


def _culprit(model: nn.Module, loss: Callable[..., Tensor], batch: Any, size: int, axis: int, tolerance: float) -> str:
    """Say where the last record's results stop being the same in the batch and on its own."""
    runs: list[list[tuple[str, Tensor]]] = []
    handles = [
        layer.register_forward_hook(
            lambda _, __, out, path=path: runs[-1].extend((path, t.clone()) for t in find_tensors(out))
        )  # type: ignore[misc]
        for path, layer in model.named_modules()
    ]
    try:
        for given in (batch, _record(batch, size - 1, size, axis)):
            runs.append([])
            with torch.no_grad():
                loss(*map_tensors(torch.clone, given))
    finally:
        for handle in handles:
            handle.remove()
    for (path, together), (_, alone) in zip(*runs, strict=False):
        own = _record(together, size - 1, size, axis)
        if (
            own is not together
            and own.shape == alone.shape
            and own.is_floating_point()
            and (own - alone).norm() > tolerance * alone.norm()
        ):
            return (
                f"In {path or 'the model'}, a record's output depends on the other records or on its place among them."
            )
    return ""


def verify(
    model: nn.Module,
    loss_fn: Callable[..., Tensor],
    *batch: Any,
    batch_first: bool = True,
    loss_reduction: str = "mean",
    tolerance: float | None = None,
) -> Verification:
    """Raise `DpgradError`, naming the layer, loss or parameter at fault, unless each record's gradient is its own.

    `loss_fn(model(inputs), *targets)` or `loss_fn(model, *batch)` gives the loss; a dict of inputs is passed by
    keyword. Use a few made-up or public records that differ in length and class. The model is left as it was.
    """
    model = Wrapped(model).model
    ModuleValidator.validate(model, strict=True)
    if any(map(is_sharded, model.parameters())):
        raise InvalidArgumentError("verify needs whole parameters. Call it before fully_shard.")
    named: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with disable_torch_function(), untraced():
        batch = map_tensors(lambda tensor: tensor.detach().clone(), batch)
        records, tagged = declare_batch(model, (batch, {}), batch_first, set())
    if not named or records is None or records.size < 2:
        raise InvalidArgumentError(
            "verify needs a model with a trainable parameter, and a batch of at least two records."
        )
    size, axis, loss = records.size, int(not batch_first), _loss_of(model, loss_fn, len(batch))
    may_widen = tolerance is None and all(p.dtype == torch.float32 for p in named.values())
    tolerance = tolerance or _TOLERANCES[min(p.element_size() for p in named.values())]
    conventions = Conventions(batch_first, loss_reduction)
    with leaving_no_trace(model), torch.enable_grad(), NoChance():
        with wrapped_as(model, conventions), leaving_no_trace(model):
            together = loss(*tagged[0])
            if not isinstance(together, Tensor) or together.numel() != 1:
                raise InvalidArgumentError("loss_fn must return one number: the mean or the sum of the records' terms.")
            together.backward()
            captured = _captured(named)
        with wrapped_as(model, None):
            errors, terms = _compare(model, named, captured, [_record(batch, i, size, axis) for i in range(size)], loss)
            worst = sorted((name for name in errors if errors[name] > tolerance), key=errors.__getitem__, reverse=True)
            if not worst:
                return Verification(size, len(named), max(errors.values()))
            cause = _culprit(model, loss, batch, size, axis, tolerance)
    if may_widen and errors[worst[0]] < _KINK and (again := _in_float64(model, loss_fn, batch, conventions)):
        return again
    expected = sum(terms) / (size if loss_reduction == "mean" else 1)
    if not cause and abs(together.item() - expected) > tolerance * abs(expected):
        name = getattr(loss_fn, "__name__", type(loss_fn).__name__)
        cause = (
            f"The loss ({name}) is {together.item():.6g}, but the {loss_reduction} of the records' own losses is "
            f"{expected:.6g}. Check loss_reduction, and normalise within each record."
        )
    listed = ", ".join(f"{name} by {errors[name]:.1%}" for name in worst[:8]) + (", and others" if worst[8:] else "")
    raise DpgradError(
        f"Per-record gradients differ from one-record autograd: {listed}. "
        + (cause or "Check their layers' samplers, hooks and custom backward functions.")
    )


def _in_float64(
    model: nn.Module, loss_fn: Callable[..., Tensor], batch: Any, conventions: Conventions
) -> Verification | None:
    """Return the result for a float64 copy, if that passes."""
    try:
        wide = map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, batch)
        declared: dict[str, Any] = {
            "batch_first": conventions.batch_first,
            "loss_reduction": conventions.loss_reduction,
        }
        return verify(copy.deepcopy(model).double(), loss_fn, *wide, **declared, tolerance=_TOLERANCES[4] / 10)
    except Exception:  # The float32 verdict stands, also for a model that cannot run in float64.
        return None


def _compare(
    model: nn.Module, named: dict[str, Tensor], captured: dict[str, tuple[SampleGrads, int]], singles: list[Any],
    loss: Callable[..., Tensor],
) -> tuple[dict[str, float], list[float]]:  # fmt: skip
    """Return each parameter's largest error, in the gradients, their norms and their sum, and the records' losses."""
    errors, terms = dict.fromkeys(named, 0.0), []
    sums = {name: widen(torch.zeros_like(p)) for name, p in named.items()}
    norms = {name: grads.squared_norms().sqrt() * scale for name, (grads, scale) in captured.items()}
    weights, floors = torch.linspace(1, 2, len(singles)), []
    for record, single in enumerate(singles):
        with leaving_no_trace(model), own_losses_per_record(model, 1):
            model.zero_grad()
            term = loss(*single)
            term.backward()
        terms.append(term.item())
        own = {name: widen(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()) for name, p in named.items()}
        # A gradient that is zero but for rounding is measured against the record's whole one.
        floors.append(0.01 * torch.stack([grad.norm().double().cpu() for grad in own.values()]).norm())
        for name, grad in own.items():
            sums[name] += grad * weights[record]
            wrong = [grad]
            if name in captured:
                grads, scale = captured[name]
                wrong = [
                    grads.materialize(slice(record, record + 1))[0] * scale - grad,
                    norms[name][record] - grad.norm(),
                ]
            errors[name] = max(errors[name], *(_relative(error, grad, floors[-1]) for error in wrong))
    for name, (grads, scale) in captured.items():
        total = grads.weighted_sum(weights.to(sums[name])) * scale
        errors[name] = max(errors[name], _relative(total - sums[name], sums[name], torch.stack(floors).sum()))
    return errors, terms

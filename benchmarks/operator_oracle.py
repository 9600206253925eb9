"""Whether a call treats each record on its own, and what each record's gradient is. Both come from plain torch."""

import copy
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.operator_samples import AroundSample

_CLASS_LOSSES = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
# How those operators spell reduction="mean".
_MEAN = 1


class Joining(Enum):
    """How a batch's results follow from those that its records give alone."""

    #: They lie side by side along some axis.
    ROWS = "rows"
    SUM = "sum"
    MEAN = "mean"
    #: In none of those ways: the call is not separable.
    NONE = "none"


class CannotJudge(Exception):
    """One-record autograd gives nothing that a private step could be compared with."""


class Oracle(NamedTuple):
    joining: Joining
    #: [B, values]: each record's gradient of all parameters.
    grads: Tensor


def loss_of(results: Sequence[Tensor], joining: Joining) -> Tensor:
    """Return the results themselves if they are losses, and otherwise a sum of one curved term for each value."""
    if joining in (Joining.SUM, Joining.MEAN):
        first, *later = results
    else:
        first, *later = [(out - 0.3).atan().sum() for out in results]
    return sum(later, start=first)


def flat_gradient(model: nn.Module) -> Tensor:
    """Return the gradients of all trainable parameters as one vector."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).flatten() for p in trainable])


def measure(model: AroundSample, batch: Sequence[Tensor]) -> Oracle:
    """Run a copy of `model` on the batch, and one on each record alone. Raise `CannotJudge` if that fails.

    The model gets its gain, unless all its results are single numbers.
    """
    try:
        return _measure(model, batch)
    except CannotJudge:
        raise
    except Exception as error:  # Most often, a size among the arguments fits only the whole batch.
        raise CannotJudge(f"plain torch raises {type(error).__name__}") from error


def _measure(model: AroundSample, batch: Sequence[Tensor]) -> Oracle:
    with _RefuseIncomparable():
        trial = copy.deepcopy(model)(*batch)
    if not trial or not all(out.isfinite().all() for out in trial):
        raise CannotJudge("it has no finite results")
    if any(out.ndim for out in trial):
        model.add_gain()

    whole = copy.deepcopy(model)
    together = whole(*batch)
    copies = [copy.deepcopy(model) for _ in batch[0]]
    alone = [each(*[tensor[record : record + 1] for tensor in batch]) for record, each in enumerate(copies)]
    has_written = not all(map(torch.equal, whole.state_dict().values(), model.state_dict().values()))
    joining = Joining.NONE if has_written else _joining(together, alone)
    if joining is Joining.NONE and not has_written and _ignores_the_records(together, alone):
        raise CannotJudge("its results do not depend on the records")
    if joining is Joining.NONE and not has_written and _repeats_a_lone_record(together, alone):
        raise CannotJudge("a size among its arguments repeats a lone record")

    for results in alone:
        loss_of(results, joining).backward()
    grads = torch.stack([flat_gradient(each) for each in copies])
    if not grads.isfinite().all() or not grads.any():
        raise CannotJudge("its gradients are zero or not finite")
    if joining is not Joining.NONE:
        loss_of(together, joining).backward()
        total = grads.mean(0) if joining is Joining.MEAN else grads.sum(0)
        if not _is_close(flat_gradient(whole), total):
            raise CannotJudge("its results are separable, but plain torch's gradients are not")
    return Oracle(joining, grads)


def _joining(together: list[Tensor], alone: list[list[Tensor]]) -> Joining:
    """Return how all results of the batch follow from the records' own."""
    if any(len(results) != len(together) for results in alone):
        return Joining.NONE
    by_result = list(zip(together, zip(*alone, strict=True), strict=True))
    if all(_lie_side_by_side(whole, parts) for whole, parts in by_result):
        return Joining.ROWS
    if any(out.ndim for results in (together, *alone) for out in results):
        return Joining.NONE
    for joining, reduce in ((Joining.SUM, torch.sum), (Joining.MEAN, torch.mean)):
        if all(_is_close(whole, reduce(torch.stack(parts))) for whole, parts in by_result):
            return joining
    return Joining.NONE


def _lie_side_by_side(whole: Tensor, parts: Sequence[Tensor]) -> bool:
    """Return whether `whole` is the `parts` joined along one of its axes. They may have lost it to a squeeze."""
    for axis in range(whole.ndim):
        if all(part.ndim == whole.ndim for part in parts):
            lengths = [part.shape[axis] for part in parts]
        else:
            lengths = [1] * len(parts)
        if sum(lengths) != whole.shape[axis]:
            continue
        pieces = whole.split(lengths, axis)
        if all(_is_close(piece.squeeze(), part.squeeze()) for piece, part in zip(pieces, parts, strict=True)):
            return True
    return False


def _ignores_the_records(together: list[Tensor], alone: list[list[Tensor]]) -> bool:
    return all(len(results) == len(together) and all(map(_is_close, results, together)) for results in alone)


def _repeats_a_lone_record(together: list[Tensor], alone: list[list[Tensor]]) -> bool:
    """Return whether a record alone gives its own values once for every record, as `x.expand(B, -1)` does."""
    whole = together[0]
    if any(not results or results[0].shape != whole.shape for results in alone):
        return False
    lone_values = torch.cat([results[0].flatten() for results in alone])
    return _is_close(lone_values.sort().values, whole.flatten().repeat(len(alone)).sort().values)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-10 * expected.norm())


class _RefuseIncomparable(TorchDispatchMode):
    """Raises at an operator for which one-record autograd is not what a private step is meant to give."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in _CLASS_LOSSES:
            _, _, weight, reduction, *_ = args
            if weight is not None and reduction == _MEAN:
                # The weights would cancel for a record with one label. docs/models.md says what dpgrad does instead.
                raise CannotJudge("in a model, dpgrad leaves class weights out of a mean loss's divisor on purpose")
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if not torch.equal(before, torch.get_rng_state()):
            raise CannotJudge("it is random, and a record alone would draw other numbers")
        return result

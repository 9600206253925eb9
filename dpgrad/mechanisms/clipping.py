"""Bounding each record's gradient by the clipping norm C, and adding the records up.

In shapes, B is the number of records, and G the number of groups of parameters that are clipped separately.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.checks import finite_number
from dpgrad._base.devices import upload
from dpgrad.distributed.buckets import scatter
from dpgrad.distributed.shards import is_any_sharded
from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers.factored import check_cancellation
from dpgrad.grad_samplers.units import Units
from dpgrad.mechanisms.packing import Pack, ScaledGrads, pack

_NAMES = ("flat", "per_layer", "per_group", "automatic", "adaptive")
# Keeps automatic clipping from blowing up a gradient that is nearly zero (Bu et al., 2023).
_STABILITY = 0.01
# Bounds are lowered by this many units in the last place, so that rounding never takes a gradient past its bound.
_MARGIN_ULPS = 8
# A very noisy count must not overflow `math.exp`.
_LARGEST_LOG_CHANGE = 50.0


@dataclass(frozen=True)
class AdaptiveClipping:
    """Flat clipping whose norm follows a quantile of the records' gradient norms (Andrew et al., 2021).

    Each step also releases a noisy count of the records that were not clipped, and is charged for that.

    Args:
        target_quantile: The share of records that should go unclipped, between 0 and 1.
        learning_rate: How fast the logarithm of the norm moves towards that share.
        count_noise: The standard deviation of the count's noise, as a multiple of the noise multiplier.
        min_norm: The least that the norm may become.
        max_norm: The most that the norm may become.
    """

    target_quantile: float = 0.5
    learning_rate: float = 0.2
    count_noise: float = 2.5
    min_norm: float = 1e-8
    max_norm: float = 1e8

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            finite_number(name, value)
        if self.target_quantile >= 1 or self.min_norm > self.max_norm:
            raise InvalidArgumentError(f"target_quantile must be below 1, and min_norm at most max_norm, in {self}.")


def adapted_norm(adaptive: AdaptiveClipping, norm: float, centred_count: float, expected_batch_size: float) -> float:
    """Return the next step's C, after a step at `norm` has released `centred_count`."""
    unclipped_share = centred_count / expected_batch_size + 0.5
    log_change = min(-adaptive.learning_rate * (unclipped_share - adaptive.target_quantile), _LARGEST_LOG_CHANGE)
    return min(max(norm * math.exp(log_change), adaptive.min_norm), adaptive.max_norm)


class ClipGroup(NamedTuple):
    """Parameters that are clipped together, to `share` times C. The squares of all shares add up to 1."""

    parameters: list[Tensor]
    share: float


@dataclass(frozen=True)
class ClipRule:
    """A way to clip. Whichever it is, a record's whole clipped gradient has a norm of at most C."""

    name: str
    #: Each layer's or group's bound as a multiple of C, if they differ.
    shares: tuple[float, ...] | None = None
    adaptive: AdaptiveClipping | None = None

    @classmethod
    def parse(cls, clipping: Any, max_grad_norm: Any) -> tuple["ClipRule", float]:
        """Return the rule and C for `make_private`'s arguments."""
        if clipping == "adaptive":
            clipping = AdaptiveClipping()
        if isinstance(clipping, AdaptiveClipping):
            rule = cls("adaptive", adaptive=clipping)
        elif clipping in _NAMES:
            rule = cls(clipping)
        else:
            raise InvalidArgumentError(f"clipping must be one of {_NAMES} or an AdaptiveClipping, not {clipping!r}.")
        if not isinstance(max_grad_norm, (list, tuple, np.ndarray)):
            return rule, finite_number("max_grad_norm", max_grad_norm)
        if rule.name not in ("per_layer", "per_group"):
            raise InvalidArgumentError(
                f'A list of max_grad_norm needs clipping="per_layer" or "per_group", not {rule.name!r}.'
            )
        bounds = [finite_number("Each max_grad_norm", bound) for bound in max_grad_norm]
        total = finite_number("The norm of max_grad_norm", math.hypot(*bounds))
        return cls(rule.name, shares=tuple(bound / total for bound in bounds)), total

    @property
    def noise_discount(self) -> float:
        """Charged σ / gradient σ. It is below 1 for adaptive clipping, which also releases a count."""
        if self.adaptive is None:
            return 1.0
        # The count is centred, so one record moves it by a half.
        return 1 / math.hypot(1, 0.5 / self.adaptive.count_noise)

    def groups(self, param_groups: Sequence[Mapping[str, Any]]) -> list[ClipGroup]:
        """Return the trainable parameters of an optimizer's `param_groups`, in the groups that are clipped together."""
        trainable = [[p for p in dict.fromkeys(group["params"]) if p.requires_grad] for group in param_groups]
        parameters = [p for group in trainable for p in group]
        if not parameters:
            raise InvalidArgumentError("The optimizer has no trainable parameter. Unfreeze one with requires_grad_().")
        if self.name == "per_group":
            groups = trainable
        elif self.name == "per_layer":
            groups = [[p] for p in parameters]
        else:
            groups = [parameters]
        if self.shares is None:
            return [ClipGroup(group, len(groups) ** -0.5) for group in groups]
        if len(self.shares) != len(groups):
            unit = "trainable parameter tensors" if self.name == "per_layer" else "parameter groups"
            raise InvalidArgumentError(
                f"max_grad_norm has {len(self.shares)} entries, but the optimizer has {len(groups)} {unit}. "
                "Give one for each, or a single number to split evenly."
            )
        return [ClipGroup(group, share) for group, share in zip(groups, self.shares, strict=True)]


def clip_factors(norms: Tensor, finite: Tensor, bounds: Sequence[float], automatic: bool) -> Tensor:
    """Return [G, B] factors that scale gradients with [G, B] `norms` to within their groups' `bounds`.

    [B] `finite` says which records have only finite norms. The others get 0.
    """
    number_type = torch.finfo(norms.dtype)
    margin = 1 - _MARGIN_ULPS * number_type.eps
    limits = _as_column([min(bound, number_type.max) * margin for bound in bounds], like=norms)
    factors = limits / (norms + _STABILITY) if automatic else (limits / norms).clamp_(max=1)
    return torch.where(finite, factors, 0.0)


def _as_column(values: list[float], like: Tensor) -> Tensor:
    """Return G `values` as a [G, 1] tensor with the type and device of `like`, without waiting for that device."""
    if len(set(values)) == 1:
        return like.new_full((len(values), 1), values[0])
    return upload(torch.tensor(values, dtype=like.dtype, device="cpu"), like.device).unsqueeze(1)


class _Weighted(NamedTuple):
    """A pack, and its records' weights times its scale. Its sums need nothing more."""

    pack: Pack
    weights: Tensor

    def sums(self) -> Iterable[tuple[Tensor, Tensor]]:
        return self.pack.sums(self.weights)


@dataclass(eq=False)
class ClippedSum:
    """The sum of records that were clipped to `bound`, over `divisor`. One record moves it by at most `sensitivity`."""

    rule: ClipRule
    groups: list[ClipGroup]
    bound: float
    divisor: float
    #: Each parameter's sum, or this rank's shard of it. One that has had no gradient is missing.
    sums: dict[Tensor, Tensor] = field(default_factory=dict)
    #: Two numbers: the records that were not finite, and the unclipped records less half of all records.
    counts: Tensor | None = None
    #: The parameters for which a piece has been clipped, but is not in `sums` yet.
    _postponed: dict[Tensor, _Weighted] = field(default_factory=dict, init=False)

    @property
    def sensitivity(self) -> float:
        return self.bound / self.divisor

    @cached_property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.groups for p in group.parameters]

    def add(
        self,
        grads: ScaledGrads,
        padding: int = 0,
        postpone: bool = False,
        unit_sizes: Sequence[int] | None = None,
        row_order: Sequence[int] | None = None,
    ) -> Tensor | None:
        """Clip and add one piece. Return which of its records were finite, or None if it has no gradients.

        The last `padding` rows of `grads` are no records: they are in neither the sum, the counts nor the result.
        `grads` is emptied on the way, so that its memory is freed as the sums take theirs.

        With `postpone`, the records are clipped now, but each sum is computed only when `take_sum` asks for it. The
        gradients stay in memory until then, so that is for a step's last piece.

        With `unit_sizes`, a record is a privacy unit of that many consecutive rows, and its gradient is the mean of
        theirs. If one row is not finite, its unit is not. Units that are sorted by their sizes take the fewest calls.
        If a unit's rows lie apart, `row_order` is the order of all rows but the padding in which they are consecutive.
        """
        units = None if unit_sizes is None else _units_of(unit_sizes, row_order, padding, grads)
        for p in list(self._postponed):
            self._catch_up(p)
        # No rank has room for the whole sum of a sharded model, so it is split between them at once.
        is_model_sharded = is_any_sharded(self.parameters)
        with_gradients = set(grads) if is_model_sharded else set()
        packs = [pack(group.parameters, grads, units) for group in self.groups]
        finite = None
        weighted: list[_Weighted] = []
        if any(packs):
            norms = _norms(packs)
            if units is not None:  # The packs hold each unit's sum, and its gradient is the mean.
                norms /= units.size_tensor(norms.device)
            norms = _without_padding(norms, padding)
            finite = norms.amax(0) < math.inf  # The maximum is NaN if any norm is.
            self._count(norms, finite)
            weights = self._weights(norms, finite, padding)
            if units is not None:  # These weights multiply each unit's sum too.
                weights /= units.size_tensor(weights.device)
            weighted = _take_weighted(packs, weights)
        if is_model_sharded:
            self._accumulate(scatter(_in_order(self.parameters, _sums_of(weighted), with_gradients)))
        elif postpone:
            self._postponed = {p: each for each in weighted for p in each.pack.parameters}
        else:
            self._accumulate(_sums_of(weighted))
        return finite

    def take_sum(self, parameter: Tensor) -> Tensor | None:
        """Return a parameter's sum and forget it. Return None if it has had no gradient."""
        if self._postponed:
            self._catch_up(parameter)
        return self.sums.pop(parameter, None)

    def _catch_up(self, parameter: Tensor) -> None:
        """Add the postponed sum of `parameter` to `sums`, if it has one, and so those of the rest of its pack."""
        weighted = self._postponed.get(parameter)
        if weighted is None:
            return
        for p in weighted.pack.parameters:
            del self._postponed[p]
        self._accumulate(weighted.sums())

    def _weights(self, norms: Tensor, finite: Tensor, padding: int) -> Tensor:
        """Return the weight of each row in each group. A row of weight 0 adds nothing, even if it is not finite."""
        bounds = [self.bound * group.share for group in self.groups]
        weights = clip_factors(norms, finite, bounds, automatic=self.rule.name == "automatic").div_(self.divisor)
        return torch.nn.functional.pad(weights, (0, padding)) if padding else weights

    def _count(self, norms: Tensor, finite: Tensor) -> None:
        counts = torch.stack([~finite, norms[0] <= self.bound]).sum(1, dtype=norms.dtype)
        counts[1].sub_(finite.shape[0] / 2)
        self.counts = counts if self.counts is None else self.counts + counts

    def _accumulate(self, sums: Iterable[tuple[Tensor, Tensor]]) -> None:
        if not self.sums:
            self.sums.update(sums)
            return
        for p, total in sums:
            self.sums[p] = self.sums[p].add_(total) if p in self.sums else total

    def take_counts(self, like: Tensor) -> Tensor:
        """Return `counts` with the type and device of `like`, and forget them."""
        counts = like.new_zeros(2) if self.counts is None else self.counts.to(like)
        self.counts = None
        return counts


def _units_of(sizes: Sequence[int], row_order: Sequence[int] | None, padding: int, grads: ScaledGrads) -> Units | None:
    """Return the units of a piece, where each row of padding is one more. Return None if they are just its rows."""
    if min(sizes, default=1) < 1:
        raise ValueError("A unit must have at least one row.")
    real_rows = sum(sizes)
    if row_order is not None:
        if sorted(row_order) != list(range(real_rows)):
            raise ValueError(f"The order must have each of the units' {real_rows} rows once.")
        row_order = [*row_order, *range(real_rows, real_rows + padding)]
    units = Units([*sizes, *[1] * padding], row_order)
    for sample, _ in grads.values():
        if sample.record_count != units.row_count:
            raise ValueError(
                f"Units of {real_rows} rows and {padding} of padding do not make a batch of {sample.record_count}."
            )
    are_just_rows = units.row_count == len(units) and row_order is None
    return None if are_just_rows else units


def _take_weighted(packs: list[list[Pack]], weights: Tensor) -> list[_Weighted]:
    """Empty each group's list of `packs`, and return them all with their rows of the [G, B] `weights`."""
    weighted = []
    for group_packs, group_weights in zip(packs, weights.unbind(), strict=True):
        scales = {id(each.scale): each.scale for each in group_packs}
        scaled_weights = {key: group_weights * _beside(scale, group_weights) for key, scale in scales.items()}
        weighted += [_Weighted(each, scaled_weights[id(each.scale)]) for each in group_packs]
        group_packs.clear()
    return weighted


def _sums_of(weighted: list[_Weighted]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the parameters of all packs with their sums. The list is emptied, so that each pack is freed in turn."""
    weighted.reverse()
    while weighted:
        yield from weighted.pop().sums()


def _in_order(
    parameters: list[Tensor], sums: Iterator[tuple[Tensor, Tensor]], with_gradients: set[Tensor]
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield each of `parameters` with its sum, or with None if it has no gradient, so that all ranks keep in step."""
    ready: dict[Tensor, Tensor] = {}
    for p in parameters:
        while p in with_gradients and p not in ready:
            ready.update([next(sums)])
        yield p, ready.pop(p, None)


def _without_padding(norms: Tensor, padding: int) -> Tensor:
    """Return [G, B] `norms` without their last `padding` columns."""
    rows = norms.shape[1]
    if not 0 <= padding <= rows:
        raise ValueError(f"A batch of {rows} rows cannot have {padding} rows of padding.")
    return norms[:, : rows - padding] if padding else norms


def _norms(packs: list[list[Pack]]) -> Tensor:
    """Return the [G, B] norms of each record in each group."""
    check_cancellation([each.grads for group in packs for each in group])
    squares = [_squares_by_scale(group) for group in packs]
    # `clip_factors` sizes its margin by the norms' type, so that must be the least precise one in use.
    narrowest = min([square for group in squares for square in group], key=Tensor.element_size)
    totals = []
    for group in squares:
        terms = [square.to(narrowest) for square in group] or [torch.zeros_like(narrowest)]
        totals.append(_total(terms))
    return torch.stack(totals).sqrt_()


def _squares_by_scale(packs: list[Pack]) -> list[Tensor]:
    """Return [B] squared norms that add up to those of `packs`, with their scales applied. Usually there is one."""
    alike: dict[object, tuple[Any, list[Tensor]]] = {}
    for each in packs:
        squared = each.grads.squared_norms()
        _, squares = alike.setdefault((id(each.scale), squared.dtype, squared.device), (each.scale, []))
        squares.append(squared)
    totals = []
    for scale, squares in alike.values():
        # A squared norm that was computed from factors can round below zero.
        total = torch.stack(squares).clamp_(min=0).sum(0)
        totals.append(total.mul_(_beside(scale, total) ** 2))
    return totals


def _beside(scale: Tensor | int, operand: Tensor) -> Tensor | int:
    """Return `scale` on the device of `operand`. A `GradScaler` keeps it on one, however many the model has."""
    if isinstance(scale, Tensor) and not scale.is_cpu:
        return scale.to(operand.device)
    return scale


def _total(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)

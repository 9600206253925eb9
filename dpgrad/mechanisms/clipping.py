"""Bounding each record's gradient, and adding the records up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad._base.checks import finite_number
from dpgrad.distributed.buckets import scatter
from dpgrad.distributed.shards import is_sharded
from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers.sample_grads import SampleGrads
from dpgrad.mechanisms.packing import Parts, pack

_NAMES = ("flat", "per_layer", "per_group", "automatic", "adaptive")
# Keeps automatic clipping from blowing up a gradient that is nearly zero (Bu et al., 2023).
_STABILITY = 0.01
# Rounding in a norm must not let a clipped gradient past its bound.
_MARGIN_ULPS = 8


@dataclass(frozen=True)
class AdaptiveClipping:
    """Flat clipping whose norm follows a quantile of the records' gradient norms (Andrew et al., 2021).

    Each step releases how many records went unclipped, with noise of `count_noise` times the noise multiplier.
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

    def _next_norm(self, norm: float, unclipped_share: float) -> float:
        change = min(-self.learning_rate * (unclipped_share - self.target_quantile), 50.0)
        return min(max(norm * math.exp(change), self.min_norm), self.max_norm)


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
        adaptive = (
            AdaptiveClipping()
            if clipping == "adaptive"
            else clipping
            if isinstance(clipping, AdaptiveClipping)
            else None
        )
        name = "adaptive" if adaptive else clipping
        if name not in _NAMES:
            raise InvalidArgumentError(f"clipping must be one of {_NAMES} or an AdaptiveClipping, not {clipping!r}.")
        if not isinstance(max_grad_norm, (list, tuple, np.ndarray)):
            return cls(name, None, adaptive), finite_number("max_grad_norm", max_grad_norm)
        if name not in ("per_layer", "per_group"):
            raise InvalidArgumentError(
                f'A list of max_grad_norm needs clipping="per_layer" or "per_group", not {name!r}.'
            )
        bounds = [finite_number("Each max_grad_norm", bound) for bound in max_grad_norm]
        total = finite_number("The norm of max_grad_norm", math.hypot(*bounds))
        return cls(name, tuple(bound / total for bound in bounds)), total

    @property
    def noise_discount(self) -> float:
        """The noise multiplier that a step is charged at, over the one that its gradient gets."""
        # The count is centred, so one record moves it by a half.
        return 1 / math.hypot(1, 0.5 / self.adaptive.count_noise) if self.adaptive else 1.0

    def groups(self, param_groups: Sequence[Mapping[str, Any]]) -> list[tuple[list[Tensor], float]]:
        """Return the trainable parameters that are clipped together, each set with its share of C."""
        groups = [[p for p in dict.fromkeys(group["params"]) if p.requires_grad] for group in param_groups]
        parameters = [p for group in groups for p in group]
        if not parameters:
            raise InvalidArgumentError("The optimizer has no trainable parameter. Unfreeze one with requires_grad_().")
        if self.name != "per_group":
            groups = [[p] for p in parameters] if self.name == "per_layer" else [parameters]
        if self.shares is not None and len(self.shares) != len(groups):
            unit = "trainable parameter tensors" if self.name == "per_layer" else "parameter groups"
            raise InvalidArgumentError(
                f"max_grad_norm has {len(self.shares)} entries, but the optimizer has {len(groups)} {unit}. "
                "Give one for each, or a single number to split evenly."
            )
        return list(zip(groups, self.shares or [len(groups) ** -0.5] * len(groups), strict=True))


def clip_factors(norms: Tensor, bounds: Tensor, automatic: bool) -> Tensor:
    """Return [G, B] factors that scale each record's gradient in each group to a norm within [G, 1] `bounds`.

    A record with any norm that is not finite gets 0.
    """
    bounds = bounds * (1 - _MARGIN_ULPS * torch.finfo(norms.dtype).eps)
    factors = bounds / (norms + _STABILITY) if automatic else (bounds / norms).clamp(max=1)
    return torch.where(norms.isfinite().all(0), factors, 0)


@dataclass(eq=False)
class ClippedSum:
    """The sum of clipped records, over `divisor`. One record moves it by at most `sensitivity`."""

    rule: ClipRule
    groups: list[tuple[list[Tensor], float]]
    bound: float
    divisor: float
    sums: dict[Tensor, Tensor] = field(default_factory=dict)
    #: The records that were not finite, and the unclipped records less half of all records.
    counts: Tensor | None = None

    @property
    def sensitivity(self) -> float:
        return self.bound / self.divisor

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group, _ in self.groups for p in group]

    def add(self, grads: dict[Tensor, tuple[SampleGrads, Any]]) -> Tensor | None:
        """Clip and add one batch, given each parameter's gradients and their scale. Return which records were finite.

        `grads` is emptied on the way, so that its memory is freed as the sums take theirs.
        """
        parts = [pack(group, grads) for group, _ in self.groups]
        norms = _norms(parts) if any(parts) else None
        sums = self._clipped(parts, norms)
        for p, total in scatter(sums) if any(map(is_sharded, self.parameters)) else sums:
            if total is not None:
                self.sums[p] = self.sums[p].add_(total) if p in self.sums else total
        if norms is None:
            return None
        finite = norms.isfinite().all(0)
        counts = torch.stack([(~finite).sum(), (norms[0] <= self.bound).sum() - len(finite) / 2])
        self.counts = counts if self.counts is None else self.counts + counts
        return finite

    def _clipped(self, parts: list[Parts], norms: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield every parameter with its clipped sum, or with None if it has no gradient."""
        if norms is None:
            yield from ((p, None) for p in self.parameters)
            return
        bounds = norms.new_tensor([[self.bound * share] for _, share in self.groups])
        factors = clip_factors(norms, bounds, self.rule.name == "automatic") / self.divisor
        for (group, _), own, weights in zip(self.groups, parts, factors, strict=True):
            ready: dict[Tensor, Tensor] = {}
            for p in group:
                if p in own:
                    ready |= own.pop(p).sums(weights)
                yield p, ready.pop(p, None)


def _norms(parts: list[Parts]) -> Tensor:
    """Return the [G, B] norms of each record in each group."""
    squares = [[part.grads.squared_norms() * part.scale**2 for part in own.values()] for own in parts]
    like = min((square for own in squares for square in own), key=Tensor.element_size)
    stacks = [torch.stack([square.to(like) for square in own] or [torch.zeros_like(like)]) for own in squares]
    return torch.stack([stack.clamp_(min=0).sum(0) for stack in stacks]).sqrt_()

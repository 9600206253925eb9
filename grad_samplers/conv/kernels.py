"""The routes that run on Triton kernels, and the check that `auto` puts them through at first use."""

import torch
from torch import Tensor

from dpgrad.grad_samplers import backend
from dpgrad.grad_samplers.conv.shape import ConvFactors
from dpgrad.grad_samplers.conv.unfold import unfolded_grads
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, per_row, row_squared_norms


def allows_tf32() -> bool:
    """Whether torch's own CUDA convolutions may use TF32."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


class FusedGrads(SampleGrads):
    """Keeps the image and the signal, and computes each gradient in registers: once for the norm, once for the sum.

    Both passes round a record's gradient alike, so the norm bounds the sum under TF32 and under cancellation.
    """

    def __init__(self, factors: ConvFactors) -> None:
        from dpgrad.grad_samplers.kernels import gemm

        self.factors, self.gemm = factors, gemm
        self.tf32 = allows_tf32()  # read once, since it may change before the step
        # Running now compiles the kernel while another route can still take over.
        self.squared = gemm.fused_squared_norms(factors, self.tf32)

    def squared_norms(self) -> Tensor:
        return self.squared

    def weighted_sum(self, weights: Tensor) -> Tensor:
        self.factors.check_unchanged()
        return self.gemm.fused_weighted_sum(self.factors, weights, self.tf32)

    def materialize(self, records: slice = slice(None)) -> Tensor:
        return self.gemm.gemm_grads(self.factors.select(records), self.tf32)


def kernel_grads(route: str, factors: ConvFactors) -> SampleGrads:
    from dpgrad.grad_samplers.kernels import depthwise, gemm

    if route == "triton_fused":
        return FusedGrads(factors)
    if route == "triton_depthwise":
        return DenseGrads(depthwise.depthwise_grads(factors))
    return DenseGrads(gemm.gemm_grads(factors, allows_tf32()))


def checked_kernel_grads(route: str, factors: ConvFactors) -> SampleGrads | None:
    """Return `kernel_grads(route, factors)`, or None if the kernels turn out not to work here."""
    shape = factors.shape
    layer = (shape.geometry.pattern, shape.groups, shape.channels, shape.filters)
    variant = (route, layer, backend.variant_of(factors.image), backend.variant_of(factors.signal), allows_tf32())
    return backend.probation.run(variant, lambda: _matches_twin(route, factors), lambda: kernel_grads(route, factors))


def _matches_twin(route: str, factors: ConvFactors) -> bool:
    like = factors.select(slice(2))
    trial = ConvFactors(backend.trial_input(like.image, seed=0), backend.trial_input(like.signal, seed=1), like.shape)
    grads, expected = kernel_grads(route, trial), unfolded_grads(trial)
    if not isinstance(grads, FusedGrads):
        return torch.equal(grads.materialize(), expected)
    weights = trial.new(trial.records).fill_(0.5)
    weights[0] = 2
    return (
        torch.equal(grads.materialize(), expected)
        and torch.equal(grads.weighted_sum(weights), (per_row(weights, expected) * expected).sum(0))
        and torch.allclose(grads.squared_norms(), row_squared_norms(expected), rtol=1e-4, atol=0)
    )

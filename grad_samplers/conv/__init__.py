"""Per-record weight gradients of convolutions and transposed convolutions, in 1D, 2D and 3D."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers import backend
from dpgrad.grad_samplers.conv.cost import cheapest_route
from dpgrad.grad_samplers.conv.ghost import GhostGrads
from dpgrad.grad_samplers.conv.groups import grouped_grads
from dpgrad.grad_samplers.conv.kernels import checked_kernel_grads, kernel_grads
from dpgrad.grad_samplers.conv.shape import ConvFactors, conv_shape
from dpgrad.grad_samplers.conv.unfold import unfolded_grads
from dpgrad.grad_samplers.geometry import Padding, PerAxis
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads

# Every route is exact for every convolution. They differ in time and memory alone.
ROUTES = ("unfold", "split", "groups", "ghost")
KERNEL_ROUTES = ("triton", "triton_fused", "triton_depthwise")

# Not a context variable, because CUDA runs the backward pass on threads of its own.
_forced_route: str | None = None


@contextmanager
def force_route(route: str | None) -> Iterator[None]:
    """Send every convolution whose backward runs inside the block down `route`. For tests and benchmarks."""
    global _forced_route
    previous, _forced_route = _forced_route, route
    try:
        yield
    finally:
        _forced_route = previous


def conv_weight_grads(
    inputs: Tensor,
    grad_output: Tensor,
    weight_shape: Sequence[int],
    *,
    records: int,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    transposed: bool,
    route: str | None = None,
) -> SampleGrads:
    """Return each record's gradient of the weight, for a call with these arguments to torch's convolutions.

    `inputs` is [N, C_in, *spatial] and `grad_output` [N, C_out, *out], where each record owns N / records
    adjacent rows. The result may keep both, and writes to neither.
    """
    rows = len(inputs) // records if records > 0 else 0
    if records < 0 or not len(inputs) == len(grad_output) == rows * records:
        raise InvalidArgumentError(
            f"A convolution's input has {len(inputs)} rows and its output gradient {len(grad_output)}, which cannot "
            f"be shared equally among {records} records. Give every record the same number of rows."
        )
    if inputs.is_complex():
        raise InvalidArgumentError("Complex convolutions are not supported. Write one as real convolutions.")
    shape = conv_shape(
        tuple(inputs.shape[1:]), tuple(grad_output.shape[1:]), tuple(weight_shape), rows,
        _hashable(stride), _hashable(padding), _hashable(dilation), groups, transposed,
    )  # fmt: skip
    image, signal = (grad_output, inputs) if transposed else (inputs, grad_output)
    factors = ConvFactors(image.detach(), signal.detach(), shape)
    if not image.numel() or not signal.numel():
        return DenseGrads(factors.new(records, *shape.weight).zero_())
    route = route or _forced_route
    return _take_route(route, factors) if route else _take_cheapest(factors)


def _take_cheapest(factors: ConvFactors) -> SampleGrads:
    def cheapest(routes: tuple[str, ...]) -> str:
        return cheapest_route(routes, factors.shape, factors.records, factors.dtype, factors.image.device.type)

    selected = backend.selected_backend()
    if selected == "triton":
        return _take_route(cheapest(KERNEL_ROUTES), factors)
    if selected == "auto" and backend.probation.admits(factors.image, factors.signal):
        route = cheapest(ROUTES + KERNEL_ROUTES)
        if route in KERNEL_ROUTES and (grads := checked_kernel_grads(route, factors)) is not None:
            return grads
    return _take_route(cheapest(ROUTES), factors)


def _take_route(route: str, factors: ConvFactors) -> SampleGrads:
    if route in ("unfold", "split"):
        return DenseGrads(unfolded_grads(factors, split=route == "split"))
    if route == "groups":
        return DenseGrads(grouped_grads(factors))
    if route == "ghost":
        return GhostGrads(factors)
    if route in KERNEL_ROUTES:
        backend.require_kernels(factors.image.device)
        return kernel_grads(route, factors)
    raise InvalidArgumentError(f"There is no route {route!r}. Choose from {', '.join(ROUTES + KERNEL_ROUTES)}.")


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value

"""Per-record weight gradients of convolutions and transposed convolutions, in 1D, 2D and 3D.

A *route* is one way to compute them. Every route is exact for every convolution, so they differ only in time and
memory. `shape.py` reduces a call to the form that all routes take, and `cost.py` picks the cheapest route for it.
"""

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

#: The routes in plain torch.
ROUTES = ("unfold", "split", "groups", "ghost")
#: The routes that need Triton.
KERNEL_ROUTES = ("triton", "triton_fused", "triton_depthwise")

# A global and not a context variable, because CUDA runs the backward pass on threads of its own.
_forced_route: str | None = None


@contextmanager
def force_route(route: str | None) -> Iterator[None]:
    """Use `route` for every convolution whose backward pass runs inside the block. For tests and benchmarks."""
    global _forced_route
    previous = _forced_route
    _forced_route = route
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
    """Return each record's gradient of the weight, for a call with these arguments to one of torch's convolutions.

    `inputs` is [N, C_in, *input size] and `grad_output` is [N, C_out, *output size]. Each of the `records` records
    owns N / records adjacent rows of both. The result may keep both tensors, and writes to neither. Unless a `route`
    is given or forced, the cheapest is used.
    """
    rows = _rows_per_record(inputs, grad_output, records)
    if inputs.is_complex():
        raise InvalidArgumentError("Complex convolutions are not supported. Write one as real convolutions.")
    shape = conv_shape(
        tuple(inputs.shape[1:]),
        tuple(grad_output.shape[1:]),
        tuple(weight_shape),
        rows,
        _hashable(stride),
        _hashable(padding),
        _hashable(dilation),
        groups,
        transposed,
    )
    if transposed:
        factors = ConvFactors(image=grad_output.detach(), signal=inputs.detach(), shape=shape)
    else:
        factors = ConvFactors(image=inputs.detach(), signal=grad_output.detach(), shape=shape)
    if inputs.numel() == 0 or grad_output.numel() == 0:
        return DenseGrads(factors.new(records, *shape.weight).zero_())

    route = route or _forced_route
    if route:
        return _take_route(route, factors)
    return _take_cheapest(factors)


def _rows_per_record(inputs: Tensor, grad_output: Tensor, records: int) -> int:
    """Return how many rows each record owns. Raise unless both tensors can be shared equally among the records."""
    rows = len(inputs) // records if records > 0 else 0
    all_rows = rows * records
    if records < 0 or len(inputs) != all_rows or len(grad_output) != all_rows:
        raise InvalidArgumentError(
            f"A convolution's input has {len(inputs)} rows and its output gradient {len(grad_output)}, which cannot "
            f"be shared equally among {records} records. Give every record the same number of rows."
        )
    return rows


def _take_cheapest(factors: ConvFactors) -> SampleGrads:
    """Return the gradients by the cheapest of the routes that the selected backend allows."""

    def cheapest(routes: tuple[str, ...]) -> str:
        return cheapest_route(routes, factors.shape, factors.records, factors.dtype, factors.image.device.type)

    selected = backend.selected_backend()
    if selected == "triton":
        return _take_route(cheapest(KERNEL_ROUTES), factors)
    if selected == "auto" and backend.probation.admits(factors.image, factors.signal):
        route = cheapest(ROUTES + KERNEL_ROUTES)
        if route in KERNEL_ROUTES:
            grads = checked_kernel_grads(route, factors)
            if grads is not None:
                return grads
    return _take_route(cheapest(ROUTES), factors)


def _take_route(route: str, factors: ConvFactors) -> SampleGrads:
    if route == "unfold":
        return DenseGrads(unfolded_grads(factors))
    if route == "split":
        return DenseGrads(unfolded_grads(factors, split=True))
    if route == "groups":
        return DenseGrads(grouped_grads(factors))
    if route == "ghost":
        return GhostGrads(factors)
    if route in KERNEL_ROUTES:
        backend.require_kernels(factors.image.device)
        return kernel_grads(route, factors)
    raise InvalidArgumentError(f"There is no route {route!r}. Choose from {', '.join(ROUTES + KERNEL_ROUTES)}.")


def _hashable(value: Any) -> Any:
    """Return `value` with all its lists as tuples, so that `conv_shape` can cache its result."""
    if isinstance(value, list | tuple):
        return tuple(_hashable(entry) for entry in value)
    return value

"""Per-record weight gradients of convolutions and transposed convolutions, in 1D, 2D and 3D.

A *route* is one way to compute them. Every route takes every convolution. They differ in time and memory, and two of
a GPU's also in rounding: `rounded_product` stores bf16, and the norms of `outer` carry a bound.

`shape.py` reduces a call to the form that all routes take, and `cost.py` picks the cheapest route for it on a CPU.
`device_choice.py` does so for any other device.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dpgrad.errors import InvalidArgumentError
from dpgrad.grad_samplers import backend
from dpgrad.grad_samplers.conv.cost import cheapest_route, typical_records
from dpgrad.grad_samplers.conv.device_choice import device_route, kernel_route
from dpgrad.grad_samplers.conv.ghost import GhostGrads
from dpgrad.grad_samplers.conv.groups import grouped_grads
from dpgrad.grad_samplers.conv.kernels import faster_kernel_grads, kernel_grads
from dpgrad.grad_samplers.conv.products import outer_grads, product_grads, rounded_product_grads
from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape, conv_shape, result_type
from dpgrad.grad_samplers.conv.small import small_layer
from dpgrad.grad_samplers.conv.unfold import unfolded_grads
from dpgrad.grad_samplers.geometry import Padding, PerAxis
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads

#: The routes in plain torch that a CPU chooses from.
ROUTES = ("unfold", "split", "groups", "ghost")
#: Those that any other device chooses from, besides "groups".
DEVICE_ROUTES = ("product", "split_product", "rounded_product", "outer")
#: The routes that need Triton.
KERNEL_ROUTES = ("triton", "triton_fused", "triton_depthwise")

# Units of all sizes share the `ghost` route's one sum. So its cost is divided among at least this many.
_SHARING_A_SUM = 16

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
    computed: bool = False,
) -> SampleGrads:
    """Return each record's gradient of the weight, for a call with these arguments to one of torch's convolutions.

    `inputs` is [N, C_in, *input size] and `grad_output` is [N, C_out, *output size]. Each of the `records` records
    owns N / records adjacent rows of both. The result may keep both tensors, and writes to neither. Unless a `route`
    is given or forced, the cheapest is used. That differs for a weight that is `computed` from parameters.
    """
    input_shape, output_shape = inputs.shape, grad_output.shape
    rows = _rows_per_record(input_shape[0], output_shape[0], records)
    if inputs.is_complex():
        raise InvalidArgumentError("Complex convolutions are not supported. Write one as real convolutions.")
    layer = (input_shape[1:], output_shape[1:], weight_shape, rows, stride, padding, dilation, groups, transposed)
    try:
        shape = conv_shape(*layer)
    except TypeError:  # Some argument is a list. Modules pass tuples, so that is not looked for beforehand.
        shape = conv_shape(*_hashable(layer))
    image, signal = (grad_output, inputs) if transposed else (inputs, grad_output)
    if image.requires_grad or signal.requires_grad:
        image, signal = image.detach(), signal.detach()
    if 0 in input_shape or 0 in output_shape:
        return DenseGrads(ConvFactors(image, signal, shape).new(records, *shape.weight).zero_())

    route = route or _forced_route
    if route:
        return take_route(route, image, signal, shape)
    return _take_cheapest(image, signal, shape, records, computed)


def _rows_per_record(input_rows: int, output_rows: int, records: int) -> int:
    """Return how many rows each record owns. Raise unless both tensors can be shared equally among the records."""
    rows = input_rows // records if records > 0 else 0
    all_rows = rows * records
    if records < 0 or input_rows != all_rows or output_rows != all_rows:
        raise InvalidArgumentError(
            f"A convolution's input has {input_rows} rows and its output gradient {output_rows}, which cannot "
            f"be shared equally among {records} records. Give every record the same number of rows."
        )
    return rows


def _take_cheapest(image: Tensor, signal: Tensor, shape: ConvShape, records: int, computed: bool) -> SampleGrads:
    """Return the gradients by the cheapest of the routes that the selected backend allows."""
    selected = backend.selected_backend()
    if selected == "triton":
        return take_route(kernel_route(shape), image, signal, shape)
    if selected == "auto":
        grads = faster_kernel_grads(image, signal, shape, computed)
        if grads is not None:
            return grads
    if image.is_cpu:
        route = cheapest_route(ROUTES, shape, typical_records(records), result_type(image, signal), computed)
    else:
        route = device_route(shape, torch.promote_types(image.dtype, signal.dtype))
    return take_route(route, image, signal, shape)


def cheaper_dense_route(factors: ConvFactors) -> str | None:
    """Return a route to dense gradients that is cheaper for `factors` than the `ghost` route, if there is one."""
    if not factors.image.is_cpu:
        return None  # No other device takes the `ghost` route unless that is forced.
    route = cheapest_route(ROUTES, factors.shape, max(typical_records(factors.records), _SHARING_A_SUM), factors.dtype)
    return None if route == "ghost" else route


def take_route(route: str, image: Tensor, signal: Tensor, shape: ConvShape) -> SampleGrads:
    """Return the gradients by `route`."""
    if route == "outer" and shape.groups == 1:
        return outer_grads(image, signal, shape)
    if route == "rounded_product":
        return DenseGrads(rounded_product_grads(image, signal, shape))
    if route in DEVICE_ROUTES:
        return DenseGrads(product_grads(image, signal, shape, split=route == "split_product"))
    if route == "unfold":
        small = small_layer(shape, image.device)
        if image.shape[0] <= small.most_records:
            dtype = result_type(image, signal)
            if image.dtype is not dtype or signal.dtype is not dtype:
                image, signal = image.to(dtype), signal.to(dtype)
            return DenseGrads(small.grads(image, signal))
    factors = ConvFactors(image.detach(), signal.detach(), shape)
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
    names = ", ".join(ROUTES + DEVICE_ROUTES + KERNEL_ROUTES)
    raise InvalidArgumentError(f"There is no route {route!r}. Choose from {names}.")


def _hashable(value: Any) -> Any:
    """Return `value` with all its lists as tuples, so that `conv_shape` can cache its result."""
    if isinstance(value, list | tuple):
        return tuple(_hashable(entry) for entry in value)
    return value

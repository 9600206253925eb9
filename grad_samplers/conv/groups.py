"""Per-record gradients from torch's own weight gradient, with the batch folded into the groups."""

import torch
from torch import Tensor

from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape, chunk_elements
from dpgrad.grad_samplers.geometry import Geometry
from dpgrad.grad_samplers.windows import pad_image

#: With it, oneDNN has more and faster blocked kernels.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether torch hands CPU convolutions of this type to oneDNN."""
    return dtype == torch.float32 and bool(torch.backends.mkldnn.is_available())


def weight_gradient(image: Tensor, signal: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """Return the ordinary weight gradient, summed over all rows."""
    padding = geometry.before
    if not geometry.even:
        image, padding = pad_image(image, geometry), (0,) * geometry.ndim
    # Only the weight's shape is read. An expanded stand-in would be copied out in full.
    weight = image.new_empty(signal.shape[1], image.shape[1] // groups, *geometry.kernel)
    return torch.ops.aten.convolution_backward(
        signal, image, weight, None, geometry.stride, padding, geometry.dilation,
        False, (0,) * geometry.ndim, groups, (False, True, False),
    )[1]  # fmt: skip


def records_per_call(shape: ConvShape, budget: int) -> int:
    """Return how many records go to torch at once. It copies its operands into layouts of its own."""
    return max(2, 16 * budget // (shape.image_size + shape.signal_size + shape.weight_size))


def grouped_grads(factors: ConvFactors) -> Tensor:
    """Return the [B, *weight] gradients."""
    shape, records = factors.shape, factors.records
    size = records_per_call(shape, chunk_elements(factors.image.device))
    # Calls of one size reuse one compiled primitive. A lone record has no groups and would miss the fast
    # kernels, so it joins the call before it.
    starts = range(0, max(1, records - 1), size)
    if len(starts) == 1:
        return _one_call(factors)
    grads = factors.new(records, *shape.weight)
    for part in map(slice, starts, [*starts[1:], records]):
        grads[part] = _one_call(factors.select(part))
    return grads


def _one_call(factors: ConvFactors) -> Tensor:
    shape, records = factors.shape, factors.records
    image, signal = (each.to(factors.dtype).transpose(0, 1).flatten(1, 2).contiguous() for each in factors.by_record())
    return weight_gradient(image, signal, shape.geometry, records * shape.groups).unflatten(0, (records, -1))

"""The one form that the weight gradient of every convolution, plain or transposed, is reduced to."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.grad_samplers.geometry import Geometry, Padding, PerAxis, Sizes

CHUNK_ELEMENTS = {"cpu": 1 << 19, "gpu": 1 << 24}


@dataclass(frozen=True)
class ConvShape:
    """One record's gradient: weight[g, f, c, tap] = sum of signal[g, f, window] * image[g, c, window's tap].

    The sum runs over the windows of the record's rows. The image is a convolution's input and the signal
    its output gradient. A transposed convolution swaps the two. The batch size is no part of a shape.
    """

    geometry: Geometry
    groups: int
    channels: int  # of the image, per group
    filters: int  # channels of the signal, per group
    rows: int  # per record

    @property
    def weight(self) -> Sizes:
        return (self.groups * self.filters, self.channels, *self.geometry.kernel)

    @property
    def patch(self) -> int:
        """The number of image values that one filter reads in one window."""
        return self.channels * self.geometry.taps

    @property
    def positions(self) -> int:
        """The number of terms in a record's gradient."""
        return self.rows * self.geometry.windows

    @property
    def weight_size(self) -> int:
        return self.groups * self.filters * self.patch

    @property
    def image_size(self) -> int:
        return self.rows * self.groups * self.channels * self.geometry.pixels

    @property
    def signal_size(self) -> int:
        return self.groups * self.filters * self.positions


@dataclass(frozen=True)
class ConvFactors:
    """A batch's [B * rows, groups * channels, *image] image and [B * rows, groups * filters, *output] signal."""

    image: Tensor
    signal: Tensor
    shape: ConvShape
    _versions: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_versions", (self.image._version, self.signal._version))

    def check_unchanged(self) -> None:
        """Raise if either tensor has been written to: a norm from before would not bound a sum from after."""
        if self._versions != (self.image._version, self.signal._version):
            raise DpgradError(
                f"The input or output gradient of a convolution with weight {self.shape.weight} was modified in place "
                "between backward() and step(). Take the step first, or give the model a clone of the tensor."
            )

    @property
    def records(self) -> int:
        return len(self.image) // self.shape.rows

    @property
    def dtype(self) -> torch.dtype:
        """The type that results are computed in."""
        return torch.float64 if torch.float64 in (self.image.dtype, self.signal.dtype) else torch.float32

    def new(self, *shape: int) -> Tensor:
        """Return an uninitialised tensor of `dtype` on the factors' device."""
        return self.image.new_empty(shape, dtype=self.dtype)

    def by_record(self) -> tuple[Tensor, Tensor]:
        """Return the image and the signal as [B, rows, channels, *spatial] views."""
        lead = (self.records, self.shape.rows)
        return self.image.unflatten(0, lead), self.signal.unflatten(0, lead)

    def select(self, records: slice) -> "ConvFactors":
        self.check_unchanged()
        image, signal = self.by_record()
        return ConvFactors(image[records].flatten(0, 1), signal[records].flatten(0, 1), self.shape)

    def chunks(self, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield runs of up to `size` records, with image and signal as [n, channels, rows, *spatial] in `dtype`."""
        self.check_unchanged()
        image, signal = (each.transpose(1, 2) for each in self.by_record())
        dtype = self.dtype
        for start in range(0, self.records, size):
            records = slice(start, start + size)
            yield records, image[records].to(dtype), signal[records].to(dtype)


def chunk_elements(device: torch.device) -> int:
    """Return how many values a route's buffers should hold: a CPU's cache, or enough to hide a GPU's launches."""
    return CHUNK_ELEMENTS["cpu" if device.type == "cpu" else "gpu"]


@lru_cache(maxsize=4096)
def conv_shape(
    inputs: Sizes,
    outputs: Sizes,
    weight: Sizes,
    rows: int,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    transposed: bool,
) -> ConvShape:
    """Check and describe a call. `inputs` and `outputs` are [channels, *spatial], and all arguments are hashable."""
    if not 3 <= len(weight) <= 5 or not len(inputs) == len(outputs) == len(weight) - 1:
        raise InvalidArgumentError(
            f"A convolution's weight, input and output all have 3, 4 or 5 axes, but these have {len(weight)}, "
            f"{len(inputs) + 1} and {len(outputs) + 1}. Pass batches shaped [N, channels, *spatial]."
        )
    if groups < 1 or weight[0] % groups:
        raise InvalidArgumentError(f"groups must be positive and divide axis 0 of the weight {weight}, not {groups}.")
    expected = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if (inputs[0], outputs[0]) != expected:
        raise InvalidArgumentError(
            f"The weight {weight} with groups={groups} maps {expected[0]} channels to {expected[1]}, but the input "
            f"has {inputs[0]} and the output {outputs[0]}. Channels belong on axis 1."
        )
    if transposed:
        geometry = Geometry.of_transposed(inputs[1:], outputs[1:], weight[2:], stride, dilation, padding)
    else:
        geometry = Geometry.of(inputs[1:], weight[2:], stride, dilation, padding)
        if geometry.output != outputs[1:]:
            raise InvalidArgumentError(
                f"Input {geometry.image}, kernel {geometry.kernel}, dilation {geometry.dilation}, padding "
                f"{geometry.padding} and stride {geometry.stride} give the output size {geometry.output}, but the "
                f"output gradient has {outputs[1:]}. Pass the arguments of the forward call."
            )
    return ConvShape(geometry, groups, weight[1], weight[0] // groups, rows)

"""The one form that the weight gradient of every convolution, plain or transposed, is reduced to.

The gradient is a product of two *factors*, the image and the signal:

- The *image* is the tensor that the windows slide over: a plain convolution's input.
- The *signal* has one value for each filter and window: a plain convolution's output gradient.

A transposed convolution swaps the two. For one record, group g, filter f and channel c,

    gradient[g, f, c, tap] = sum of signal[row, g, f, window] * image[row, g, c, the pixel that the window's tap reads]

where the sum runs over all windows of all the record's rows. A *row* is one index of the call's batch axis. A record
usually has one, but has several if, say, a model merges the frames of a video into that axis. A *position* is one
window of one row, and a *patch* is the values that one filter reads there. `geometry.py` defines windows and taps.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from dpgrad._base.torch_private import version_of
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.grad_samplers.geometry import Geometry, Padding, PerAxis, Sizes

#: How many values a route's buffers should hold. On a CPU they should fit in the cache. On a GPU they should be large
#: enough that the time to launch a kernel does not matter.
CHUNK_ELEMENTS = {"cpu": 1 << 19, "gpu": 1 << 24}


@dataclass(frozen=True)
class ConvShape:
    """The sizes of a convolution for one record. The batch size is left out, so that all batches share cached plans."""

    geometry: Geometry
    groups: int
    #: The image's channels in each group.
    channels: int
    #: The signal's channels in each group.
    filters: int
    #: The rows of each record.
    rows: int

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every call looks its plans up by this shape, so the fields are hashed only once."""
        return hash((self.geometry, self.groups, self.channels, self.filters, self.rows))

    @property
    def weight(self) -> Sizes:
        """The shape of the weight."""
        return (self.groups * self.filters, self.channels, *self.geometry.kernel)

    @property
    def patch(self) -> int:
        """The number of image values that one filter reads in one window."""
        return self.channels * self.geometry.taps

    @property
    def positions(self) -> int:
        """The number of windows in all of a record's rows. Each adds one term to the record's gradient."""
        return self.rows * self.geometry.windows

    @property
    def weight_size(self) -> int:
        """The number of values in the weight, and so in one record's gradient."""
        return self.groups * self.filters * self.patch

    @property
    def image_size(self) -> int:
        """The number of values in one record's image."""
        return self.rows * self.groups * self.channels * self.geometry.pixels

    @property
    def signal_size(self) -> int:
        """The number of values in one record's signal."""
        return self.groups * self.filters * self.positions

    @property
    def factors_size(self) -> int:
        """The number of values in one record's image and signal together."""
        return self.image_size + self.signal_size


@dataclass(frozen=True)
class ConvFactors:
    """The image and the signal of a batch of B records."""

    #: [B * rows, groups * channels, *geometry.image]
    image: Tensor
    #: [B * rows, groups * filters, *geometry.output]
    signal: Tensor
    shape: ConvShape
    _versions: tuple[int, int] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_versions", self._current_versions())  # the class is frozen

    def _current_versions(self) -> tuple[int, int]:
        """Return torch's counts of the in-place writes to the image and to the signal."""
        return version_of(self.image), version_of(self.signal)

    def check_unchanged(self) -> None:
        """Raise if either tensor has been written to: a norm from before the write would not bound a sum from after."""
        if self._current_versions() != self._versions:
            raise DpgradError(
                f"The input or output gradient of a convolution with weight {self.shape.weight} was modified in place "
                "between backward() and step(). Take the step first, or give the model a clone of the tensor."
            )

    @property
    def records(self) -> int:
        return len(self.image) // self.shape.rows

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that results are computed in."""
        return result_type(self.image, self.signal)

    def new(self, *shape: int) -> Tensor:
        """Return an uninitialised tensor of `self.dtype` on the factors' device."""
        return self.image.new_empty(shape, dtype=self.dtype)

    def by_record(self) -> tuple[Tensor, Tensor]:
        """Return views of the image and the signal, each as [B, rows, all its channels, *spatial]."""
        records_and_rows = (self.records, self.shape.rows)
        return self.image.unflatten(0, records_and_rows), self.signal.unflatten(0, records_and_rows)

    def select(self, records: slice) -> "ConvFactors":
        """Return the factors of the chosen `records`."""
        self.check_unchanged()
        image, signal = self.by_record()
        return ConvFactors(image[records].flatten(0, 1), signal[records].flatten(0, 1), self.shape)

    def chunks(self, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield the batch in chunks of up to `size` records: which records a chunk has, its image and its signal.

        For a chunk of n records, each tensor is [n, all its channels, rows, *spatial] and has `self.dtype`. The rows
        come next to the spatial axes, because a record's gradient sums over both.
        """
        self.check_unchanged()
        image, signal = self.by_record()
        image = image.transpose(1, 2)
        signal = signal.transpose(1, 2)
        dtype = self.dtype
        for start in range(0, self.records, size):
            records = slice(start, start + size)
            yield records, image[records].to(dtype), signal[records].to(dtype)


def result_type(image: Tensor, signal: Tensor) -> torch.dtype:
    """Return float64 if either factor has it, and otherwise float32."""
    return torch.float64 if image.dtype is torch.float64 or signal.dtype is torch.float64 else torch.float32


def chunk_elements(device: torch.device) -> int:
    """Return how many values a route's buffers should hold on `device`."""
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
    """Return the `ConvShape` of a call, after checking that its arguments fit together. All must be hashable.

    `inputs` and `outputs` are the shapes of one row, [channels, *spatial], and `weight` is the shape of the weight.
    """
    inputs, outputs, weight = tuple(inputs), tuple(outputs), tuple(weight)  # A torch.Size reads badly in a message.
    _check_axes(inputs, outputs, weight)
    _check_channels(inputs[0], outputs[0], weight, groups, transposed)
    input_size, output_size, kernel = inputs[1:], outputs[1:], weight[2:]
    if transposed:
        geometry = Geometry.of_transposed(input_size, output_size, kernel, stride, dilation, padding)
    else:
        geometry = Geometry.of(input_size, kernel, stride, dilation, padding)
        if geometry.output != output_size:
            raise InvalidArgumentError(
                f"Input {geometry.image}, kernel {geometry.kernel}, dilation {geometry.dilation}, padding "
                f"{geometry.padding} and stride {geometry.stride} give the output size {geometry.output}, but the "
                f"output gradient has {output_size}. Pass the arguments of the forward call."
            )
    return ConvShape(geometry, groups, channels=weight[1], filters=weight[0] // groups, rows=rows)


def _check_axes(inputs: Sizes, outputs: Sizes, weight: Sizes) -> None:
    weight_axes = len(weight)
    input_axes = len(inputs) + 1  # with the batch axis
    output_axes = len(outputs) + 1
    if weight_axes not in (3, 4, 5) or input_axes != weight_axes or output_axes != weight_axes:
        raise InvalidArgumentError(
            f"A convolution's weight, input and output all have 3, 4 or 5 axes, but these have {weight_axes}, "
            f"{input_axes} and {output_axes}. Pass batches shaped [N, channels, *spatial]."
        )


def _check_channels(in_channels: int, out_channels: int, weight: Sizes, groups: int, transposed: bool) -> None:
    if groups < 1 or weight[0] % groups != 0:
        raise InvalidArgumentError(f"groups must be positive and divide axis 0 of the weight {weight}, not {groups}.")
    signal_channels = weight[0]
    image_channels = weight[1] * groups
    if transposed:
        expected_in, expected_out = signal_channels, image_channels
    else:
        expected_in, expected_out = image_channels, signal_channels
    if in_channels != expected_in or out_channels != expected_out:
        raise InvalidArgumentError(
            f"The weight {weight} with groups={groups} maps {expected_in} channels to {expected_out}, but the input "
            f"has {in_channels} and the output {out_channels}. Channels belong on axis 1."
        )

"""Where a sliding window falls, in 1D, 2D and 3D. Every size in the convolution code is computed here.

The words are the same for any number of spatial axes:

- The *image* is what the windows slide over, and a *pixel* is one position in it.
- A *window* is one placement of the kernel on the image. It gives one position of a convolution's output.
- A *tap* is one position in the kernel, so a 3x3 kernel has 9 taps.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from dpgrad.errors import InvalidArgumentError

#: One integer for each spatial axis.
Sizes = tuple[int, ...]
#: One integer for all spatial axes, or one for each.
PerAxis = int | Sequence[int]
#: As `PerAxis`, or a (before, after) pair for each axis, or "same" or "valid".
Padding = int | str | Sequence[int | Sequence[int]]

_PADDING_FORMS = 'Give an int, one int per axis, one (before, after) pair per axis, "same" or "valid".'


@dataclass(frozen=True)
class Geometry:
    """Windows over a zero-padded image, with one entry for each spatial axis in each field.

    Along each axis, tap t of window w reads the pixel `w * stride + t * dilation - before`.
    """

    #: The size of the image, without its padding.
    image: Sizes
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    #: The number of zeros before the image.
    before: Sizes
    #: The number of zeros after it. Negative where a transposed convolution's output padding exceeds its padding.
    after: Sizes

    @classmethod
    def of(
        cls, image: Sequence[int], kernel: PerAxis, stride: PerAxis = 1, dilation: PerAxis = 1, padding: Padding = 0
    ) -> "Geometry":
        """Return the geometry of a convolution over an image of the size `image`. Raise if no window fits in it."""
        geometry = cls._parse(image, kernel, stride, dilation, padding)
        if min(geometry.output) < 1:
            raise InvalidArgumentError(
                f"No window fits: input {geometry.image}, kernel {geometry.kernel}, dilation {geometry.dilation}, "
                f"padding {geometry.padding} and stride {geometry.stride} give the output size {geometry.output}. "
                "Pad the input, or use a smaller kernel or dilation."
            )
        return geometry

    @classmethod
    def of_transposed(
        cls, inputs: Sizes, outputs: Sizes, kernel: PerAxis, stride: PerAxis, dilation: PerAxis, padding: Padding
    ) -> "Geometry":
        """Return the geometry of a transposed convolution from the spatial size `inputs` to the size `outputs`.

        Its image is its output, on which there is one window for each position of its input. The output padding is
        not an argument, because it follows from the two sizes.
        """
        if isinstance(padding, str):
            raise InvalidArgumentError(f"A transposed convolution has no {padding!r} padding. Give it as integers.")
        plain = cls._parse(outputs, kernel, stride, dilation, padding)
        least_outputs = tuple(
            (windows - 1) * step + span - sum(sides)
            for windows, step, span, sides in zip(inputs, plain.stride, plain.span, plain.padding, strict=True)
        )
        after = []
        for axis in range(plain.ndim):
            output_padding = outputs[axis] - least_outputs[axis]
            if not 0 <= output_padding < max(plain.stride[axis], plain.dilation[axis]):
                raise InvalidArgumentError(
                    f"A transposed convolution with input {inputs}, kernel {plain.kernel}, dilation {plain.dilation}, "
                    f"padding {plain.padding} and stride {plain.stride} gives the output size {least_outputs} plus an "
                    f"output padding below its stride or dilation, not {outputs}. Pass the arguments of the forward "
                    "call."
                )
            after.append(plain.after[axis] - output_padding)
        return replace(plain, after=tuple(after))

    @classmethod
    def _parse(
        cls, image: Sequence[int], kernel: PerAxis, stride: PerAxis, dilation: PerAxis, padding: Padding
    ) -> "Geometry":
        """Check each argument, and expand it to one entry for each axis."""
        ndim = len(image)
        if not 1 <= ndim <= 3:
            raise InvalidArgumentError(f"Windows slide over 1, 2 or 3 spatial axes, but {tuple(image)} has {ndim}.")
        kernel = per_axis("kernel_size", kernel, ndim)
        stride = per_axis("stride", stride, ndim)
        dilation = per_axis("dilation", dilation, ndim)
        if padding == "same":
            pairs = _same_padding(kernel, stride, dilation)
        elif padding == "valid":
            pairs = [(0, 0)] * ndim
        else:
            pairs = _padding_pairs(padding, ndim)
        before, after = zip(*pairs, strict=True)
        return cls(tuple(image), kernel, stride, dilation, before, after)

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.image)

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """The (before, after) pair of each axis."""
        return tuple(zip(self.before, self.after, strict=True))

    @property
    def pattern(self) -> tuple[Sizes, Sizes, Sizes, Sizes]:
        """The fields that decide which pixel a tap reads. They do not depend on the image's size."""
        return self.kernel, self.stride, self.dilation, self.before

    @cached_property
    def span(self) -> Sizes:
        """The extent of a window along each axis, including the gaps that dilation leaves between its taps."""
        return tuple(dilation * (taps - 1) + 1 for taps, dilation in zip(self.kernel, self.dilation, strict=True))

    @cached_property
    def padded(self) -> Sizes:
        """The size of the image with its padding."""
        return tuple(size + sum(sides) for size, sides in zip(self.image, self.padding, strict=True))

    @cached_property
    def output(self) -> Sizes:
        """The number of windows along each axis."""
        axes = zip(self.padded, self.span, self.stride, strict=True)
        return tuple((padded - span) // stride + 1 for padded, span, stride in axes)

    @cached_property
    def even(self) -> bool:
        """Whether padding both sides by `before` gives the same windows. torch's kernels can only pad evenly."""
        evenly_padded = replace(self, after=self.before)
        return self.output == evenly_padded.output

    @cached_property
    def taps(self) -> int:
        """The number of taps in the kernel, over all axes."""
        return prod(self.kernel)

    @cached_property
    def windows(self) -> int:
        """The number of windows, over all axes."""
        return prod(self.output)

    @cached_property
    def pixels(self) -> int:
        """The number of pixels in the image, over all axes and without its padding."""
        return prod(self.image)

    def reach(self, axis: int, tap: int) -> tuple[range, range]:
        """Return the windows along `axis` in which `tap` falls inside the image, and the pixel that it reads in each.

        In all other windows, the tap falls in the padding. If it always does, both ranges are empty.
        """
        stride = self.stride[axis]
        # In window w, the tap reads the pixel `w * stride + offset`.
        offset = tap * self.dilation[axis] - self.before[axis]
        last_pixel = self.image[axis] - 1
        first_window = max(0, ceil_div(-offset, stride))
        last_window = min(self.output[axis] - 1, (last_pixel - offset) // stride)
        stop = max(first_window, last_window + 1)
        windows = range(first_window, stop)
        pixels = range(first_window * stride + offset, stop * stride + offset, stride)
        return windows, pixels


def ceil_div(total: int, part: int) -> int:
    """Return `total / part`, rounded up."""
    return -(-total // part)


def per_axis(name: str, value: PerAxis, ndim: int) -> Sizes:
    """Return `value` as `ndim` positive integers. `name` is what an error calls the argument."""
    sizes = tuple(_integer(name, entry, value) for entry in _entries(name, value, ndim))
    if min(sizes) < 1:
        raise InvalidArgumentError(f"{name} must be positive on every axis, not {value!r}.")
    return sizes


def _same_padding(kernel: Sizes, stride: Sizes, dilation: Sizes) -> list[tuple[int, int]]:
    """Return the (before, after) pairs that keep the image's size. As in torch, an odd zero goes after the image."""
    if max(stride) > 1:
        raise InvalidArgumentError(f'padding="same" needs stride 1, not {stride}. Give it as integers.')
    pairs = []
    for taps, spacing in zip(kernel, dilation, strict=True):
        zeros = spacing * (taps - 1)
        before = zeros // 2
        pairs.append((before, zeros - before))
    return pairs


def _padding_pairs(padding: Padding, ndim: int) -> list[tuple[int, int]]:
    """Return a (before, after) pair for each axis, from `padding` that is given in numbers."""
    if isinstance(padding, str):
        raise InvalidArgumentError(f"padding={padding!r} is unknown. {_PADDING_FORMS}")
    pairs = []
    for entry in _entries("padding", padding, ndim):
        given_sides = entry if isinstance(entry, Sequence) else (entry, entry)
        sides = [_integer("padding", side, padding) for side in given_sides]
        if len(sides) != 2 or min(sides) < 0:
            raise InvalidArgumentError(f"padding={padding!r} is negative or not made of pairs. {_PADDING_FORMS}")
        before, after = sides
        pairs.append((before, after))
    return pairs


def _entries(name: str, value: Any, ndim: int) -> list[Any]:
    """Return one entry of `value` for each axis. A single entry, bare or in a sequence, applies to all axes."""
    entries = list(value) if isinstance(value, Sequence) else [value]
    if len(entries) == 1:
        return entries * ndim
    if len(entries) != ndim:
        axes = "axis" if ndim == 1 else "axes"
        raise InvalidArgumentError(
            f"{name}={value!r} has {len(entries)} entries, but the input has {ndim} spatial {axes}. "
            "Give one value, or one per axis."
        )
    return entries


def _integer(name: str, entry: Any, argument: Any) -> int:
    """Return `entry` as an int. An error shows the whole `argument` that it is part of."""
    try:
        return operator.index(entry)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be made of integers, not {argument!r}.") from None

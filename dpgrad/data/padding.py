"""Padding ragged signals, images, volumes and token lists, so that they stack into a batch."""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.data.row_fields import common_keys, describe, is_numeric, is_text, keys_of, with_structure_of
from dpgrad.errors import InvalidArgumentError

PerAxis = int | Sequence[int | None] | None

# In a `shape`, this stands for the largest size in the batch.
_LARGEST = -1


def pad_batch(
    samples: Iterable[Any],
    axes: int | Sequence[int] | None = None,
    shape: PerAxis = None,
    align: PerAxis = None,
    fill_value: float = 0,
) -> list[Tensor]:
    """Return a copy of each sample, padded at the end of its axes. Nothing is cropped.

    Padding to the batch's largest makes a record's input depend on the other records, which breaks the privacy
    guarantee unless the model masks the padding. A fixed `shape` does not.

    >>> [tuple(x.shape) for x in pad_batch([torch.ones(4, 5), torch.ones(5, 11)], axes=[1], align=[3])]
    [(4, 12), (5, 12)]

    Args:
        samples: Tensors, NumPy arrays or lists of numbers, all with the same number of axes.
        axes: The axes to pad, counted within one sample. Negative values count from the end. By default, all of them.
        shape: A minimum size for each padded axis, or one size for all. -1 or None means the largest in the batch.
        align: Each padded size is then rounded up to a multiple of this. Give one value for each padded axis, or one
            for all. 1 or None means no rounding.
        fill_value: What the padding is filled with. It must be a value of the sample's dtype.

    Returns:
        A new tensor for each sample, with that sample's dtype and device.

    Raises:
        InvalidArgumentError: If an argument is not valid or does not fit the samples, if a sample cannot be made a
            tensor, or if the samples differ in their number of axes.
    """
    rule = _Rule.parse(axes, shape, align)
    tensors = [_as_tensor(sample, f"sample {index}") for index, sample in enumerate(samples)]
    if not tensors:
        return []
    _check_ranks(tensors, "the batch")
    if not rule.fits(tensors[0].ndim):
        raise InvalidArgumentError(
            f"{rule} does not fit samples with {tensors[0].ndim} axes. "
            "Count axes within one sample, and give shape and align one value for each padded axis."
        )
    padded = []
    for tensor, size in zip(tensors, rule.sizes(tensors), strict=True):
        padded.append(_filled(size, tensor, tensor.dtype, fill_value))
    for source, target in zip(tensors, padded, strict=True):
        _copy_to_corner(source, target)
    return padded


class PadCollate:
    """A `collate_fn` that pads as `pad_batch` does and then stacks, keeping the structure of a row.

    Padding to the batch's largest breaks the privacy guarantee unless the model masks it. A fixed `shape` does not.

    Args:
        axes: The axes to pad, counted within one record's array. Negative values count from the end. By default, all.
        shape: The size of each padded axis, or one size for all. -1 or None means the largest in the batch. A batch is
            never grown to match a record that exceeds a fixed size.
        align: Each padded size is then rounded up to a multiple of this. Give one value for each padded axis, or one
            for all. 1 or None means no rounding.
        fill_value: What the padding is filled with, or a mapping from a row's keys or positions to such values. Fields
            that the mapping leaves out get 0.
        fields: The keys or positions of a row to pad. The others are only stacked. By default, every array that has
            the `axes` is padded.
        return_lengths: Whether each padded field becomes a pair `(padded, lengths)`. `lengths` holds the sizes before
            padding: [B] for one padded axis, and [B, number of axes] for several.

    Raises:
        InvalidArgumentError: If `axes`, `shape` or `align` is not valid, or they differ in length.
    """

    def __init__(
        self,
        axes: int | Sequence[int] | None = None,
        shape: PerAxis = None,
        align: PerAxis = None,
        fill_value: float | Mapping[Any, float] = 0,
        *,
        fields: Iterable[Hashable] | None = None,
        return_lengths: bool = False,
    ) -> None:
        self._rule = _Rule.parse(axes, shape, align)
        self._fill_values = dict(fill_value) if isinstance(fill_value, Mapping) else {}
        self._default_fill = 0 if isinstance(fill_value, Mapping) else fill_value
        self._fields: list[Hashable] | None = None
        if fields is not None:
            self._fields = [fields] if isinstance(fields, str | int) else list(fields)
        self._return_lengths = return_lengths

    def __call__(self, rows: Iterable[Any]) -> Any:
        """Pad and stack `rows`.

        Args:
            rows: The records of one batch. Each is an array, a number, or a dict, tuple or list of such fields.

        Returns:
            A batch with the structure of a row. No rows give one empty tensor, or two with `return_lengths`.

        Raises:
            InvalidArgumentError: If the arguments do not fit the rows, or the rows differ in structure, or in shape
                after padding.
        """
        rows = list(rows)
        if not rows:
            if self._return_lengths:
                return torch.empty(0), torch.empty(0, dtype=torch.int64)
            return torch.empty(0)
        self._check_fields_exist(rows[0])
        padded_fields: set[Hashable] = set()
        batch = self._collate(rows, (), padded_fields)
        self._check_padding_was_applied(padded_fields)
        return batch

    def _check_fields_exist(self, row: Any) -> None:
        """Refuse a key in `fields` or `fill_value` that `row` does not have."""
        known = keys_of(row) or []
        named = [*(self._fields or []), *self._fill_values]
        for field in named:
            if field not in known:
                raise InvalidArgumentError(
                    f"PadCollate was given the field {field!r}, but a row's fields are {known}. "
                    "Name fields by key in a dict, and by position in a tuple."
                )

    def _check_padding_was_applied(self, padded_fields: set[Hashable]) -> None:
        """Refuse `fields`, `axes`, `shape` or `align` that were given, but matched no array."""
        missed = [field for field in self._fields or [] if field not in padded_fields]
        rule_was_given = self._rule != _Rule(axes=None, shape=(), align=())
        if missed or (rule_was_given and not padded_fields):
            path = (missed[0],) if missed else ()
            raise InvalidArgumentError(
                f"{self._rule} fits no array in {describe(path)}. "
                "Count axes within one record, and give shape and align one value for each padded axis."
            )

    def _collate(self, values: list[Any], path: tuple[Any, ...], padded_fields: set[Hashable]) -> Any:
        """Collate the `values` that the rows have at `path`, and add the fields that get padded to `padded_fields`."""
        where = describe(path)
        keys = common_keys(values, where)
        if keys is not None:
            columns = []
            for key in keys:
                column = [value[key] for value in values]
                columns.append(self._collate(column, (*path, key), padded_fields))
            return with_structure_of(values[0], keys, columns)
        # An empty list counts as numeric, but beside lists of strings it is text.
        if not any(is_numeric(value) for value in values) or any(is_text(value) for value in values):
            return values
        if all(isinstance(value, int | float) for value in values):
            # Through NumPy, Python floats become float64, as in torch's default collate.
            return _as_tensor(np.array(values), where)

        tensors = [_as_tensor(value, where) for value in values]
        _check_ranks(tensors, where)
        field = path[0] if path else None
        if self._pads(field, tensors[0].ndim):
            padded_fields.add(field)
            fill_value = self._fill_values.get(field, self._default_fill)
            return self._pad_and_stack(tensors, fill_value, where)
        _common_size([list(tensor.shape) for tensor in tensors], where, "Cover it with `axes` and `fields`.")
        return torch.stack(tensors)

    def _pads(self, field: Hashable, rank: int) -> bool:
        """Return whether an array with `rank` axes gets padded, if it is in this `field` of a row."""
        if rank == 0 or not self._rule.fits(rank):
            return False
        return self._fields is None or field in self._fields

    def _pad_and_stack(self, tensors: list[Tensor], fill_value: float, where: str) -> Tensor | tuple[Tensor, Tensor]:
        # Growing the others to match an oversized record would undo the independence that a fixed shape promises.
        size = _common_size(
            self._rule.sizes(tensors),
            f"{where}, after padding with {self._rule},",
            "List every ragged axis in `axes`, and raise `shape` to the largest record or crop in the dataset.",
        )
        # An empty list has no dtype of its own, and must not turn its neighbours' token ids into floats.
        dtypes = [tensor.dtype for tensor in tensors if tensor.numel()]
        dtype = reduce(torch.promote_types, dtypes) if dtypes else tensors[0].dtype
        batch = _filled([len(tensors), *size], tensors[0], dtype, fill_value)
        for index, tensor in enumerate(tensors):
            _copy_to_corner(tensor, batch[index])
        if not self._return_lengths:
            return batch
        axes = self._rule.padded_axes(tensors[0].ndim)
        original_sizes = [[tensor.shape[axis] for axis in axes] for tensor in tensors]
        lengths = torch.tensor(original_sizes, dtype=torch.int64, device="cpu")
        return batch, lengths.squeeze(1)


@dataclass(frozen=True)
class _Rule:
    """Checked `axes`, `shape` and `align`. A pickled `PadCollate` holds one, so its name and fields must stay."""

    #: None stands for all axes.
    axes: tuple[int, ...] | None
    #: These two are empty if they were not given. A single value stands for every padded axis.
    shape: tuple[int, ...]
    align: tuple[int, ...]

    @classmethod
    def parse(cls, axes: int | Sequence[int] | None, shape: PerAxis, align: PerAxis) -> "_Rule":
        """Return the rule for a user's arguments, or refuse them."""
        rule = cls(
            axes=None if axes is None else _integers("axes", axes, default=None),
            shape=_integers("shape", shape, default=_LARGEST),
            align=_integers("align", align, default=1),
        )
        if any(size < _LARGEST for size in rule.shape):
            raise InvalidArgumentError(f"shape={shape} has a negative size. Use -1 or None for the batch's largest.")
        if any(step < 1 for step in rule.align):
            raise InvalidArgumentError(f"align={align} must be positive. Use 1 or None for no rounding.")
        axis_counts = {len(values) for values in (rule.shape, rule.align) if len(values) > 1}
        if rule.axes is not None:
            axis_counts.add(len(rule.axes))
        if len(axis_counts) > 1:
            raise InvalidArgumentError(f"{rule} differ in length. Give one value, or one for each padded axis.")
        return rule

    def __str__(self) -> str:
        axes = None if self.axes is None else list(self.axes)
        return f"axes={axes}, shape={list(self.shape) or None}, align={list(self.align) or None}"

    def fits(self, rank: int) -> bool:
        """Return whether the rule can be applied to a tensor with `rank` axes."""
        if self.axes is None:
            return all(len(values) in (0, 1, rank) for values in (self.shape, self.align))
        return all(-rank <= axis < rank for axis in self.axes)

    def padded_axes(self, rank: int) -> list[int]:
        """Return the axes to pad in a tensor with `rank` axes, counted from the start."""
        axes = list(range(rank)) if self.axes is None else [axis % rank for axis in self.axes]
        if len(set(axes)) < len(axes):
            raise InvalidArgumentError(f"{self} names the same axis twice. List each axis once.")
        return axes

    def sizes(self, tensors: list[Tensor]) -> list[list[int]]:
        """Return each tensor's shape after padding."""
        sizes = [list(tensor.shape) for tensor in tensors]
        for index, axis in enumerate(self.padded_axes(tensors[0].ndim)):
            minimum = _value_for_axis(self.shape, index, default=_LARGEST)
            step = _value_for_axis(self.align, index, default=1)
            if minimum == _LARGEST:
                minimum = max(size[axis] for size in sizes)
            for size in sizes:
                size[axis] = _round_up(max(size[axis], minimum), step)
        return sizes


def _value_for_axis(values: tuple[int, ...], index: int, default: int) -> int:
    """Return what a `shape` or an `align` says about the padded axis number `index`."""
    if not values:
        return default
    return values[0] if len(values) == 1 else values[index]


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def _integers(name: str, values: Any, default: int | None) -> tuple[int, ...]:
    """Return the argument `name` as a tuple of integers. An item that is None becomes `default`, if there is one."""
    if values is None:
        return ()
    try:
        items: list[Any] = list(values) if isinstance(values, Iterable) else [values]
        items = [default if item is None else item for item in items]
        return tuple(operator.index(item) for item in items)
    except TypeError:
        raise InvalidArgumentError(f"{name}={values!r} is not valid. Give an integer or a list of integers.") from None


def _as_tensor(value: Any, where: str) -> Tensor:
    if isinstance(value, np.ndarray):
        # torch cannot view arrays that are flipped, read-only or of foreign byte order.
        value = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"Cannot make a tensor of {where} ({error}). Use a tensor, a NumPy array or regular lists of numbers."
        ) from None


def _check_ranks(tensors: list[Tensor], where: str) -> None:
    for tensor in tensors:
        if tensor.ndim != tensors[0].ndim:
            raise InvalidArgumentError(
                f"Records differ in the number of axes in {where}: shapes {list(tensors[0].shape)} and "
                f"{list(tensor.shape)}. Padding cannot add an axis, so reshape them in the dataset."
            )


def _common_size(sizes: list[list[int]], where: str, remedy: str) -> list[int]:
    """Return the one shape in `sizes`, or refuse to stack them if they differ."""
    for size in sizes:
        if size != sizes[0]:
            raise InvalidArgumentError(f"Cannot stack {where} with shapes {sizes[0]} and {size}. {remedy}")
    return sizes[0]


def _filled(size: list[int], sample: Tensor, dtype: torch.dtype, fill_value: float) -> Tensor:
    """Return a tensor full of `fill_value` on the device of `sample`, or refuse a value that `dtype` cannot hold."""
    try:
        filled = sample.new_full(size, fill_value, dtype=dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return filled
        # For integers, torch would silently round 0.5 to 0, and wrap -100 to 156.
        stored_value = torch.full((), fill_value, dtype=dtype).item()
        if stored_value == fill_value:
            return filled
    except (TypeError, OverflowError):
        pass
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
    raise InvalidArgumentError(f"fill_value={fill_value!r} is not a {dtype} value. Choose one that is, or convert.")


def _copy_to_corner(source: Tensor, target: Tensor) -> None:
    """Copy `source` to the start of every axis of `target`."""
    corner = tuple(slice(size) for size in source.shape)
    target[corner] = source

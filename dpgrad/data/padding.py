"""Pad ragged signals, images and volumes so that they stack into a batch."""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.errors import InvalidArgumentError

PerAxis = int | Sequence[int | None] | None


def pad_batch(
    samples: Iterable[Any],
    axes: int | Sequence[int] | None = None,
    shape: PerAxis = None,
    align: PerAxis = None,
    fill_value: float = 0,
) -> list[Tensor]:
    """Return a copy of each sample, padded at the end of `axes` (by default all of them). Nothing is cropped.

    `shape` is a minimum size for each axis, where -1 or None means the largest in the batch. Sizes are then rounded
    up to a multiple of `align`. A single value stands for every axis.

    >>> [tuple(x.shape) for x in pad_batch([torch.ones(4, 5), torch.ones(5, 11)], axes=[1], align=[3])]
    [(4, 12), (5, 12)]

    Padding to the batch's largest makes a record's input depend on the other records, which breaks the privacy
    guarantee unless the model masks the padding. A fixed `shape` does not.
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
    padded = [_filled(size, x, x.dtype, fill_value) for x, size in zip(tensors, rule.sizes(tensors), strict=True)]
    for source, target in zip(tensors, padded, strict=True):
        _copy_to_corner(source, target)
    return padded


class PadCollate:
    """A `collate_fn` that pads as `pad_batch` does and then stacks, keeping the structure of a row.

    `fields` lists the keys or positions of a row to pad; by default, every array that has the `axes`. `fill_value`
    may map fields to values. With `return_lengths`, a padded field becomes a pair `(padded, lengths)`, where
    `lengths` holds the sizes before padding: [B] for one padded axis, and [B, axes] for several.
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
        """Collate `rows`. An empty list has no structure to keep, so it gives one empty tensor."""
        rows = list(rows)
        if not rows:
            return (torch.empty(0), torch.empty(0, dtype=torch.int64)) if self._return_lengths else torch.empty(0)
        known = _keys(rows[0]) or []
        for field in [*(self._fields or []), *self._fill_values]:
            if field not in known:
                raise InvalidArgumentError(
                    f"PadCollate was given the field {field!r}, but a row's fields are {known}. "
                    "Name fields by key in a dict, and by position in a tuple."
                )
        padded: set[Hashable] = set()
        batch = self._collate(rows, (), padded)
        missed = [field for field in self._fields or [] if field not in padded]
        if missed or (not padded and self._rule != _Rule(None, (), ())):
            raise InvalidArgumentError(
                f"{self._rule} fits no array in {_describe(tuple(missed[:1]))}. "
                "Count axes within one record, and give shape and align one value for each padded axis."
            )
        return batch

    def _collate(self, values: list[Any], path: tuple[Any, ...], padded: set[Hashable]) -> Any:
        first, where = values[0], _describe(path)
        keys = _keys(first)
        for value in values:
            if set(_keys(value) or ()) != set(keys or ()):
                raise InvalidArgumentError(
                    f"Records differ in the fields of {where}: {keys} and {_keys(value)}. "
                    "Give every record the same structure."
                )
        if keys is not None:
            columns = [self._collate([value[key] for value in values], (*path, key), padded) for key in keys]
            if isinstance(first, Mapping):
                return dict(zip(keys, columns, strict=True))
            if hasattr(first, "_fields"):
                return type(first)(*columns)
            return columns if isinstance(first, list) else tuple(columns)
        if not any(_is_numeric(value) for value in values) or any(_is_text(value) for value in values):
            return values
        if all(isinstance(value, int | float) for value in values):
            return _as_tensor(np.array(values), where)

        tensors = [_as_tensor(value, where) for value in values]
        _check_ranks(tensors, where)
        field = path[0] if path else None
        if tensors[0].ndim and self._rule.fits(tensors[0].ndim) and (self._fields is None or field in self._fields):
            padded.add(field)
            return self._pad_and_stack(tensors, self._fill_values.get(field, self._default_fill), where)
        _common_size([list(x.shape) for x in tensors], where, "Cover it with `axes` and `fields`.")
        return torch.stack(tensors)

    def _pad_and_stack(self, tensors: list[Tensor], fill_value: float, where: str) -> Tensor | tuple[Tensor, Tensor]:
        # Growing the others to match an oversized record would undo the independence that a fixed shape promises.
        size = _common_size(
            self._rule.sizes(tensors),
            f"{where}, after padding with {self._rule},",
            "List every ragged axis in `axes`, and raise `shape` to the largest record or crop in the dataset.",
        )
        # An empty list has no dtype of its own, and must not turn its neighbours' token ids into floats.
        dtype = reduce(torch.promote_types, [x.dtype for x in tensors if x.numel()] or [tensors[0].dtype])
        batch = _filled([len(tensors), *size], tensors[0], dtype, fill_value)
        for index, tensor in enumerate(tensors):
            _copy_to_corner(tensor, batch[index])
        if not self._return_lengths:
            return batch
        axes = self._rule.padded_axes(tensors[0].ndim)
        lengths = torch.tensor([[x.shape[axis] for axis in axes] for x in tensors], dtype=torch.int64, device="cpu")
        return batch, lengths.squeeze(1)


@dataclass(frozen=True)
class _Rule:
    """Checked `axes`, `shape` and `align`. The last two are empty when not given."""

    axes: tuple[int, ...] | None
    shape: tuple[int, ...]
    align: tuple[int, ...]

    @classmethod
    def parse(cls, axes: int | Sequence[int] | None, shape: PerAxis, align: PerAxis) -> "_Rule":
        rule = cls(
            None if axes is None else _integers("axes", axes, None),
            _integers("shape", shape, -1),
            _integers("align", align, 1),
        )
        if any(size < -1 for size in rule.shape):
            raise InvalidArgumentError(f"shape={shape} has a negative size. Use -1 or None for the batch's largest.")
        if any(step < 1 for step in rule.align):
            raise InvalidArgumentError(f"align={align} must be positive. Use 1 or None for no rounding.")
        counts = {len(values) for values in (rule.shape, rule.align) if len(values) > 1}
        if len(counts | (set() if rule.axes is None else {len(rule.axes)})) > 1:
            raise InvalidArgumentError(f"{rule} differ in length. Give one value, or one for each padded axis.")
        return rule

    def __str__(self) -> str:
        axes = None if self.axes is None else list(self.axes)
        return f"axes={axes}, shape={list(self.shape) or None}, align={list(self.align) or None}"

    def fits(self, rank: int) -> bool:
        if self.axes is None:
            return all(len(values) in (0, 1, rank) for values in (self.shape, self.align))
        return all(-rank <= axis < rank for axis in self.axes)

    def padded_axes(self, rank: int) -> list[int]:
        axes = list(range(rank)) if self.axes is None else [axis % rank for axis in self.axes]
        if len(set(axes)) < len(axes):
            raise InvalidArgumentError(f"{self} names the same axis twice. List each axis once.")
        return axes

    def sizes(self, tensors: list[Tensor]) -> list[list[int]]:
        """Return each tensor's shape after padding."""
        sizes = [list(tensor.shape) for tensor in tensors]
        for index, axis in enumerate(self.padded_axes(tensors[0].ndim)):
            minimum = self.shape[index % len(self.shape)] if self.shape else -1
            step = self.align[index % len(self.align)] if self.align else 1
            if minimum == -1:
                minimum = max(size[axis] for size in sizes)
            for size in sizes:
                size[axis] = -(-max(size[axis], minimum) // step) * step
        return sizes


def _integers(name: str, values: Any, default: int | None) -> tuple[int, ...]:
    if values is None:
        return ()
    try:
        items: list[Any] = list(values) if isinstance(values, Iterable) else [values]
        return tuple(operator.index(default if item is None else item) for item in items)  # type: ignore[arg-type]
    except TypeError:
        raise InvalidArgumentError(f"{name}={values!r} is not valid. Give an integer or a list of integers.") from None


def _is_numeric(value: Any) -> bool:
    """Whether `value` is a number, an array of numbers, or nested lists of numbers."""
    if isinstance(value, list):
        return not value or (isinstance(value[0], Number | np.bool_ | list) and _is_numeric(value[0]))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | Number)


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str | bytes) for item in value)


def _keys(value: Any) -> list[Any] | None:
    """Return the keys or positions of a container of fields, or None if `value` is a single field."""
    if isinstance(value, Mapping):
        return list(value)
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_numeric(value) and not _is_text(value)):
        return list(range(len(value)))
    return None


def _describe(path: tuple[Any, ...]) -> str:
    return "row" + "".join(f"[{key!r}]" for key in path) if path else "the row"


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
    for size in sizes:
        if size != sizes[0]:
            raise InvalidArgumentError(f"Cannot stack {where} with shapes {sizes[0]} and {size}. {remedy}")
    return sizes[0]


def _filled(size: list[int], like: Tensor, dtype: torch.dtype, fill_value: float) -> Tensor:
    try:
        filled = like.new_full(size, fill_value, dtype=dtype)
        # torch would round 0.5 to 0 and wrap -100 to 156 without a word.
        if dtype.is_floating_point or dtype.is_complex or torch.full((), fill_value, dtype=dtype).item() == fill_value:
            return filled
    except (TypeError, OverflowError):
        pass
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
    raise InvalidArgumentError(f"fill_value={fill_value!r} is not a {dtype} value. Choose one that is, or convert.")


def _copy_to_corner(source: Tensor, target: Tensor) -> None:
    target[tuple(slice(size) for size in source.shape)] = source

"""The empty list of tensors that the training loop gets in an empty draw.

`torch.stack` and `torch.cat` refuse an ordinary empty list. They accept this one, and return a tensor with no records.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.traced_tensors import watch
from dpgrad.tracing.storage import set_tag
from dpgrad.tracing.tags import Batch, leading_rows


class NoTensors:
    """Acts as the empty list or tuple `empty`, and knows that each record's tensor would be like `item`.

    It cannot be a subclass of list, because torch refuses to stack an empty one before it looks for an override.
    """

    def __new__(cls, empty: Iterable[Any], item: Tensor | None = None, batch: Batch | None = None) -> Any:
        # Code that moves a batch to a device often rebuilds each list with `type(items)(moved)`.
        if item is None:
            return list(empty)
        return super().__new__(cls)

    def __init__(self, empty: Any, item: Tensor, batch: Batch) -> None:
        self._empty = empty
        self._batch = batch
        #: Zeros with the shape and dtype of `item`. They take the memory of one number.
        self.item_template = item.new_zeros(()).expand(item.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """Make `isinstance` take this for a list or a tuple."""
        return type(self._empty)

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getitem__(self, index: Any) -> Any:
        return self._empty[index]

    def __eq__(self, other: object) -> bool:
        return self._empty == other

    def __add__(self, other: Any) -> Any:
        return self._empty + other

    def __radd__(self, other: Any) -> Any:
        return other + self._empty

    def __repr__(self) -> str:
        return repr(self._empty)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self._empty), ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._empty, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        """Return what `func` would give for a list of no tensors, judging by its results for one and for two."""
        if not args or type(args[0]) is not cls:
            return NotImplemented
        empty_list, *other_args = args
        kwargs = kwargs or {}
        template = empty_list.item_template
        with disable_torch_function():
            of_one = func([template], *other_args, **kwargs)
            of_two = func([template, template], *other_args, **kwargs)
            # An axis that grows with the number of tensors is empty when there are none.
            shape = [size if size == other else 0 for size, other in zip(of_one.shape, of_two.shape, strict=True)]
            result = of_one.new_zeros(shape)
            set_tag(result, leading_rows(empty_list._batch))
            return watch(result)

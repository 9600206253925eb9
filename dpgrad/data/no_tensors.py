"""An empty draw's list of tensors, which `torch.stack` and `torch.cat` accept although it is empty."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.traced_tensors import watch
from dpgrad.tracing.storage import set_tag
from dpgrad.tracing.tags import Batch, leading_rows


class NoTensors:
    """Acts as the empty list or tuple `empty`, and knows the shape that each record's tensor would have.

    torch refuses to stack a real empty list, or a subclass of one, before any override is asked.
    """

    def __new__(cls, empty: Iterable[Any], like: Tensor | None = None, batch: Batch | None = None) -> Any:
        # Code that moves a batch to a device often rebuilds each list with `type(items)(moved)`.
        return list(empty) if like is None else super().__new__(cls)

    def __init__(self, empty: Any, like: Tensor, batch: Batch) -> None:
        self._empty, self._batch = empty, batch
        self._like = like.new_zeros(()).expand(like.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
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
        if not args or type(args[0]) is not cls:
            return NotImplemented
        own, options = args[0], kwargs or {}
        with disable_torch_function():
            one, two = (func([own._like] * count, *args[1:], **options) for count in (1, 2))
            sizes = [size if size == other else 0 for size, other in zip(one.shape, two.shape, strict=True)]
            nothing = one.new_zeros(sizes)
            set_tag(nothing, leading_rows(own._batch))
            return watch(nothing)

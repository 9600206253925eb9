"""The `*_copy` operators, such as `transpose_copy`, each of which returns a copy of what its view would.

A view shares its storage's tag, so it needs no rule. These operators are therefore run as that view and a copy.
"""

from typing import Any

import torch
from torch import Tensor

_VIEWS = """
    as_strided diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind unfold
    unsqueeze view view_as_complex view_as_real
"""
#: By the name of each such operator, its view.
COPIED_VIEWS: dict[str, Any] = {f"{name}_copy": getattr(torch.ops.aten, name) for name in _VIEWS.split()}


def copy_of_view(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | list[Tensor]:
    """Return what the operator `name` does for these arguments."""
    if name == "view_copy":
        source, *options = args
        args = (source.contiguous(), *options)  # Unlike its view, it takes any strides.
    viewed = COPIED_VIEWS[name](*args, **kwargs)
    if isinstance(viewed, Tensor):
        return viewed.clone(memory_format=torch.contiguous_format)
    return [view.clone(memory_format=torch.contiguous_format) for view in viewed]

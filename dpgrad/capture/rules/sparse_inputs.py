"""Products of a weight with a sparse tensor of the records, such as a bag of words.

The gradient samplers need dense factors, so the records' tensor is made dense first.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.containers import substitute, tensors_in
from dpgrad.tracing.storage import is_sparse, tag_of
from dpgrad.tracing.tags import Rows

# For each product that needs a sparse operand, the one that takes a dense one.
_DENSE_FORMS = {torch.sparse.mm: torch.mm, torch.sparse.addmm: torch.addmm, torch.spmm: torch.mm}
#: The products that can take a sparse operand.
SPARSE_PRODUCTS = frozenset(
    {*_DENSE_FORMS, F.linear, torch.mm, torch.matmul, torch.addmm, Tensor.mm, Tensor.matmul, Tensor.__matmul__}
)


def as_dense_product(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """Return the function and the arguments with which one of `SPARSE_PRODUCTS` gets no sparse tensor that has rows."""
    if not any(map(_is_sparse_with_rows, tensors_in(args))):
        return func, args
    reduces_otherwise = func is torch.sparse.mm and (len(args) > 2 or "reduce" in kwargs)
    if reduces_otherwise:
        return func, args
    dense_args = substitute(lambda tensor: tensor.to_dense() if _is_sparse_with_rows(tensor) else tensor, args)
    return _DENSE_FORMS.get(func, func), dense_args


def _is_sparse_with_rows(tensor: Tensor) -> bool:
    return is_sparse(tensor) and isinstance(tag_of(tensor), Rows)

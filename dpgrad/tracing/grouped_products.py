"""The rule for a grouped matrix product, with which a mixture of experts runs all its experts in one call.

The call multiplies an [S, N] input by an [E, N, M] weight. E *offsets* cut the S rows into consecutive groups, and the
rows of group e are multiplied by `weight[e]`. So a row's result depends on other records only through its group.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dpgrad._base.torch_private import GROUPED_MM
from dpgrad.tracing.known_values import values_on_host
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.remedies import ONE_BY_ONE
from dpgrad.tracing.row_matching import UNKNOWN, input_tag
from dpgrad.tracing.sorts import sorts_of
from dpgrad.tracing.tags import Mixed, Rows, Tag

#: By operator, the names of its input and its weight. transformers calls its own where it cannot use torch's.
GROUPED_PRODUCTS = {
    GROUPED_MM: ("self", "mat2"),
    "transformers::grouped_mm_fallback": ("input", "weight"),
}


class GroupedProduct(NamedTuple):
    """The operands of a grouped product."""

    x: Tensor
    weight: Tensor
    offsets: Tensor

    def groups(self) -> Tensor:
        """Return the group of each row, on the host. A row after the last offset is in none, and gets E."""
        ends = values_on_host(self.offsets).long().contiguous()
        return torch.searchsorted(ends, torch.arange(len(self.x), device="cpu"), right=True)


def grouped_product(name: str, arguments: dict[str, object]) -> GroupedProduct | None:
    """Return the operands of the operator `name`, or None unless it cuts its input's rows into groups."""
    x, weight = (arguments[argument] for argument in GROUPED_PRODUCTS[name])
    offsets = arguments.get("offs")
    if not isinstance(x, Tensor) or not isinstance(weight, Tensor) or not isinstance(offsets, Tensor):
        return None
    if x.ndim != 2 or weight.ndim != 3 or arguments.get("bias") is not None:
        return None
    return GroupedProduct(x, weight, offsets)


def grouped_rows(call: Operation, inputs: list[Input], where: Callable[[], str]) -> Tag:
    """Return the rows of a grouped product, if each row is in the group that a key from its own record names."""
    product = grouped_product(call.operator.name, call.values)
    if product is None or input_tag(inputs, product.weight) is not None:
        return UNKNOWN
    rows = input_tag(inputs, product.x)
    if isinstance(rows, Mixed):
        return rows
    if not isinstance(rows, Rows) or rows.axis not in (0, None):
        return UNKNOWN

    groups = product.groups()
    # With falling offsets, groups would overlap. Rows after the last offset keep what their memory held before.
    ends = values_on_host(product.offsets)
    has_each_row_once = bool((ends.diff() >= 0).all()) and int(ends[-1]) == len(groups)
    owners = rows.row_owners(len(groups))
    for sort in sorts_of(rows.batch, len(groups)) if has_each_row_once else ():
        if torch.equal(sort.owners, owners) and bool((sort.keys == groups).all()):
            return rows._replace(guess=False).doubted(sort.doubt)
    return Mixed(
        f"`{call.operator.name}` in {where()} does not give every row to the expert by which it was sorted, so a "
        "row's expert may depend on the other records, as it does if experts have a capacity",
        remedy=ONE_BY_ONE,
    )

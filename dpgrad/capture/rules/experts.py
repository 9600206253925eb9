"""Grouped matrix products whose weight is a source, as in a mixture of experts.

The tracer decides whether such a call keeps records apart (`tracing/grouped_products.py`). This takes its gradients.
"""

from functools import cache
from typing import Any

from torch import Tensor

from dpgrad._base.torch_private import GROUPED_MM, grouped_mm
from dpgrad.capture.autograd_graph import transposes_leaf
from dpgrad.capture.call import CapturedCall, rows_or_record_of
from dpgrad.capture.rules.lone_records import takes_ordinary_gradient
from dpgrad.capture.second_order import LINEAR
from dpgrad.capture.sources import Source
from dpgrad.capture.taps import tap
from dpgrad.grad_samplers.experts import ExpertGrads, Routing
from dpgrad.grad_samplers.sample_grads import SampleGrads
from dpgrad.tracing.grouped_products import GROUPED_PRODUCTS, GroupedProduct, grouped_product
from dpgrad.tracing.scope import current
from dpgrad.tracing.tracer import untraced


@cache
def grouped_operator(func: Any) -> str | None:
    """Return the name in `GROUPED_PRODUCTS` of the operator that the torch function `func` stands for, if any."""
    if func is grouped_mm:
        return GROUPED_MM
    # Another library's operator is known by its name, since it may not exist yet when dpgrad is imported.
    name = str(func).removesuffix(".default").removeprefix("aten.").replace(".", "::")
    return name if name in GROUPED_PRODUCTS else None


def _operands(call: CapturedCall, name: str) -> GroupedProduct | None:
    names = (*GROUPED_PRODUCTS[name], "offs", "bias")
    arguments = dict(zip(names, call.args, strict=False), **call.kwargs)
    if "input" in arguments:  # A torch function's name for `self`.
        arguments[names[0]] = arguments["input"]
    return grouped_product(name, arguments)


def _as_stored(weight: Source) -> tuple[Source, bool]:
    """Return the source to give gradients to, and whether `weight` has that one's matrices transposed.

    The gradients of a view of a parameter go straight to it, because pulling them back would make them dense.
    """
    flipped = transposes_leaf(weight.tensor, stacked=True)
    if flipped is None:
        return weight, False
    (leaf,) = weight.leaves(weight.tracked_parameters)
    return Source(leaf, weight.tracked_parameters, flipped=False, stand_ins=weight.stand_ins), flipped


def capture_grouped_product(call: CapturedCall, name: str) -> Tensor | None:
    """Capture a call of the operator `name`, which is one of `GROUPED_PRODUCTS`. Return None to decline it."""
    product = _operands(call, name)
    if product is None:
        return None
    x, weight, _ = product
    rows = rows_or_record_of(x)
    source = call.source_of(weight)
    if rows is None or source is None:
        return None
    scope = current.scope
    if scope is not None and scope.batch is not None and scope.batch.join_for_step(rows.batch) is None:
        return None
    if rows.batch.size == 1 and takes_ordinary_gradient(call, rows):
        return None

    out = call.run()
    out_rows = rows_or_record_of(out)
    if out_rows is None:
        return None
    with untraced():
        groups = product.groups()
        # Only a record on its own may leave rows in no group. They add nothing to the weight's gradient.
        used = int((groups < len(weight)).sum())
        routing = Routing(groups[:used], rows.row_owners(len(x))[:used], len(weight), rows.batch.size)
    if not used:
        return None
    stored, flipped = _as_stored(source)

    def rule(grad: Tensor, x: Tensor) -> list[SampleGrads]:
        left, right = (grad, x) if flipped else (x, grad)
        return [ExpertGrads(left[:used], right[:used], routing)]

    return tap(out, out_rows, [stored], rule, x, second_order=LINEAR)

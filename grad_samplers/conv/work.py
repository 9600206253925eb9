"""Count the work that each route in plain torch does for a batch's norms and weighted sum.

Each count is a `Counter` from a kind of work to its amount. `cost.py` says what each kind is, and what it costs.
"""

from collections import Counter

import torch

from dpgrad.grad_samplers.conv.ghost import SUM_BUDGET_FACTOR, plan_gram, records_per_gram, sums_by_unfolding
from dpgrad.grad_samplers.conv.groups import HAS_AVX512, records_per_call
from dpgrad.grad_samplers.conv.shape import CHUNK_ELEMENTS, ConvShape
from dpgrad.grad_samplers.conv.unfold import plan_unfold
from dpgrad.grad_samplers.geometry import ceil_div

# The memory for a tensor of up to this many values is usually reused. A larger tensor needs new pages.
_CACHED_ELEMENTS = 1 << 22


def dense_gradient_work(shape: ConvShape, records: int) -> Counter[str]:
    """Return the work of storing each record's gradient, and of reading it for the norm and for the sum."""
    values = records * shape.weight_size
    fresh_values = values if values > _CACHED_ELEMENTS else 0
    return Counter({"gradient": values, "fresh gradient": fresh_values})


def unfold_work(shape: ConvShape, records: int, split: bool, budget: int) -> Counter[str]:
    """Return the work of `unfolded_grads` with these arguments."""
    plan = plan_unfold(shape, split, budget)
    geometry = plan.geometry
    chunks = ceil_div(records, plan.records)
    slabs = ceil_div(geometry.output[0], plan.slab)
    # Each position of each group is one column of the signal's matrix, and one of the patches'.
    columns = records * shape.groups * shape.rows * geometry.windows
    height, width = plan.gradient_matrix(shape)
    signal_values = columns * height
    patch_values = columns * width

    work: Counter[str] = Counter()
    work["product"] = columns * height * width
    work["read"] = records * shape.factors_size
    work["matrix"] = records * shape.groups * slabs
    work["call"] = chunks * slabs * (3 + 2 * plan.shifts)
    work["shift"] = signal_values if plan.shifts > 1 else 0
    matrices_per_call = min(records, plan.records) * shape.groups
    if matrices_per_call == 1:
        work["lone product"] = signal_values + patch_values
    if not plan.copies_image:
        return work

    work["pad"] = records * shape.image_size
    if plan.indexed:
        work["lookup"] = patch_values
    else:
        kind_of_copy = "copy" if geometry.stride[-1] == 1 else "strided copy"
        work[kind_of_copy] = patch_values
        run_length = geometry.output[-1] if geometry.ndim > 1 else plan.slab  # in 1D, the slabs cut the only axis
        work["run"] = patch_values // run_length
    return work


def groups_work(shape: ConvShape, records: int) -> Counter[str]:
    """Return the work of `grouped_grads` on a CPU."""
    work = _onednn_work(shape, records, grouped=True)
    work["weight reorder"] = records * shape.weight_size
    work["convolution"] = ceil_div(records, records_per_call(shape, CHUNK_ELEMENTS["cpu"]))
    return work


def _onednn_work(shape: ConvShape, records: int, grouped: bool) -> Counter[str]:
    """Return the work of torch's weight gradient on a CPU, which depends on the kernel that oneDNN picks.

    oneDNN has kernels for blocks of 16 channels (with AVX-512), for blocks of 8, and for small depthwise filters. It
    unfolds everything else. If the call is `grouped`, each group's channels and filters must fill whole blocks.
    """
    geometry = shape.geometry
    products = records * shape.weight_size * shape.positions
    factor_values = records * shape.factors_size
    is_volume = geometry.ndim == 3
    is_dilated = max(geometry.dilation) > 1

    def fits_blocks_of(size: int) -> bool:
        return not grouped or (shape.channels % size == 0 and shape.filters % size == 0)

    if HAS_AVX512 and fits_blocks_of(16) and not (is_volume and is_dilated):
        rows_of_products = products // geometry.output[-1]
        return Counter({"wide product": products, "wide row": rows_of_products, "reorder": factor_values})
    if not is_volume and not is_dilated:
        if fits_blocks_of(8):
            return Counter({"blocked product": products, "reorder": factor_values})
        is_depthwise = shape.channels == 1 and shape.filters == 1
        if is_depthwise and geometry.kernel[-1] <= 3:
            return Counter({"depthwise product": products, "reorder": factor_values})

    # With one tap and one window for each pixel, the image serves as its own patches.
    needs_unfolding = geometry.taps * geometry.pixels > geometry.windows
    copied_values = records * shape.groups * shape.positions * shape.patch if needs_unfolding else 0
    kind_of_copy = "plain copy" if geometry.stride[-1] == 1 else "plain strided copy"
    return Counter(
        {
            "plain product": products,
            kind_of_copy: copied_values,
            "plain volume copy": copied_values if is_volume else 0,
            "plain read": factor_values,
            "plain matrix": records * shape.groups * shape.rows,
        }
    )


def ghost_work(shape: ConvShape, records: int, dtype: torch.dtype) -> Counter[str]:
    """Return the work of `GhostGrads` on a CPU."""
    budget = CHUNK_ELEMENTS["cpu"]

    # The weighted sum.
    if sums_by_unfolding(shape, dtype):
        work = unfold_work(shape, records, split=False, budget=SUM_BUDGET_FACTOR * budget)
        work["weight pass"] = shape.weight_size
    else:
        work = _onednn_work(shape, records, grouped=shape.groups > 1)
        work["weight reorder"] = shape.weight_size
        work["convolution"] = 1

    # The norms.
    patch_gram = plan_gram(shape)
    matrices = records * shape.groups
    entries_per_matrix = shape.positions**2
    signal_gram_products = entries_per_matrix * shape.filters
    chunks = ceil_div(records, records_per_gram(shape, budget))
    work["gram product"] = matrices * (patch_gram.products + signal_gram_products)
    work["gram pointwise"] = matrices * patch_gram.pointwise
    work["gram term"] = matrices * entries_per_matrix
    work["gram operand"] = records * shape.factors_size
    work["call"] += chunks * (8 + patch_gram.calls)
    return work

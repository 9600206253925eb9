"""The cost model that picks a convolution's route. It measures nothing, so seeded runs repeat.

On the CPU, a route's time is the amount of each kind of work that it does times that work's price.
On a GPU it is a roofline estimate.
"""

from collections import Counter
from functools import lru_cache

import torch

from dpgrad.grad_samplers.conv.ghost import plan_gram, records_per_gram, sums_by_unfolding
from dpgrad.grad_samplers.conv.groups import HAS_AVX512, has_onednn, records_per_call
from dpgrad.grad_samplers.conv.shape import CHUNK_ELEMENTS, ConvShape
from dpgrad.grad_samplers.conv.unfold import plan_unfold
from dpgrad.grad_samplers.kernels import tiling

# Nanoseconds without and with AVX-512, as `python -m benchmarks.conv_routes --fit` prints them.
_PRICES = {
    # Unfolding, per value but for a run of adjacent values, a multiply-add, a matrix and a call into torch.
    "read": (0.741, 0.361),
    "pad": (0.331, 0.139),
    "copy": (0.159, 0.0563),
    "strided copy": (0.928, 0.572),
    "run": (5.17, 2.79),
    "lookup": (0.984, 0.482),
    "shift": (0.5, 0.0992),
    "product": (0.0288, 0.0148),
    "lone product": (0.0, 0.282),
    "matrix": (24.9, 13.1),
    "call": (21400.0, 17300.0),
    # A dense gradient's value: written and read twice, and dearer once it needs new pages.
    "gradient": (1.19, 0.633),
    "fresh gradient": (0.271, 0.0768),
    # torch's weight gradient.
    "convolution": (605000.0, 325000.0),
    "reorder": (0.569, 0.363),
    "weight reorder": (1.39, 0.643),
    "blocked product": (0.0329, 0.0171),
    "wide product": (0.0, 0.0101),
    "wide row": (0.0, 0.0336),
    "depthwise product": (0.0782, 0.0236),
    "plain product": (0.0238, 0.0121),
    "plain read": (0.715, 0.379),
    "plain copy": (1.0, 0.556),
    "plain strided copy": (1.18, 0.639),
    "plain volume copy": (0.266, 0.0),
    "plain matrix": (72.9, 0.0),
    # Ghost norms.
    "gram operand": (2.89, 1.07),
    "gram product": (0.0236, 0.0125),
    "gram pointwise": (0.31, 0.104),
    "gram term": (0.518, 0.0987),
    "weight pass": (4.02, 0.197),
}
CPU_PRICES = {kind: prices[HAS_AVX512] for kind, prices in _PRICES.items()}
_CACHED_ELEMENTS = 1 << 22

# Of a data-centre GPU, from its order of magnitude alone: nanoseconds per multiply-add, float32 moved and launch.
_GPU_TENSOR_PRODUCT, _GPU_PLAIN_PRODUCT, _GPU_ELEMENT, _GPU_LAUNCH = 1.5e-5, 6e-5, 2e-3, 8e3
_GPU_PROCESSORS = 128

# What holding one value until the step costs, once a gradient outgrows the factors that it came from.
_HOLDING = {"cpu": 0.5, "gpu": 4 * _GPU_ELEMENT}
_FACTORED = ("ghost", "triton_fused")


@lru_cache(maxsize=4096)
def cheapest_route(routes: tuple[str, ...], shape: ConvShape, records: int, dtype: torch.dtype, device: str) -> str:
    """Return the route of least time plus charge for memory."""
    # The kernels reach CPU tensors only in Triton's interpreter, which stands in for a GPU.
    kind = "cpu" if device == "cpu" and "triton" not in routes else "gpu"
    excess = records * max(0, shape.weight_size - shape.image_size - shape.signal_size)

    def cost(route: str) -> float:
        time = cpu_time(route, shape, records, dtype) if kind == "cpu" else gpu_time(route, shape, records)
        return time if route in _FACTORED else time + _HOLDING[kind] * excess

    # Without oneDNN, torch runs the groups one by one, and unfolds each whole.
    usable = [route for route in routes if route != "groups" or kind == "gpu" or has_onednn(dtype)]
    return min(usable, key=cost)


def cpu_time(route: str, shape: ConvShape, records: int, dtype: torch.dtype) -> float:
    return sum(CPU_PRICES[kind] * amount for kind, amount in cpu_work(route, shape, records, dtype).items())


def cpu_work(route: str, shape: ConvShape, records: int, dtype: torch.dtype) -> Counter[str]:
    """Return the work of each kind that `route` takes for a batch's norms and weighted sum."""
    budget = CHUNK_ELEMENTS["cpu"]
    if route == "ghost":
        return _ghost_work(shape, records, dtype)
    if route == "groups":
        calls = tiling.ceil_div(records, records_per_call(shape, budget))
        work = _onednn_work(shape, records, grouped=True)
        work.update({"weight reorder": records * shape.weight_size, "convolution": calls})
    else:
        work = _unfold_work(shape, records, route == "split", budget)
    size = records * shape.weight_size
    work.update({"gradient": size, "fresh gradient": size * (size > _CACHED_ELEMENTS)})
    return work


def _unfold_work(shape: ConvShape, records: int, split: bool, budget: int) -> Counter[str]:
    plan = plan_unfold(shape, split, budget)
    geometry = plan.geometry
    slabs = tiling.ceil_div(geometry.output[0], plan.slab)
    columns = records * shape.groups * shape.rows * geometry.windows
    height, width = shape.filters * plan.shifts, shape.patch // plan.shifts
    work = Counter(
        product=columns * height * width,
        read=records * (shape.image_size + shape.signal_size),
        matrix=records * shape.groups * slabs,
        call=tiling.ceil_div(records, plan.records) * slabs * (3 + 2 * plan.shifts),
        shift=columns * height * (plan.shifts > 1),
    )
    if min(records, plan.records) * shape.groups == 1:  # One small product is hard to share between threads.
        work["lone product"] = columns * (height + width)
    if plan.copies_image:
        work["pad"] = records * shape.image_size
        if plan.indexed:
            work["lookup"] = columns * width
        else:
            work["copy" if geometry.stride[-1] == 1 else "strided copy"] = columns * width
            work["run"] = columns * width // (geometry.output[-1] if geometry.ndim > 1 else plan.slab)
    return work


def _onednn_work(shape: ConvShape, records: int, grouped: bool) -> Counter[str]:
    """oneDNN has kernels for blocks of channels and for small depthwise filters. It unfolds all else."""
    geometry = shape.geometry
    products = records * shape.weight_size * shape.positions
    reorder = records * (shape.image_size + shape.signal_size)
    simple = geometry.ndim < 3 and max(geometry.dilation) == 1
    blocks = shape.channels % 16 == shape.filters % 16 == 0
    if HAS_AVX512 and (blocks or not grouped) and (geometry.ndim < 3 or max(geometry.dilation) == 1):
        rows = products // geometry.output[-1]
        return Counter({"wide product": products, "wide row": rows, "reorder": reorder})
    if simple and (shape.channels % 8 == shape.filters % 8 == 0 or not grouped):
        return Counter({"blocked product": products, "reorder": reorder})
    if simple and shape.channels == shape.filters == 1 and geometry.kernel[-1] <= 3:
        return Counter({"depthwise product": products, "reorder": reorder})
    columns = records * shape.groups * shape.positions
    copied = columns * shape.patch * (geometry.taps * geometry.pixels > geometry.windows)
    return Counter(
        {
            "plain product": products,
            "plain copy" if geometry.stride[-1] == 1 else "plain strided copy": copied,
            "plain volume copy": copied * (geometry.ndim == 3),
            "plain read": reorder,
            "plain matrix": records * shape.groups * shape.rows,
        }
    )


def _ghost_work(shape: ConvShape, records: int, dtype: torch.dtype) -> Counter[str]:
    budget, gram = CHUNK_ELEMENTS["cpu"], plan_gram(shape)
    matrices, terms = records * shape.groups, shape.positions**2
    if sums_by_unfolding(shape, dtype):
        work = _unfold_work(shape, records, False, 8 * budget)
        work["weight pass"] = shape.weight_size
    else:
        work = _onednn_work(shape, records, grouped=shape.groups > 1)
        work.update({"weight reorder": shape.weight_size, "convolution": 1})
    work.update(
        {
            "gram product": matrices * (gram.products + terms * shape.filters),
            "gram pointwise": matrices * gram.pointwise,
            "gram term": matrices * terms,
            "gram operand": records * (shape.image_size + shape.signal_size),
            "call": tiling.ceil_div(records, records_per_gram(shape, budget)) * (8 + gram.calls),
        }
    )
    return work


def gpu_time(route: str, shape: ConvShape, records: int) -> float:
    products = records * shape.weight_size * shape.positions
    factors, dense = records * (shape.image_size + shape.signal_size), records * shape.weight_size
    moved, launches = factors + 3 * dense, 4  # a dense gradient is written, and read for the norm and the sum
    if route in ("unfold", "split"):
        work = _unfold_work(shape, records, route == "split", CHUNK_ELEMENTS["gpu"])
        # A batched product does not split its reduction, so few small matrices leave the GPU idle.
        tile = tiling.gemm_tile(shape)
        idle = max(1, _GPU_PROCESSORS / (records * tiling.gemm_tiles(shape, tile)))
        arithmetic = work["product"] * _GPU_PLAIN_PRODUCT * idle
        moved += 2 * (work["pad"] + work["copy"] + work["strided copy"] + work["lookup"] + work["shift"])
        launches += work["call"] // 2
    elif route == "groups":
        arithmetic = (
            products * 4 * (_GPU_PLAIN_PRODUCT if min(shape.channels, shape.filters) < 16 else _GPU_TENSOR_PRODUCT)
        )
        moved += 2 * (factors + dense)
        launches += 4 * tiling.ceil_div(records, records_per_call(shape, CHUNK_ELEMENTS["gpu"]))
    elif route == "ghost":
        work = _ghost_work(shape, records, torch.float32)
        arithmetic = (products + work["gram product"]) * _GPU_PLAIN_PRODUCT
        moved = 4 * factors + 3 * (work["gram pointwise"] + work["gram term"]) + shape.weight_size
        launches += 16 + plan_gram(shape).calls  # the check for cancellation waits for the device
    elif route == "triton_depthwise":
        tile = tiling.depthwise_tile(shape)
        # Each multiply-add here comes with a load of its own.
        arithmetic = 8 * _GPU_PLAIN_PRODUCT * records * tiling.depthwise_tiles(shape, tile) * _tile_work(shape, tile)
    else:
        tile = tiling.gemm_tile(shape)
        programs = records * tiling.gemm_tiles(shape, tile)
        arithmetic = programs * _tile_work(shape, tile) * _GPU_TENSOR_PRODUCT * max(1, 64 / tile.filters)
        if route == "triton_fused":  # two passes, neither of which can split a record
            arithmetic *= 2 * max(1, _GPU_PROCESSORS / programs)
            moved = 2 * factors + 3 * shape.weight_size
    return arithmetic + moved * _GPU_ELEMENT + launches * _GPU_LAUNCH


def _tile_work(shape: ConvShape, tile: tiling.Tile) -> int:
    return tiling.record_steps(shape, tile) * tile.patch * tile.filters * tile.windows

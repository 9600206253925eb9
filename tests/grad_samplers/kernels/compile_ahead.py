"""Compile the kernels for a GPU that need not be present, and print what was built as JSON.

    python -m tests.grad_samplers.kernels.compile_ahead 90 [--all]

The real wrappers make the calls, so Triton specialises each kernel as it would on the device. Every tile is built
with float32 operands, and the other types and index widths take turns; --all builds each with each.
"""

import json
import re
import sys
from functools import partial
from itertools import cycle, product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from dpgrad.grad_samplers.conv.shape import ConvFactors, ConvShape
from dpgrad.grad_samplers.geometry import Geometry
from dpgrad.grad_samplers.kernels import depthwise, gemm, indexing, tiling, windows

GEOMETRIES = (
    Geometry.of((13, 16), 3, 2, padding=1),
    Geometry.of((5, 9, 8), (2, 3, 3), 1, (1, 2, 2), "same"),
    Geometry.of((64,), 1),
)
TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "ieee": torch.float32,
    "fp64": torch.float64,
    "tf32": torch.float32,
}


def factors_of(records, geometry, dtype, channels_last):
    tensors = [torch.empty(records, 96, *size, dtype=dtype) for size in (geometry.image, geometry.output)]
    if channels_last:
        tensors = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in tensors]
    if geometry.ndim == 3:  # a signal whose positions no single stride steps through
        tensors[1] = tensors[1].mT.contiguous().mT
    return ConvFactors(*tensors, ConvShape(geometry, 2, 48, 48, 1))


def fused(factors, tf32):
    gemm.fused_squared_norms(factors, tf32)
    gemm.fused_weighted_sum(factors, torch.ones(factors.records + 1)[1:], tf32)


def unfold_and_fold(factors, _):
    geometry = factors.shape.geometry
    windows.add_windows(windows.gather_windows(factors.image, geometry), geometry)


def configurations():
    """Yield each way to launch a kernel, with the patch that pins its tile."""
    for run, tile in product((gemm.gemm_grads, fused), tiling.GEMM_TILES):
        yield run, tile, partial(patch.object, tiling, "GEMM_TILES", (tile,))
    for tile in tiling.DEPTHWISE_TILES:
        pin = partial(patch.object, tiling, "DEPTHWISE_TILES", (tile,))
        yield (lambda factors, _: depthwise.depthwise_grads(factors)), tile, pin
    for tile in windows.TILES:
        yield unfold_and_fold, tile, partial(patch.object, windows, "TILES", (tile, tile))


def main(capability, everything):
    target = GPUTarget("cuda", capability, 32)
    device = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**device))
    built, run_kernel = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        built.append(run_kernel(kernel, *args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only
    reports, others = [], cycle(list(TYPES)[:-1])
    variants = zip(cycle(GEOMETRIES), cycle([False, False, True, True]), cycle([False] * 4 + [True]))
    for run, tile, pin in configurations():
        for name in TYPES if everything else ("tf32", next(others)):
            geometry, channels_last, wide = next(variants)
            built.clear()
            with pin(), patch.object(indexing, "NARROW_LIMIT", 0 if wide else indexing.NARROW_LIMIT):
                for records in (1, 2, 16, 37, 600):
                    run(factors_of(records, geometry, TYPES[name], channels_last), name == "tf32")
            for binary in {each.name: each for each in built}.values():
                ptx = binary.asm["ptx"]
                reports.append(
                    {
                        "kernel": binary.name,
                        "tile": tile,
                        "type": name,
                        "binaries": len({each.hash for each in built if each.name == binary.name}),
                        "cubin": len(binary.asm["cubin"]),
                        "shared": binary.metadata.shared,
                        "uses": sorted(set(re.findall(r"\s(mma\.sync|wgmma|atom|red)\.", ptx))),
                    }
                )
    print(json.dumps(reports))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)

"""Time and peak memory on a GPU: single convolution layers, unfold's bandwidth, and whole steps."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

import dpgrad
from benchmarks import step
from benchmarks.conv_layers import Layer
from benchmarks.results import hardware
from benchmarks.workloads import CORE
from dpgrad.grad_samplers.conv import KERNEL_ROUTES, ROUTES
from dpgrad.grad_samplers.sample_grads import DenseGrads
from dpgrad.grad_samplers.windows import gather_windows

LAYERS = (
    Layer(256, 3, 64, (32, 32)),
    Layer(128, 64, 64, (32, 32)),
    Layer(128, 256, 256, (8, 8)),
    Layer(128, 512, 512, (4, 4)),
    Layer(128, 144, 24, (28, 28), kernel=1),
    Layer(128, 144, 144, (28, 28), groups=144),
    Layer(128, 128, 64, (8, 8), kernel=4, stride=2, transposed=True),
    Layer(128, 64, 64, (1000,), dilation=4),
    Layer(4, 16, 16, (64, 64, 64), dilation=2),
    Layer(4, 32, 32, (32, 32, 32), stride=2),
)
TOLERANCE = 1e-2  # wide enough for TF32 and bf16, and far below the error of a wrong contender
MIB = 1 << 20

Cell = dict[str, Any]  # "ms" and "MiB", or "status" and "error" for a contender that was not timed


def clip_and_sum(grads: Tensor) -> Tensor:
    dense = DenseGrads(grads)
    return dense.weighted_sum(dense.squared_norms().rsqrt())


def whole_unfold(layer: Layer, inputs: Tensor, grad_output: Tensor) -> Tensor:
    image, signal = (grad_output, inputs) if layer.transposed else (inputs, grad_output)
    patches = gather_windows(image, layer.shape.geometry).unflatten(1, (layer.groups, -1))
    grads = torch.einsum("bgfl,bgpl->bgfp", signal.flatten(2).unflatten(1, (layer.groups, -1)), patches)
    return clip_and_sum(grads.reshape(layer.records, *layer.weight))


def with_vmap(layer: Layer, inputs: Tensor, grad_output: Tensor) -> Tensor:
    return clip_and_sum(torch.func.vmap(layer.ordinary)(inputs[:, None], grad_output[:, None]))


def with_opacus(layer: Layer, module: nn.Module, inputs: Tensor, grad_output: Tensor) -> Tensor:
    from opacus.grad_sample.conv import compute_conv_grad_sample

    return clip_and_sum(compute_conv_grad_sample(module, [inputs], grad_output)[module.weight])


def contenders(layer: Layer, tensors: tuple[Tensor, Tensor], kernels: bool) -> dict[str, Callable[[], Tensor]]:
    routes = [route for route in ROUTES if route != "ghost" or layer.shape.positions <= 1024]
    if kernels:
        routes += KERNEL_ROUTES
    runs = {"ordinary": partial(layer.ordinary, *tensors), "dpgrad": partial(layer.clipped_sum, *tensors, None)}
    for route in routes:
        runs[route] = partial(layer.clipped_sum, *tensors, route)
    runs["unfold + einsum"] = partial(whole_unfold, layer, *tensors)
    runs["vmap"] = partial(with_vmap, layer, *tensors)
    if find_spec("opacus") and not layer.transposed:  # it has no sampler of its own for those
        kind = getattr(nn, f"Conv{len(layer.size)}d")
        module = kind(layer.c_in, layer.c_out, layer.kernel, bias=False, device="meta", **layer.options)
        runs["opacus"] = partial(with_opacus, layer, module, *tensors)
    return runs


def measure(run: Callable[[], object], device: str, seconds: float) -> Cell:
    """Return the median milliseconds over about `seconds` and, on CUDA, the growth of allocated memory."""
    cuda = device == "cuda"
    times = []
    run()
    if cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    calls = 1
    while not times or sum(times) * calls < seconds:
        # Calls queue up on a GPU, so a fast one is timed in runs long enough to hide the wait at their end.
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if cuda:
            torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        if elapsed < seconds / 20 and not times:
            calls *= 4
        else:
            times.append(elapsed / calls)
    growth = (torch.cuda.max_memory_allocated() - before) / MIB if cuda else None
    return {"ms": 1e3 * median(times), "MiB": growth}


def run_layer(layer: Layer, device: str, dtype: torch.dtype, seconds: float) -> dict[str, Cell]:
    """Return each contender's figures, or why it has none. All but "ordinary" are checked before they are timed."""
    tensors = layer.tensors(device, dtype)
    expected = layer.clipped_sum(*(each.double() for each in tensors), "unfold")
    cells: dict[str, Cell] = {}
    kernels = device == "cuda" and find_spec("triton") is not None
    for name, run in contenders(layer, tensors, kernels).items():
        try:
            error = 0.0 if name == "ordinary" else float((run() - expected).norm() / expected.norm())
            if error <= TOLERANCE:
                cells[name] = measure(run, device, seconds)
            else:
                cells[name] = {"status": "wrong", "error": error}
        except Exception as failure:  # one contender's failure is a result, and the others still run
            cells[name] = {"status": "fails", "error": f"{type(failure).__name__}: {failure}"[:300]}
    return cells


def unfold_bandwidth(layer: Layer, device: str, dtype: torch.dtype, seconds: float) -> float:
    """Return the bytes that `unfold` reads and writes per second, as a share of a plain copy's."""
    inputs, grad_output = layer.tensors(device, dtype)
    image = grad_output if layer.transposed else inputs
    run = partial(dpgrad.unfold, image, layer.kernel, layer.dilation, layer.padding, layer.stride)
    columns = run()
    copy_ms = measure(columns.clone, device, seconds)["ms"]
    unfold_ms = measure(run, device, seconds)["ms"]
    copy_rate = 2 * columns.nbytes / copy_ms
    unfold_rate = (image.nbytes + columns.nbytes) / unfold_ms
    return unfold_rate / copy_rate


def table(rows: dict[str, dict[str, Cell]], shares: dict[str, float]) -> str:
    def text(cell: Cell | None) -> str:
        if not cell:
            return ""
        if "status" in cell:
            return cell["status"]
        if cell["MiB"] is None:
            return f"{cell['ms']:.3g} ms"
        return f"{cell['ms']:.3g} ms, {cell['MiB']:,.0f} MiB"

    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    header = ["layer", *names, "unfold / copy bandwidth"]
    lines = [header, ["---"] * len(header)]
    for layer, row in rows.items():
        cells = [text(row.get(name)) for name in names]
        lines.append([layer, *cells, f"{shares[layer]:.0%}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the benchmark out")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of the layers")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each layer and contender")
    parser.add_argument("--skip-steps", action="store_true", help="leave out the whole training steps")
    parser.add_argument("--output", type=Path, default=Path("results/gpu"), help="folder (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")

    args.output.mkdir(parents=True, exist_ok=True)
    machine = hardware(args.device)
    dtype = getattr(torch, args.dtype)
    rows = {}
    shares = {}
    for layer in LAYERS:
        rows[str(layer)] = run_layer(layer, args.device, dtype, args.seconds)
        shares[str(layer)] = unfold_bandwidth(layer, args.device, dtype, args.seconds)
        report = {"hardware": machine, "dtype": args.dtype, "layers": rows, "unfold_bandwidth": shares}
        (args.output / "layers.json").write_text(json.dumps(report, indent=1) + "\n", "utf-8")
    text = f"{machine}, {args.dtype}. Per-record norms plus the clipped sum.\n\n{table(rows, shares)}"
    (args.output / "layers.md").write_text(text, "utf-8")
    print(text)
    if not args.skip_steps:
        step.main(["--device", args.device, "--workloads", *CORE, "--output", str(args.output)])


if __name__ == "__main__":
    main()

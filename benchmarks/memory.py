"""Peak memory of a contender, in a process that has run nothing else. On the CPU this needs Linux."""

import ctypes
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import load_workload

MIB = 1 << 20


def can_measure(device: str) -> bool:
    return device == "cuda" or Path("/proc/self/clear_refs").exists()


def resident_mib(field: str = "VmRSS") -> float:
    return _proc_mib("/proc/self/status", field)


def live_resident_mib() -> float:
    """Return RSS without the freed memory that glibc keeps for reuse, which swings by tens of MiB between steps."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
    return resident_mib()


def available_mib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] / MIB
    return _proc_mib("/proc/meminfo", "MemAvailable") if can_measure(device) else float("inf")


def peak_mib(workload: str, contender: str, bound: float, device: str, *scales: float) -> float:
    """Return the growth of peak RSS, or on CUDA of peak allocated memory, over a new process's first two steps.

    `scales` are the batch scale and the size scale of `load_workload`.
    """
    # With a fixed threshold glibc hands freed tensors back to the OS, so that RSS follows the live tensors.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    # Forking from a server that has only done the imports saves seconds on each of some sixty processes.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "opacus", "peft"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, workload, contender, bound, device, scales, torch.get_num_threads()).result()


def _measure(workload: str, name: str, bound: float, device: str, scales: tuple[float, ...], threads: int) -> float:
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    contender = CONTENDERS[name](load_workload(workload, device, *scales), bound)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / MIB
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_mib("RssAnon")
    for _ in range(2):
        contender.step(*contender.fetch())
        contender.clear()
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / MIB - before
    # Library code, which a fork pages in again, would pad every contender's figure and pull the ratios towards 1.
    return resident_mib("VmHWM") - resident_mib("RssFile") - resident_mib("RssShmem") - before


def _proc_mib(path: str, field: str) -> float:
    line = next(line for line in Path(path).read_text().splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) / 1024

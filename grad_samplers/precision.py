"""Suspend reduced precision, so that a gradient's norm and its share of the sum are rounded alike."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

_BACKENDS: Any = torch.backends  # torch declares no types for some of these settings
_REDUCED = ("tf32", "bf16")
_CUDA_PRODUCTS = _BACKENDS.cuda.matmul
_CUDA_CONVOLUTIONS = _BACKENDS.cudnn.conv
_CPU_PRODUCTS = _BACKENDS.mkldnn.matmul
_CPU_CONVOLUTIONS = _BACKENDS.mkldnn.conv
_NO_CHANGE = nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Return a block in which autocast, and TF32 and bf16 products and convolutions, are off on `device`.

    Under them, the norm and the sum would round differently, and a clipped record could add more than the bound.
    """
    device_type = device.type
    if device_type == "cuda":
        return _suspending(device_type, _CUDA_PRODUCTS, _CUDA_CONVOLUTIONS)
    return _suspending(device_type, _CPU_PRODUCTS, _CPU_CONVOLUTIONS)


def full_precision_products(operand: Tensor) -> AbstractContextManager[None]:
    """Return `full_precision` on the device of `operand`, for a block that has no convolution."""
    device_type = "cpu" if operand.is_cpu else operand.device.type
    return _suspending(device_type, _CUDA_PRODUCTS if device_type == "cuda" else _CPU_PRODUCTS)


def _suspending(device_type: str, *settings: Any) -> AbstractContextManager[None]:
    """Return a block with `settings` and autocast off. Every layer enters one, so it is empty if they are off now."""
    for setting in settings:
        if setting.fp32_precision in _REDUCED:
            return _switched_off(device_type, settings)
    return _switched_off(device_type, settings) if torch.is_autocast_enabled(device_type) else _NO_CHANGE


@contextmanager
def _switched_off(device_type: str, settings: tuple[Any, ...]) -> Iterator[None]:
    reduced = [(setting, setting.fp32_precision) for setting in settings if setting.fp32_precision in _REDUCED]
    try:
        for setting, _ in reduced:
            setting.fp32_precision = "ieee"
        if torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                yield
        else:
            yield
    finally:
        for setting, precision in reduced:
            setting.fp32_precision = precision

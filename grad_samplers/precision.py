"""Suspend reduced precision, so that a gradient's norm and its share of the sum are rounded alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and TF32 and bf16 products, on `device` inside the block.

    Under them, the norm and the sum would round differently, and a clipped record could add more than the bound.
    """
    backends: Any = torch.backends  # torch declares no types for some of these settings
    if device.type == "cuda":
        settings = (backends.cuda.matmul, backends.cudnn.conv)
    else:
        settings = (backends.mkldnn.matmul, backends.mkldnn.conv)
    reduced = [(setting, setting.fp32_precision) for setting in settings if setting.fp32_precision in ("tf32", "bf16")]
    try:
        for setting, _ in reduced:
            setting.fp32_precision = "ieee"
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                yield
        else:
            yield
    finally:
        for setting, precision in reduced:
            setting.fp32_precision = precision

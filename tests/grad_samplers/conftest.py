import importlib
import os
import sys

import pytest
import torch

from dpgrad.grad_samplers.conv import shape as conv_shape

if not torch.cuda.is_available():
    # Triton reads this as it defines each function, those of its own library too.
    os.environ["TRITON_INTERPRET"] = "1"
    for name in ("triton.language.standard", "triton.language"):
        if name in sys.modules:  # something collected earlier has imported it
            importlib.reload(sys.modules[name])


@pytest.fixture
def set_precision():
    """Return a function that sets one of torch's float32 precision flags until the test ends."""
    previous = []

    def set_precision(flag, precision):
        previous.append((flag, flag.fp32_precision))
        flag.fp32_precision = precision

    yield set_precision
    for flag, precision in reversed(previous):
        flag.fp32_precision = precision


@pytest.fixture
def set_chunk(monkeypatch):
    """Return a function that sets the size of the routes' buffers, so that small tensors take many chunks."""

    def set_chunk(elements):
        for device in conv_shape.CHUNK_ELEMENTS:
            monkeypatch.setitem(conv_shape.CHUNK_ELEMENTS, device, elements)

    return set_chunk

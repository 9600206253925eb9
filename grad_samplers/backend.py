"""Choose between the Triton kernels and torch, and fall back to torch when a kernel fails.

Each kernel has a *twin*: a function in plain torch that computes the same result. A *variant* of a kernel is one way in
which Triton compiles it, which depends on the layer, and on the device, dtype and layout of the tensors.
"""

import os
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

import torch
from torch import Tensor

from dpgrad.errors import InvalidArgumentError

Result = TypeVar("Result")

# The tensors on which the `auto` backend considers the kernels.
_AUTO_DEVICES = ("cuda",)
_AUTO_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def selected_backend() -> str:
    """Return "auto", "torch" or "triton", as the environment variable DPGRAD_BACKEND says at this moment."""
    backend = os.environ.get("DPGRAD_BACKEND") or "auto"
    if backend not in ("auto", "torch", "triton"):
        raise InvalidArgumentError(f"DPGRAD_BACKEND={backend!r} is unknown. Set it to auto, torch or triton.")
    return backend


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def require_kernels(device: torch.device) -> None:
    """Raise unless the kernels can run on `device`."""
    if not _has_triton():
        raise InvalidArgumentError(
            "The Triton kernels were asked for, but Triton is not installed. "
            'Install "dpgrad[gpu]", or unset DPGRAD_BACKEND.'
        )
    from dpgrad.grad_samplers.kernels.indexing import INTERPRETED

    if device.type != "cuda" and not INTERPRETED:
        raise InvalidArgumentError(
            f"The Triton kernels were asked for, but the tensors are on {device}. Move them to a CUDA device, "
            "set TRITON_INTERPRET=1 before Python starts, or unset DPGRAD_BACKEND."
        )


class Probation:
    """The `auto` backend's check that each variant of a kernel matches its twin, before it is used on real data.

    After one mismatch or error in any kernel, no kernel is used for the rest of the process.
    """

    def __init__(self) -> None:
        self.passed: set[Hashable] = set()  # the variants that have matched their twins
        self.failed = False

    def admits(self, *tensors: Tensor) -> bool:
        """Return whether the `auto` backend may use the kernels on `tensors`."""
        suitable = all(tensor.device.type in _AUTO_DEVICES and tensor.dtype in _AUTO_DTYPES for tensor in tensors)
        return suitable and not self.failed and _has_triton()

    def run(self, variant: Hashable, matches_twin: Callable[[], bool], launch: Callable[[], Result]) -> Result | None:
        """Return `launch()`, after checking `matches_twin()` if `variant` is new.

        If the check fails, or either call raises, warn and return None: the caller must then use torch. Running out of
        memory is not the kernel's fault, so that error is raised as it is.
        """
        try:
            if variant in self.passed or matches_twin():
                self.passed.add(variant)
                return launch()
            cause = "gave a different result from torch"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler, assembler and launcher share no error class
            cause = f"failed with {type(error).__name__}: {error}"
        self.failed = True
        warnings.warn(
            f"dpgrad uses torch for convolutions from here on, because a Triton kernel {cause}. "
            "Results are unaffected. Set DPGRAD_BACKEND=torch to skip the attempt.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


probation = Probation()


def trial_input(template: Tensor, seed: int) -> Tensor:
    """Return made-up values, with the shape, dtype and layout of `template`, on which to compare a kernel and its twin.

    They are integers from -2 to 2, so sums of their products are exact at every precision.
    """
    generator = torch.Generator(template.device).manual_seed(seed)
    return torch.empty_like(template).random_(-2, 3, generator=generator)


def variant_of(tensor: Tensor) -> Hashable:
    """Return what selects a kernel's variant in `tensor`: its device, its dtype, and which axes have a stride of 1."""
    has_unit_stride = tuple(stride == 1 for stride in tensor.stride()[1:])
    return tensor.device, tensor.dtype, has_unit_stride

"""Differentially private training (DP-SGD) for unchanged PyTorch models."""

from importlib import import_module
from typing import Any

from dpgrad.errors import BudgetExceededError, DpgradError, PrivacyWarning

__version__ = "0.1.0"

# Loaded on first use, so that budget queries never import torch.
_LAZY = {
    "PrivacyEngine": "engine",
    "DPOptimizer": "optimizer",
    "DPDataLoader": "loader",
    "BatchMemoryManager": "loader",
    "DifferentiallyPrivateDistributedDataParallel": "distributed",
    "AdaptiveClipping": "clipping",
    "GradSampleModule": "grad_sample_module",
    "register_grad_sampler": "capture.custom",
    "ModuleValidator": "validation",
    "verify": "verification",
    "verify_step": "step_check",
    "per_record_cross_entropy": "losses",
    "unfold": "grad_samplers.unfolding",
    "fold": "grad_samplers.unfolding",
    "pad_batch": "padding",
    "PadCollate": "padding",
}

__all__ = ["BudgetExceededError", "DpgradError", "PrivacyWarning", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dpgrad' has no attribute {name!r}")
    return getattr(import_module(f"dpgrad.{_LAZY[name]}"), name)

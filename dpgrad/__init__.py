"""Differentially private training (DP-SGD) for unchanged PyTorch models."""

from importlib import import_module
from typing import Any

from dpgrad.errors import BudgetExceededError, DpgradError, PrivacyWarning

__version__ = "0.1.0"

# Loaded on first use, so that budget queries never import torch.
_LAZY = {
    "PrivacyEngine": "engine",
    "DPOptimizer": "training.optimizer",
    "DPDataLoader": "data.loader",
    "BatchMemoryManager": "training.memory_manager",
    "DifferentiallyPrivateDistributedDataParallel": "models.ddp",
    "AdaptiveClipping": "mechanisms.clipping",
    "GradSampleModule": "models.grad_sample_module",
    "register_grad_sampler": "capture.rules.registered",
    "ModuleValidator": "capture.validation",
    "verify": "models.verification",
    "verify_step": "step_check.check",
    "per_record_cross_entropy": "capture.losses",
    "unfold": "grad_samplers.unfolding",
    "fold": "grad_samplers.unfolding",
    "pad_batch": "data.padding",
    "PadCollate": "data.padding",
}

__all__ = ["BudgetExceededError", "DpgradError", "PrivacyWarning", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dpgrad' has no attribute {name!r}")
    return getattr(import_module(f"dpgrad.{_LAZY[name]}"), name)

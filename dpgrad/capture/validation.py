"""Layers that cannot be trained privately as they are set up, and their repair."""

import copy
from typing import Any, Self

from torch import nn
from torch.nn.parameter import is_lazy

from dpgrad._base.torch_private import BatchNormBase, InstanceNormBase, submodules_of
from dpgrad.errors import DpgradError, InvalidArgumentError

#: The layers whose set-up is checked at every call, since `.train()` can change it.
CHECKED_LAYERS = (BatchNormBase, InstanceNormBase, nn.Embedding, nn.EmbeddingBag)

_FIX = "model = dpgrad.ModuleValidator.fix(model)"
_MOST_GROUPS = 32


def describe_layer(path: str, layer: nn.Module) -> str:
    """Name a layer for a message."""
    return f"{path or 'the model'} ({type(layer).__name__})"


def layer_problem(label: str, layer: nn.Module) -> str | None:
    """Return why calling `layer`, as it is now, would mix records or keep their values."""
    if isinstance(layer, BatchNormBase) and layer.running_mean is None:
        return (
            f"{label} has no running statistics, so each record's output depends on the others. "
            f"Replace it with GroupNorm: {_FIX}."
        )
    if isinstance(layer, BatchNormBase) and layer.training:
        return (
            f"{label} is in training mode, so each record's output depends on the others. "
            f"Call .eval() on it, or replace it with GroupNorm: {_FIX}."
        )
    if isinstance(layer, InstanceNormBase) and layer.training and layer.running_mean is not None:
        return (
            f"{label} keeps running statistics of the records, which would be saved without noise. "
            f"Call .eval() on it, or drop them: {_FIX}."
        )
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None:
        return (
            f"{label} has max_norm, so it rescales the rows that the records look up, without noise. "
            f"Set max_norm to None: {_FIX}."
        )
    return None


class _Frozen(BatchNormBase):
    """A BatchNorm that uses its running statistics, whatever `train()` says."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _check_input_dim(self, input: Any) -> None:
        pass


def _group_norm(layer: BatchNormBase) -> nn.GroupNorm:
    channels = layer.num_features
    # A group of one channel would turn [B, C] input into zeros.
    most = max(min(_MOST_GROUPS, channels // (8 if isinstance(layer, nn.BatchNorm1d) else 1)), 1)
    groups = next(count for count in range(most, 0, -1) if channels % count == 0)
    norm = nn.GroupNorm(groups, channels, eps=layer.eps, affine=layer.affine)
    if layer.affine:
        norm.weight, norm.bias = layer.weight, layer.bias
    return norm.train(layer.training)


def _fixed(path: str, layer: nn.Module, freeze: bool) -> nn.Module:
    if isinstance(layer, BatchNormBase):
        stock = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, _Frozen)
        if not any(type(layer).forward is kind.forward for kind in stock):
            raise DpgradError(
                f"{describe_layer(path, layer)} is a BatchNorm with its own forward, which a replacement would lose. "
                "Replace it yourself, or keep it in eval mode."
            )
        if not freeze or layer.running_mean is None:
            return _group_norm(layer)
        layer.__class__ = _Frozen
        return layer.eval()
    if isinstance(layer, InstanceNormBase):
        layer.track_running_stats = False
        layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    elif isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        layer.max_norm = None
    return layer


class ModuleValidator:
    """Finds and repairs the problems that can be seen without running a model. `dpgrad.verify` finds the others."""

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[DpgradError]:
        """Return every problem in `module`. With `strict`, raise one error that lists them."""
        if not isinstance(module, nn.Module):
            raise InvalidArgumentError(f"The module must be a torch.nn.Module, not {type(module).__name__}.")
        problems = []
        for path, layer in module.named_modules():
            label = describe_layer(path, layer)
            own = list(layer.parameters(recurse=False))
            if any(map(is_lazy, own)):
                problems.append(f"{label} has no weights yet. Run the model once on made-up input first.")
            elif any(parameter.requires_grad and parameter.is_complex() for parameter in own):
                problems.append(f"{label} has a complex parameter. Store it as a real one, with torch.view_as_real.")
            elif isinstance(layer, nn.DataParallel):
                problems.append(f"{label} splits the batch between threads. Pass its .module instead.")
            elif problem := layer_problem(label, layer):
                problems.append(problem)
        if strict and problems:
            raise DpgradError("\n".join(problems))
        return [DpgradError(problem) for problem in problems]

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        """Return whether `validate` finds nothing."""
        return not cls.validate(module)

    @classmethod
    def fix(cls, module: nn.Module, *, freeze_batch_norm: bool = False) -> nn.Module:
        """Return a repaired copy of `module`. Build the optimizer from the copy's parameters.

        BatchNorm becomes GroupNorm, or with `freeze_batch_norm` keeps the statistics that it has, which should
        come from public data. InstanceNorm loses its running statistics, and embeddings their `max_norm`.
        """
        module = copy.deepcopy(module)
        fixed = {layer: _fixed(path, layer, freeze_batch_norm) for path, layer in module.named_modules()}
        for layer in fixed:
            children = submodules_of(layer)
            children.update({name: fixed[child] for name, child in children.items() if child is not None})
        return fixed[module]

    @classmethod
    def fix_and_validate(cls, module: nn.Module, *, freeze_batch_norm: bool = False) -> nn.Module:
        """Return `fix(module)`, or raise if it still has a problem."""
        module = cls.fix(module, freeze_batch_norm=freeze_batch_norm)
        cls.validate(module, strict=True)
        return module

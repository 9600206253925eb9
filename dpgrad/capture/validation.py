"""Layers that cannot be trained privately as they are set up, and their repair."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from dpgrad._base.torch_private import BatchNormBase, InstanceNormBase, compiled_module_in, submodules_of
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.tracing.remedies import ONE_BY_ONE

#: The layers whose set-up is checked at every call, since `.train()` can change it.
CHECKED_LAYERS = (BatchNormBase, InstanceNormBase, nn.Embedding, nn.EmbeddingBag)

_FIX = "model = dpgrad.ModuleValidator.fix(model)"
_MAX_GROUPS = 32
_MIN_GROUP_SIZE_1D = 8
# timm's BatchNorms whose `forward` goes on to call their submodules `drop` and `act`.
_TIMM_NORMS = ("timm.layers.norm_act.BatchNormAct2d.forward", "timm.layers.norm_act.SyncBatchNormAct.forward")


def describe_layer(path: str, layer: nn.Module) -> str:
    """Return a layer's name for a message, given its `path` in the model."""
    kind = layer.original_name if isinstance(layer, torch.jit.ScriptModule) else type(layer).__name__
    return f"{path or 'the model'} ({kind})"


def layer_problem(label: str, layer: nn.Module, one_by_one: bool = False) -> str | None:
    """Return why calling `layer`, as it is now, would mix records or keep their values. None if it would not.

    `one_by_one` says that it is never trained on more than one record at a time.
    """
    if isinstance(layer, BatchNormBase) and layer.running_mean is None:
        if one_by_one:
            return None
        return (
            f"{label} has no running statistics, so each record's output depends on the others. "
            f"Replace it with GroupNorm: {_FIX}. With make_private(max_physical_batch_size=1) it may stay, and "
            "normalises each record by that record's own statistics."
        )
    if isinstance(layer, BatchNormBase) and layer.training and one_by_one:
        return (
            f"{label} is in training mode, so it keeps running statistics of the records, which would be saved "
            f"without noise. Call .eval() on it, or replace it with GroupNorm: {_FIX}."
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


class _FrozenThenActivation(_Frozen):
    """What takes the place of one of `_TIMM_NORMS`, if it is frozen."""

    drop: nn.Module
    act: nn.Module

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for child in self.children():
            child.train(mode)
        return self

    def forward(self, x: Tensor) -> Any:
        return self.act(self.drop(super().forward(x)))


class _GroupNormThenActivation(nn.GroupNorm):
    """What takes the place of one of `_TIMM_NORMS`."""

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Any:
        return self.act(self.drop(super().forward(x)))


def _has_activation(layer: nn.Module) -> bool:
    """Return whether `layer` is one of `_TIMM_NORMS`, or the frozen form of one."""
    forward = type(layer).forward
    return f"{forward.__module__}.{forward.__qualname__}" in _TIMM_NORMS or forward is _FrozenThenActivation.forward


def _group_norm_for(layer: BatchNormBase) -> nn.GroupNorm:
    """Return a GroupNorm that takes the place of `layer`, with the same weight and bias."""
    channels = layer.num_features
    max_groups = min(_MAX_GROUPS, channels)
    if isinstance(layer, nn.BatchNorm1d):
        # Its input may be [B, C], which a group of one channel would turn into zeros.
        max_groups = min(_MAX_GROUPS, channels // _MIN_GROUP_SIZE_1D)
    groups = max(max_groups, 1)
    while channels % groups != 0:
        groups -= 1
    kind = _GroupNormThenActivation if _has_activation(layer) else nn.GroupNorm
    norm = kind(groups, channels, eps=layer.eps, affine=layer.affine).train(layer.training)
    if layer.affine:
        norm.weight = layer.weight
        norm.bias = layer.bias
    if _has_activation(layer):
        norm.drop = layer.drop
        norm.act = layer.act
    return norm


def _fix_layer(path: str, layer: nn.Module, freeze_batch_norm: bool) -> nn.Module:
    """Return a replacement for `layer`, or `layer` itself, which is repaired in place if it needs that."""
    if isinstance(layer, BatchNormBase):
        stock = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, _Frozen)
        if not _has_activation(layer) and not any(type(layer).forward is kind.forward for kind in stock):
            raise DpgradError(
                f"{describe_layer(path, layer)} is a BatchNorm with its own forward, which a replacement would lose. "
                "Replace it yourself, or keep it in eval mode."
            )
        if not freeze_batch_norm or layer.running_mean is None:
            return _group_norm_for(layer)
        layer.__class__ = _FrozenThenActivation if _has_activation(layer) else _Frozen
        layer.training = False
        return layer
    if isinstance(layer, InstanceNormBase):
        layer.track_running_stats = False
        layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    elif isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        layer.max_norm = None
    return layer


def _first_problem(label: str, layer: nn.Module, one_by_one: bool) -> str | None:
    """Return the first reason why `layer` cannot be trained privately, or None. Its submodules are not looked at."""
    parameters = list(layer.parameters(recurse=False))
    if any(map(is_lazy, parameters)):
        return f"{label} has no weights yet. Run the model once on made-up input first."
    if any(parameter.requires_grad and parameter.is_complex() for parameter in parameters):
        return f"{label} has a complex parameter. Store it as a real one, with torch.view_as_real."
    if isinstance(layer, nn.DataParallel):
        return f"{label} splits the batch between threads. Pass its .module instead."
    return layer_problem(label, layer, one_by_one)


def _is_scripted(model: nn.Module) -> bool:
    """Return whether the whole of `model` is TorchScript, under whatever wrappers."""
    inner = model.module if isinstance(model, DistributedDataParallel) else compiled_module_in(model)
    return isinstance(model, torch.jit.ScriptModule) if inner is None else _is_scripted(inner)


def _problems(model: nn.Module, one_by_one: bool) -> list[str]:
    """Return the first problem of each layer. `one_by_one` is as for `layer_problem`."""
    problems = []
    if _is_scripted(model) and not one_by_one:
        problems.append(
            "The model is TorchScript, which dpgrad cannot see into. Pass the nn.Module that it was made from, if you "
            f"have it. {ONE_BY_ONE}"
        )
    for path, layer in model.named_modules():
        problem = _first_problem(describe_layer(path, layer), layer, one_by_one)
        if problem is not None:
            problems.append(problem)
    return problems


def refuse_problems(model: nn.Module, one_by_one: bool) -> None:
    """Raise if `model` has problems, and list them all. `one_by_one` is as for `layer_problem`."""
    problems = _problems(model, one_by_one)
    if problems:
        raise DpgradError("\n".join(problems))


class ModuleValidator:
    """Finds and repairs the problems that can be seen without running a model. `dpgrad.verify` finds the others."""

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[DpgradError]:
        """Return the problems that keep the layers of `module` from being trained privately.

        These are: a BatchNorm in training mode or without running statistics, an InstanceNorm that updates running
        statistics, an embedding with `max_norm`, a lazy layer that has not run yet, a trainable complex parameter,
        `nn.DataParallel`, and a model that is TorchScript as a whole. A layer's current mode counts, so call this on a
        model as it will be trained. Layers inside TorchScript are not inspected. With `max_physical_batch_size=1`,
        `make_private` accepts TorchScript and a BatchNorm without running statistics all the same.

        Args:
            module: The model. It is neither run nor changed.
            strict: Whether to raise if there is a problem, instead of returning it.

        Returns:
            An error for each layer that has a problem, which names the layer and says what to do.

        Raises:
            DpgradError: If `strict` is set and there are problems. It lists all of them.
            InvalidArgumentError: If `module` is not an `nn.Module`.
        """
        if not isinstance(module, nn.Module):
            raise InvalidArgumentError(f"The module must be a torch.nn.Module, not {type(module).__name__}.")
        if strict:
            refuse_problems(module, one_by_one=False)
            return []
        return [DpgradError(problem) for problem in _problems(module, one_by_one=False)]

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        """Return whether `validate` finds no problem.

        Args:
            module: The model. It is neither run nor changed.

        Raises:
            InvalidArgumentError: If `module` is not an `nn.Module`.
        """
        return not cls.validate(module)

    @classmethod
    def fix(cls, module: nn.Module, *, freeze_batch_norm: bool = False) -> nn.Module:
        """Return a repaired copy of `module`. Build the optimizer from the copy's parameters.

        Each BatchNorm becomes a GroupNorm with the same weight and bias, InstanceNorm loses its running statistics,
        and embeddings lose their `max_norm`. The other problems that `validate` finds are left as they are.

        Args:
            module: The model. It is not changed.
            freeze_batch_norm: Whether a BatchNorm instead keeps the running statistics that it has, and stays in eval
                mode for good. Those statistics should come from public data. One that has none is still replaced.

        Raises:
            DpgradError: If a BatchNorm has a `forward` of its own, which a replacement would lose. That of timm's
                `BatchNormAct2d` is known, and its activation is kept.
        """
        module = copy.deepcopy(module)
        replacements = {layer: _fix_layer(path, layer, freeze_batch_norm) for path, layer in module.named_modules()}
        for layer in replacements:
            children = submodules_of(layer)
            for name, child in list(children.items()):
                if child is not None:
                    children[name] = replacements[child]
        return replacements[module]

    @classmethod
    def fix_and_validate(cls, module: nn.Module, *, freeze_batch_norm: bool = False) -> nn.Module:
        """Return a repaired copy of `module`, as `fix` does, after checking that no problem is left in it.

        Args:
            module: The model. It is not changed.
            freeze_batch_norm: As for `fix`.

        Raises:
            DpgradError: If `fix` raises, or if the copy still has a problem.
        """
        module = cls.fix(module, freeze_batch_norm=freeze_batch_norm)
        cls.validate(module, strict=True)
        return module

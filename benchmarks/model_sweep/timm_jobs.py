"""A small job for each of timm's families, which are its modules."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.model_sweep.judge import Job, Tensors

_CLASSES = 5
_MOST_PARAMETERS = 100_000_000
# Words in the names of models, from the smallest size up.
_SIZES = (
    *("test", "zepto", "atto", "femto", "pico", "nano", "xxs", "xxtiny", "xtiny", "xs", "tiny", "ti", "t", "mini"),
    *("050", "b0", "s0", "m0", "n0", "d0", "18", "26", "small", "s", "s12", "s18", "b1", "base"),
)
# The arguments by which families take their depth. Two blocks in a stage may differ, as shifted windows do.
_DEPTHS: tuple[dict[str, Any], ...] = ({"depth": 2}, {"depths": (2, 1, 1, 1)}, {"layers": (2, 1, 1, 1)}, {})


def _size_rank(name: str) -> int:
    """Return a number that is lower for a model whose name says that it is smaller."""
    words = {*name.split("_"), *re.findall(r"[a-z]+|\d+", name)}
    return next((rank for rank, word in enumerate(_SIZES) if word in words), len(_SIZES))


def _cross_entropy(model: nn.Module, batch: Tensors) -> Tensor:
    return F.cross_entropy(model(batch["images"]), batch["labels"])


def _build(name: str, side: int | None, options: dict[str, Any], records: int) -> Job:
    model = timm.create_model(name, pretrained=False, num_classes=_CLASSES, **options)
    size = sum(p.numel() for p in model.parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"its smallest model has {size:,} parameters")
    shape = (3, side, side) if side else model.pretrained_cfg["input_size"]
    batch = {"images": torch.randn(records, *shape), "labels": torch.randint(_CLASSES, (records,))}
    return Job(model, batch, _cross_entropy)


def architectures() -> list[str]:
    """Return the families."""
    return [family for family in sorted(timm.list_modules()) if timm.list_models(module=family)]


def builders(family: str, records: int) -> list[Callable[[], Job]]:
    """Return the ways to build a job for the smallest model of `family`, from the cheapest to the model as it is."""
    name = min(timm.list_models(module=family), key=_size_rank)
    ways: list[tuple[int | None, dict[str, Any]]] = []
    for depth in _DEPTHS:
        ways += [(64, {"img_size": 64, **depth}), (64, depth)]
    ways += [(96, {}), (None, {})]
    return [partial(_build, name, side, options, records) for side, options in ways]

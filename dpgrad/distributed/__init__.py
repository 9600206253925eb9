"""What ranks tell each other: the collectives, and the shards and buckets that they work on."""

from importlib import import_module
from typing import Any

__all__ = ["DifferentiallyPrivateDistributedDataParallel"]


def __getattr__(name: str) -> Any:
    # Release 0.1 exports this class here, as Opacus does. It is defined in `dpgrad.models`, which imports this package.
    if name in __all__:
        return getattr(import_module("dpgrad"), name)
    raise AttributeError(f"module 'dpgrad.distributed' has no attribute {name!r}")

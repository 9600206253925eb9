"""Private training inside other libraries' training loops. Each module needs the extra of its name."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Import a trainer's module on first use, so that `import dpgrad` is enough to reach it."""
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")

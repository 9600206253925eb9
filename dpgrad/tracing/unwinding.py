"""Leaving the thread as it was found, even if Ctrl-C strikes in the middle of a clean-up.

A `with` block or a `finally` clause can itself be interrupted. So each temporary change is written in a log before it
is made, and each way into dpgrad goes through `unwinding`, which finishes whatever an exception has cut short.
"""

import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch

Result = TypeVar("Result")

# torch sets these while any dispatch mode is on, and torch.compile does nothing while they are set.
_MODE_FLAGS = [name for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_") and value is False]
# These modules keep a change in force for as long as a generator of theirs lives.
_GENERATOR_OWNERS = ("contextlib", "torch.utils.checkpoint")


class _Log(threading.local):
    def __init__(self) -> None:
        self.undos: list[Callable[[], object]] = []


_log = _Log()


class undoing:
    """A block after which `undo` is called. Make the change inside it. `undo` must be safe to call twice."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        self._depth = len(_log.undos)
        _log.undos.append(self._undo)

    def __exit__(self, *error: Any) -> None:
        _undo_to(self._depth)


def _undo_to(depth: int) -> None:
    undos = _log.undos
    while len(undos) > depth:
        undos[-1]()
        undos.pop()


def leave_function_modes(depth: int) -> None:
    """Leave torch function modes until `depth` are left."""
    while torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()


class _TorchState:
    """The switches that torch keeps for each thread, and that dpgrad changes for a moment."""

    def __init__(self) -> None:
        self.grad_enabled = torch.is_grad_enabled()
        self.function_state = torch._C._get_torch_function_state()  # type: ignore[attr-defined]
        self.function_modes = torch._C._len_torch_function_stack()
        self.dispatch_modes = torch._C._len_torch_dispatch_stack()
        self.mode_flags = [getattr(_python_dispatch, name) for name in _MODE_FLAGS]

    def restore(self) -> None:
        leave_function_modes(self.function_modes)
        while torch._C._len_torch_dispatch_stack() > self.dispatch_modes:
            torch._C._pop_torch_dispatch_stack(None)
        vars(_python_dispatch).update(zip(_MODE_FLAGS, self.mode_flags, strict=True))
        with _python_dispatch.BaseTorchDispatchMode():
            pass  # Leaving a mode hands the flags on to torch's C++ side.
        with torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(self.grad_enabled)
        torch._C._set_torch_function_state(self.function_state)  # type: ignore[attr-defined]


def _close_generators(error: BaseException) -> None:
    """Let a generator that was interrupted finish now, and not whenever the traceback is dropped."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") in _GENERATOR_OWNERS:
            frame.clear()


def unwinding(function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`. If it raises, undo every temporary change that it has made."""
    depth, state = len(_log.undos), _TorchState()
    try:
        return function(*args)
    except BaseException as error:
        _close_generators(error)
        _undo_to(depth)
        state.restore()
        raise

"""Turning the shortcuts off, so that every operator reaches the tracer."""

from collections.abc import Iterator
from contextlib import contextmanager

from dpgrad.tracing.scope import current
from dpgrad.tracing.unwinding import undoing


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Take no shortcut in this thread inside the block."""
    before = current.takes_shortcuts

    def put_back() -> None:
        current.takes_shortcuts = before

    with undoing(put_back):
        current.takes_shortcuts = False
        yield

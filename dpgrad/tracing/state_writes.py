"""Keeping values of the records out of parameters and buffers, where they would be saved without noise."""

from collections.abc import Collection, Iterator
from itertools import chain
from weakref import WeakSet

from torch import Tensor, nn

from dpgrad._base.torch_private import buffers_of, submodules_of
from dpgrad.distributed.shards import is_sharded
from dpgrad.errors import DpgradError
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import notes_on, tag_of
from dpgrad.tracing.tags import is_private

_WRITES_KEY = "_dpgrad_writes"

#: The wrapped models.
guarded: WeakSet[nn.Module] = WeakSet()


def state_error(name: str, writer: str) -> DpgradError:
    """Return the refusal of a write of private values into the buffer or parameter `name`."""
    return DpgradError(
        f"{writer} writes values computed from the records into {name!r}, where they would be saved without noise. "
        "Turn that update off, for example with .eval(), and set the value from public data."
    )


def _with_storage(named: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yield the named tensors that have a storage of their own, which sparse and sharded ones do not."""
    for name, state in named:
        if not state.is_sparse and not is_sharded(state):
            yield name, state


def refuse_write_to_state(tensor: Tensor) -> None:
    """Raise if `tensor` shares memory with a parameter or buffer of the running model, or else of any wrapped one."""
    if tensor.is_sparse:
        return
    storage = tensor.untyped_storage()
    models = list(guarded) if current.scope is None else [current.scope.root]
    for model in models:
        for name, state in _with_storage(chain(model.named_buffers(), model.named_parameters())):
            if state.untyped_storage() is storage:
                error = state_error(name, where())
                if current.scope is not None:
                    current.scope.refusal = error
                raise error


def count_write(tensor: Tensor) -> None:
    """Note that an operator has written to the memory of `tensor`. Its version misses a write through `.data`."""
    notes = notes_on(tensor)
    notes[_WRITES_KEY] = notes.get(_WRITES_KEY, 0) + 1


def write_count(tensor: Tensor) -> int:
    """Return how often `count_write` has been called for the memory of `tensor`."""
    count: int = notes_on(tensor).get(_WRITES_KEY, 0)
    return count


def refuse_private_state(parameters: Collection[Tensor]) -> None:
    """Raise if a buffer of a model that has any of `parameters` has been replaced by values of the records."""
    for model in list(guarded):
        if not any(map(_is_private_state, _buffers_in(model))):
            continue
        if set(parameters).isdisjoint(model.parameters()):
            continue
        for name, buffer in model.named_buffers():
            if _is_private_state(buffer):
                raise state_error(name, "The training loop")


def _is_private_state(buffer: Tensor | None) -> bool:
    return buffer is not None and not buffer.is_sparse and not is_sharded(buffer) and is_private(tag_of(buffer))


def _buffers_in(model: nn.Module) -> list[Tensor | None]:
    """Return the buffers of `model`. It runs in every step, where `model.buffers()` would build each module's name."""
    buffers: list[Tensor | None] = []
    modules = [model]
    seen = {id(model)}
    for module in modules:  # The list grows on the way.
        buffers += buffers_of(module).values()
        for _, child in submodules_of(module).items():  # A scripted module's children have no `values()`.
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return buffers

"""What this thread is doing: the call of a wrapped model that it is in, if any, and the batch that it works on."""

import inspect
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn

from dpgrad._base.torch_private import in_backward, is_forward_grad_enabled
from dpgrad.tracing.addresses import Address
from dpgrad.tracing.lone import needs_no_rules
from dpgrad.tracing.tags import Batch, Readings, Rows, Tag


class Scale(NamedTuple):
    """A plain number by which a model has multiplied or divided values of its records: see `scales.py`."""

    #: The position of the one record that it was applied to, or None if it was applied to several at once.
    position: int | None
    #: Its magnitude, as a divisor.
    divisor: float
    #: Whether it was written as a division of a total over records.
    divides_total: bool
    has_gradient: bool


@dataclass
class Scope:
    """One outermost call of a wrapped module."""

    #: The module that was called.
    root: nn.Module
    #: The records that it was called on, if they are known.
    batch: Batch | None
    #: Whether the call's operators are traced.
    traced: bool
    #: The names of the modules that are running, outermost first.
    layers: list[str] = field(default_factory=list)
    #: The layers that have read numbers of the records out of torch. The keys serve as an ordered set.
    escapes: dict[str, None] = field(default_factory=dict)
    #: Whether they have read whole tensors, as `.numpy()` does and `.item()` does not.
    left_in_bulk: bool = False
    #: Whether any of those whole tensors held floating-point numbers.
    left_as_reals: bool = False
    #: The layer that has since used a tensor that was made outside torch.
    came_back: str | None = None
    #: What `data_ptr()` has returned for tensors of the records.
    addresses: tuple[Address, ...] = ()
    #: What the call has seen of the parts that it has taken its batch apart into.
    readings: dict[Batch, Readings] = field(default_factory=dict)
    #: Whether the records are lists of different sizes, or the call has seen another difference between them.
    records_differ: bool = False
    #: Whether it has treated its records in different ways, for which only the probe can vouch.
    relies_on_probe: bool = False
    #: The numbers that it has scaled them by, since it has read values or sizes of theirs.
    scales: list[Scale] = field(default_factory=list)
    #: By the `id` of the `notes_on` each buffer, the digest of the first write of a record into it.
    first_writes: dict[int, int] = field(default_factory=dict)
    #: The `Filling` of each buffer with the axes of a batch of images that the call has filled record by record.
    canvases: list[Any] = field(default_factory=list)
    #: A doubt about all of the call's results.
    doubt: str | None = None
    #: Whether the records have met a tensor that gets an ordinary gradient, or have been given a hook. The model may
    #: then run a backward pass and read a gradient, whose tag follows from those of what later operators have saved.
    may_read_gradients: bool = False
    #: The sequence number of the last autograd node that the call made.
    last_node: int | None = None
    #: The pack hooks of the checkpoints that the call has met, held weakly since each keeps its checkpoint's inputs.
    checkpoint_hooks: WeakSet[Any] = field(default_factory=WeakSet)
    #: One `wrapper(function, *args, **kwargs)` for each running layer with a sampler, outermost first. It makes that
    #: call with the layer's parameters detached. A checkpoint that begins now must recompute through all of them.
    wrappers: tuple[Callable[..., Any], ...] = ()
    #: The parameters' casts for autocast, by the `id` of the `notes_on` their memory. A write to that drops them.
    cast_weights: dict[int, dict[Any, tuple[torch.Tensor, torch.Tensor]]] = field(default_factory=dict)
    #: Whether the call is on a lone record, or on an empty draw's stand-ins for one, so that nothing is captured.
    is_lone: bool = field(init=False)
    #: The tracer's refusal of a write into saved state. TorchScript hands that on as a `RuntimeError`.
    refusal: Exception | None = None

    def __post_init__(self) -> None:
        self.is_lone = self.batch is not None and needs_no_rules(self.batch)


#: Calls the module in the given scope, on (args, kwargs).
Forward = Callable[[Scope, Any], Any]


class Read(NamedTuple):
    """A number that was read from a whole batch."""

    number: float
    #: The layer or the line of code that read it.
    reader: str
    #: Whether it is neither a sum nor a mean over the records, as a maximum is. Logs seldom read such a number.
    is_mixed: bool
    #: What each record has added to it, if it is a plain total such as a count.
    terms: torch.Tensor | None

    def is_even(self) -> bool:
        """Return False for a total to which the records are known to add different amounts. This may wait."""
        return self.terms is None or bool((self.terms == self.terms[0]).all())


class _Current(threading.local):
    """The tracer's state in one thread."""

    #: The call of a wrapped model that is running, or None in the training loop.
    scope: Scope | None = None
    #: Whether the running call can be made again without its guesses.
    may_retry = False
    #: Set when a tensor that carries gradients turns out not to have the rows guessed for it.
    misguessed = False
    #: The batch of the last outermost call.
    last_batch: Batch | None = None
    #: The private loader's batch that was last worked on.
    drawn: Batch | None = None
    #: The last few numbers that were read from a whole batch since the last backward pass.
    numbers: Sequence[Read] = ()
    #: While a graph is being proved for the compiler, each (tensor, rows) that `varies_by_record` has to read.
    place_questions: list[Any] | None = None
    #: Whether common calls may skip the tracer: see `dpgrad.capture.shortcuts`.
    takes_shortcuts = True
    #: While `verify` runs a model, the calls that it has made of declared kernels: see `declared_calls.py`.
    declared_calls: list[Any] | None = None
    #: The `KernelWatch` of the innermost declared layer or `autograd.Function` that is running.
    kernel_watch: Any = None


current = _Current()


@dataclass
class _Process:
    """The tracer's state that all threads share."""

    #: The private loader's batch that any thread has last worked on.
    drawn: Batch | None = None


_process = _Process()


def in_autograd_thread() -> bool:
    """Return whether this is a thread of autograd's own, in which a GPU's part of a backward pass runs."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def note_work_on(batch: Batch) -> bool:
    """Return whether a private loader drew `batch`. If so, make the whole of it the batch that is being worked on."""
    whole = batch.whole
    if whole.piece is None:
        return False
    current.drawn = _process.drawn = whole
    return True


def drawn_batch(tag: Tag | None) -> Batch | None:
    """Return the private loader's batch that a value with `tag` comes from, and note that it is being worked on.

    If the tag names no such batch, return the one that was last worked on, unless a step has released its draw.
    """
    if isinstance(tag, Rows) and note_work_on(tag.batch):
        return current.drawn
    # Autograd's thread has not seen the loop's work, and does not say which thread it works for.
    batch = _process.drawn if in_backward() and in_autograd_thread() else current.drawn
    draw = None if batch is None else batch.draw
    if draw is None or draw.spent:
        return None
    return batch


def in_custom_function() -> bool:
    """Return whether this is the forward of a custom autograd.Function, such as a reentrant checkpoint's first run.

    Nothing that is computed there has `requires_grad`, and yet a gradient may go back through it, unseen by the tracer.
    """
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def user_frame() -> FrameType | None:
    """Return the innermost frame that is running neither dpgrad's code nor torch's."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package not in ("dpgrad", "torch"):
            return frame
        frame = frame.f_back
    return None


def where() -> str:
    """Name the running layer, or outside a model the user's line of code, for a message."""
    scope = current.scope
    if scope is not None and scope.layers:
        return scope.layers[-1]
    frame = user_frame()
    if frame is None:
        return "the code around the model"
    file_name = os.path.basename(frame.f_code.co_filename)
    return f"{frame.f_code.co_name} ({file_name}, line {frame.f_lineno})"

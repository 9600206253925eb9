"""The samples in torch's OpInfo and ModuleInfo databases, as calls that can be made on any number of records.

The databases are in `torch.testing._internal`, which needs the package expecttest.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpgrad._base.containers import substitute, tensors_in

# The oracle makes one backward pass for each record, so larger samples are slow. They show nothing new.
_MOST_RECORDS = 32
_MOST_VALUES = 20_000
# These return memory that nothing has written to, so two calls cannot be compared.
_UNINITIALISED = ("empty", "resize")


class Sample(NamedTuple):
    """One call of an operator or a module. The first tensor among its arguments is the *input*."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    def record_axes(self, most: int) -> list[int]:
        """Return those of the input's first `most` axes that could hold several records."""
        tensors = self.tensors
        if not tensors or any(t.layout is not torch.strided or t.numel() > _MOST_VALUES for t in tensors):
            return []
        first = tensors[0]
        return [axis for axis, size in enumerate(first.shape[:most]) if 2 <= size <= _MOST_RECORDS and first.numel()]

    def layouts(self, axis: int) -> list[dict[int, int]]:
        """Return the ways in which the tensors might hold records, if the input has them on `axis`.

        Each maps a tensor's position to its axis of records. All records share the tensors that it leaves out.
        """
        first = self.tensors[0]

        def lined_up(axis_of: Callable[[Tensor], int]) -> dict[int, int]:
            axes = {position: (axis_of(tensor), tensor) for position, tensor in enumerate(self.tensors)}
            fitting = {position: own for position, (own, tensor) in axes.items() if 0 <= own < tensor.ndim}
            return {position: own for position, own in fitting.items() if self.tensors[position].shape[own] == records}

        records = first.shape[axis]
        from_front = lined_up(lambda tensor: axis)
        from_back = lined_up(lambda tensor: axis + tensor.ndim - first.ndim)
        first_two = {position: own for position, own in from_front.items() if position < 2}
        layouts = [from_front, from_back, first_two, {0: axis}]
        return [layout for place, layout in enumerate(layouts) if layout not in layouts[:place]]


class AroundSample(nn.Module):
    """A model that makes a sample's call on the records that it is given, with parameters before and in it.

    Each real tensor of the records is first multiplied by trainable ones, which keeps it in the operator's domain.
    The tensors that all records share are parameters if the sample asks for their gradients, and otherwise buffers.
    """

    def __init__(self, sample: Sample, layout: dict[int, int]) -> None:
        super().__init__()
        self.function = sample.function
        self.layout = layout
        self.arguments = substitute(Tensor.detach, sample.args), substitute(Tensor.detach, sample.kwargs)
        #: What the results are multiplied by, once `add_gain` has been called.
        self.gain: Tensor | None = None
        for position, tensor in enumerate(sample.tensors):
            if position in layout:
                ones = torch.ones(tensor.select(layout[position], 0).shape, dtype=tensor.dtype)
                value = ones if tensor.requires_grad else None
            else:
                value = tensor.detach().clone()
            if tensor.requires_grad:
                self.register_parameter(f"tensor{position}", nn.Parameter(value))
            else:
                self.register_buffer(f"tensor{position}", value)
        self.tensor_count = len(sample.tensors)

    def add_gain(self) -> None:
        """Multiply the results by a parameter. That is not for a loss, which would then be in no record's rows."""
        self.gain = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, *batch: Tensor) -> list[Tensor]:
        """Return the call's results. `batch` has the tensors of the layout, each with its records on axis 0."""
        rows_by_position = dict(zip(self.layout, batch, strict=True))
        tensors = []
        for position in range(self.tensor_count):
            own = getattr(self, f"tensor{position}")
            if position in rows_by_position:
                rows = rows_by_position[position]
                scaled = rows.clone() if own is None else rows * own
                own = scaled.movedim(0, self.layout[position]).contiguous()
            tensors.append(own)
        remaining = iter(tensors)
        args, kwargs = (substitute(lambda _: next(remaining), part) for part in self.arguments)
        results = [out for out in tensors_in(self.function(*args, **kwargs)) if out.numel()]
        return [_as_reals(out) if self.gain is None else _as_reals(out) * self.gain for out in results]


def _as_reals(out: Tensor) -> Tensor:
    if out.layout is not torch.strided:
        out = out.to_dense()
    return out.real.double() + 0.5 * out.imag.double() if out.is_complex() else out.double()


def batch_of(sample: Sample, layout: dict[int, int]) -> list[Tensor]:
    """Return the tensors that `AroundSample` takes."""
    return [sample.tensors[position].detach().movedim(axis, 0).contiguous() for position, axis in layout.items()]


@cache
def databases() -> dict[str, Callable[[], Iterator[Sample]]]:
    """Return a function that yields the samples of each operator and each module that takes float64 on a CPU."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    entries: dict[str, Callable[[], Iterator[Sample]]] = {}
    for info in op_db:
        is_skipped = any(word in info.name for word in _UNINITIALISED)
        if torch.float64 in info.supported_dtypes("cpu") and not is_skipped:
            entries[info.full_name] = partial(_operator_samples, info)
    for info in module_db:
        if torch.float64 in info.dtypes:
            entries[info.name] = partial(_module_samples, info)
    return entries


def _operator_samples(info: Any) -> Iterator[Sample]:
    for given in info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd):
        yield Sample(info.op, (given.input, *given.args), dict(given.kwargs))


def _module_samples(info: Any) -> Iterator[Sample]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=True, training=training)
        for given in inputs:
            if given.forward_input is None:
                continue
            module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
            sample = Sample(module.double().train(training), given.forward_input.args, given.forward_input.kwargs)
            if info.is_lazy:
                module(*sample.args, **sample.kwargs)  # This gives its parameters their shapes.
            yield sample

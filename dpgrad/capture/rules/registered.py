"""The user's own rules for whole layers."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dpgrad._base.containers import substitute
from dpgrad._base.torch_private import (
    CALL_IMPL,
    disable_torch_function,
    forward_hooks_of,
    forward_pre_hooks_of,
    parameters_of,
)
from dpgrad.capture.repeatable import leaving_no_trace
from dpgrad.capture.sources import find_source
from dpgrad.capture.taps import tap
from dpgrad.errors import DpgradError, InvalidArgumentError
from dpgrad.grad_samplers.sample_grads import DenseGrads, SampleGrads, widen
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, by_record, is_private, keep_record
from dpgrad.tracing.tracer import untraced
from dpgrad.tracing.unwinding import undoing

Sampler = TypeVar("Sampler", bound=Callable[[Any, list[Any], Tensor], Mapping[Any, Tensor]])

_samplers: dict[type, Callable[[Any, list[Any], Tensor], Mapping[Any, Tensor]]] = {}


def register_grad_sampler(layer_type: type[nn.Module] | Sequence[type[nn.Module]]) -> Callable[[Sampler], Sampler]:
    """Return a decorator that makes `fn(layer, activations, backprops)` the rule for layers of exactly this type.

    `activations` lists the arguments of the layer's `forward`, and `backprops` is its output's gradient, with
    their rows on axis 0. `fn` returns `{parameter: [rows, *parameter.shape]}` for the layer's own parameters.
    """
    types = list(layer_type) if isinstance(layer_type, Sequence) else [layer_type]
    if not all(isinstance(each, type) and issubclass(each, nn.Module) for each in types):
        raise InvalidArgumentError(
            f"register_grad_sampler takes a subclass of nn.Module or a list of them, not {layer_type!r}."
        )

    def register(sampler: Sampler) -> Sampler:
        _samplers.update(dict.fromkeys(types, sampler))
        return sampler

    return register


def has_sampler(layer: nn.Module) -> bool:
    """Return whether a registered rule describes what calling `layer` does. Hooks could change that."""
    return type(layer) in _samplers and not (forward_hooks_of(layer) or forward_pre_hooks_of(layer))


def _call_detached(layer: nn.Module, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parameters: dict[str, Any] = parameters_of(layer)
    own = {name: parameters[name] for name in names}
    scope = current.scope
    assert scope is not None
    round_trip = scope.left_in_bulk, scope.left_as_reals, scope.came_back

    def put_back() -> None:
        parameters.update(own)
        # The rule vouches for what the layer does outside torch. The probe still judges it by its results.
        scope.left_in_bulk, scope.left_as_reals, scope.came_back = round_trip

    with undoing(put_back):
        parameters.update({name: parameter.detach() for name, parameter in own.items()})
        return getattr(type(layer), CALL_IMPL)(layer, *args, **kwargs)


def _is_guess(tag: Tag | None) -> bool:
    return isinstance(tag, Rows) and tag.guess


def _without_guess(tensor: Tensor) -> Tensor:
    with disable_torch_function(), untraced():
        return tensor.clone() if _is_guess(tag_of(tensor)) else tensor


def _is_misguessed(layer: nn.Module, arguments: Any, given: Tensor, out: Tensor, rows: Rows, opaque: bool) -> bool:
    """Return whether the argument `given` has guessed rows that the layer does not use as the records' rows."""
    guess = tag_of(given)
    if not isinstance(guess, Rows) or not guess.guess or guess.axis is None or not given.is_floating_point():
        return False
    # A guess matters only if the sampler would get its axis moved, or if its gradient passes through unseen.
    unseen = opaque and given.requires_grad
    if guess.axis == 0 and not unseen:
        return False
    # The layer may be opaque, so it runs again with NaN in the first record's rows, to see where that turns up.
    with torch.no_grad(), untraced(), leaving_no_trace(layer):
        marked = torch.where(keep_record(torch.ones_like(given), guess, 0) > 0, torch.nan, given)
        args, kwargs = (substitute(lambda t: marked if t is given else t.clone(), part) for part in arguments)
        reached = (layer.forward(*args, **kwargs).isnan() & ~out.isnan()).int()
        misguessed = bool(reached.sum() > keep_record(reached, rows, 0).sum())
    if misguessed and unseen:
        raise DpgradError(
            f"{where()} takes a trainable tensor that all records share, and its sampler covers only its own "
            "parameters. Apply that tensor outside the layer, or make it one of the layer's parameters."
        )
    return misguessed


def _vouched_rows(out: Tensor, given: Tensor, rows: Rows) -> Rows | None:
    """Return the rows of an opaque layer's output, from its argument `given`; None if sizes leave them in doubt."""
    if rows.axis is None:
        return rows
    fitting = [axis for axis, size in enumerate(out.shape) if size == given.shape[rows.axis]]
    if rows.axis in fitting and (rows.axis == 0 or out.ndim == given.ndim):
        return rows
    return rows.on(fitting[0]) if len(fitting) == 1 else None


def call_with_sampler(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `layer`, and have its registered rule give the gradients of its own parameters."""
    own = {name: p for name, p in parameters_of(layer).items() if p is not None and p.requires_grad}
    sources = list(filter(None, map(find_source, dict.fromkeys(own.values()))))
    bound = inspect.signature(layer.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    values = [*bound.args, *bound.kwargs.values()]
    tensors = {place: value for place, value in enumerate(values) if isinstance(value, Tensor)}
    with disable_torch_function():
        tags = {place: tag_of(tensor) for place, tensor in tensors.items()}
    with_rows = [(tensors[place], tag) for place, tag in tags.items() if isinstance(tag, Rows) and not tag.guess]
    if sources and not any(map(is_private, tags.values())):
        # A sampler is written for a batch, and guessed rows may be none. Without them, the output is a source.
        args, kwargs = substitute(_without_guess, args), substitute(_without_guess, kwargs)
    if not sources or not with_rows or any(isinstance(tag, Mixed) for tag in tags.values()):
        return getattr(type(layer), CALL_IMPL)(layer, *args, **kwargs)
    first, given = with_rows[0]
    name, sampler = where(), _samplers[type(layer)]
    out = _call_detached(layer, list(own), args, kwargs)
    if not isinstance(out, Tensor):
        raise DpgradError(f"{name} has a registered sampler, so it must return one tensor, not {type(out).__name__}.")
    default_axis = int(not sources[0].tracked_parameters[0].conventions.batch_first)
    values = [None if place in tensors else value for place, value in enumerate(values)]
    places = list(tensors)

    def rows_first(tensor: Tensor, tag: Any) -> Tensor:
        if not isinstance(tag, Rows) or tensor.ndim <= default_axis:
            return tensor
        return tensor.movedim(default_axis if tag.axis is None else tag.axis, 0)

    def rule(grad: Tensor, *saved: Tensor) -> Iterator[SampleGrads]:
        assert isinstance(rows, Rows)
        activations, backprops = list(values), rows_first(grad, rows)
        for place, tensor in zip(places, saved, strict=True):
            activations[place] = rows_first(tensor, tags[place])
        found = sampler(layer, activations, backprops) if rows.batch.size else {}
        for source in sources:
            shape = (len(backprops), *source.tensor.shape)
            grads = found.get(source.tensor) if rows.batch.size else grad.new_zeros(shape)
            if grads is None or grads.shape != shape:
                source.tracked_parameters[0].refuse(
                    f"The sampler of {name} must return a tensor of shape {shape} for {source.name}, "
                    f"and returned {None if grads is None else tuple(grads.shape)}."
                )
            yield DenseGrads(by_record(widen(grads), rows if rows.axis is None else rows.on(0)).sum(1))

    with disable_torch_function():
        rows = tag_of(out)
        opaque = rows is None or _is_guess(rows) or (isinstance(rows, Mixed) and rows.unknown)
        if opaque:
            # dpgrad could not follow the layer, and the rule vouches for it.
            out, rows = out.clone(), _vouched_rows(out, first, given)
            set_tag(out, rows)
        if not isinstance(rows, Rows):
            set_tag(out, Mixed(f"the output of {name} does not have a row for each record"))
            return tap(out, given, sources, rule, *tensors.values())
        for place, tensor in tensors.items():
            if _is_misguessed(layer, (args, kwargs), tensor, out, rows, opaque):
                tags[place] = None
        return tap(out, rows, sources, rule, *tensors.values())

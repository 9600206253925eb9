"""The `compile` argument of `make_private`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dpgrad._base.checks import positive_integer
from dpgrad._base.torch_private import backend_of, bound_backend
from dpgrad.errors import InvalidArgumentError

# These drop guards, which are what tells dpgrad that a model has changed.
_UNSAFE_OPTIONS = ("guard_filter_fn", "use_aoti")


@dataclass(frozen=True)
class CompileOptions:
    """What the user asked of `torch.compile`."""

    #: Compiles one graph: `backend(graph_module, example_inputs)`. The mode and the options are bound in it.
    backend: Callable[..., Any]
    #: As for `torch.compile`. The axis that holds the records is dynamic unless this is False.
    dynamic: bool | None = None
    #: Whether a part of the model that cannot be compiled is an error, and not a reason to run it eagerly.
    fullgraph: bool = False
    #: How often one module may be compiled, or None for torch's own limit.
    recompile_limit: int | None = None


def parse_compile(value: Any) -> CompileOptions | None:
    """Return the options that `compile=value` stands for, or None if nothing is to be compiled."""
    if value is False or value is None:
        return None
    if isinstance(value, CompileOptions):
        return value
    if value is True:
        value = {}
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(
            f"compile must be True, False or a dict of torch.compile's keywords, such as "
            f'{{"backend": "aot_eager"}}, not {value!r}.'
        )
    _check_keywords(value)
    if value.get("disable"):
        return None
    backend = _backend_for(value)
    return CompileOptions(backend, value.get("dynamic"), value.get("fullgraph", False), value.get("recompile_limit"))


def options_in_force(callback: Any) -> CompileOptions | None:
    """Return the options of the user's own `torch.compile`, given what Dynamo calls for its frames."""
    if not callback:
        return None
    backend = backend_of(callback)
    return CompileOptions(backend, getattr(backend, "dynamic", None))


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    """Raise if torch.compile has no such keywords, or if a value has the wrong type."""
    known = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
    for name in keywords:
        if name not in known:
            raise InvalidArgumentError(f"compile has the key {name!r}, but torch.compile takes {', '.join(known)}.")
    for name in ("fullgraph", "disable"):
        if not isinstance(keywords.get(name, False), bool):
            raise InvalidArgumentError(f'compile["{name}"] must be True or False, not {keywords[name]!r}.')
    if not isinstance(keywords.get("dynamic"), (bool, type(None))):
        raise InvalidArgumentError(f'compile["dynamic"] must be True, False or None, not {keywords["dynamic"]!r}.')
    if keywords.get("recompile_limit") is not None:
        positive_integer('compile["recompile_limit"]', keywords["recompile_limit"])
    if keywords.get("shapes_spec") is not None:
        raise InvalidArgumentError('dpgrad marks the dynamic sizes itself, so leave compile["shapes_spec"] out.')


def _backend_for(keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the backend that torch.compile would use with these keywords."""
    backend = keywords.get("backend")
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise InvalidArgumentError(
            f'compile["backend"] is {backend!r}, which torch does not know. Use "inductor", "aot_eager", a callable, '
            "or another name from torch.compiler.list_backends()."
        )
    if not (backend is None or isinstance(backend, str) or callable(backend)):
        raise InvalidArgumentError(f'compile["backend"] must be a name or a callable, not {backend!r}.')
    mode = keywords.get("mode")
    options = keywords.get("options")
    if mode is not None and options is not None:
        raise InvalidArgumentError('compile takes "mode" or "options", but not both.')
    if not isinstance(options, (dict, type(None))):
        raise InvalidArgumentError(f'compile["options"] must be a dict, not {options!r}.')
    for name in _UNSAFE_OPTIONS:
        if name in (options or {}):
            raise InvalidArgumentError(f"dpgrad relies on all of torch's guards, so leave the option {name!r} out.")
    try:
        return bound_backend(backend or "inductor", mode, options, keywords.get("dynamic"))
    except (RuntimeError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(f"torch.compile does not accept compile={dict(keywords)!r}: {error}") from error

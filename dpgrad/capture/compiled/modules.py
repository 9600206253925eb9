"""What a wrapped module keeps in order to run compiled."""

from typing import Any

from torch import nn

from dpgrad._base.torch_private import submodules_of
from dpgrad.capture.compiled.options import CompileOptions
from dpgrad.capture.compiled.units import EAGER, Unit
from dpgrad.capture.rules.registered import has_sampler
from dpgrad.capture.validation import CHECKED_LAYERS, layer_problem
from dpgrad.tracing.scope import Scope


class CompiledModule:
    """Decides in each step whether one module's call may be compiled, and makes it if so."""

    def __init__(self, label: str, is_root: bool, options: CompileOptions, logged: set[str]) -> None:
        """`logged` has the reasons that have been given for running parts of the module's model eagerly."""
        self.options = options
        self._is_root = is_root
        self._unit = Unit(label, options, logged)
        #: Whether a layer inside it has a sampler or a problem. Compiled code would not call that layer's wrapping.
        self._needs_its_layers = False

    def refresh(self, module: nn.Module) -> None:
        """Look at the module as it is in this step. `include` must follow for each of its submodules."""
        has_problem = isinstance(module, CHECKED_LAYERS) and layer_problem(self._unit.label, module) is not None
        self._needs_its_layers = has_problem or has_sampler(module)

    def include(self, child: "CompiledModule") -> None:
        """Take account of a submodule that has been refreshed."""
        self._needs_its_layers |= child._needs_its_layers

    def call(self, module: nn.Module, scope: Scope, arguments: Any, is_sharded: bool) -> Any:
        """Return the result of the module's compiled call on (args, kwargs), or `EAGER`."""
        if not self._is_root and not submodules_of(module):
            return EAGER  # A graph for a single layer would cost more than it saves.
        problem = None
        if is_sharded:
            problem = "the model is sharded"
        elif self._needs_its_layers:
            problem = "one of its layers has a sampler, or is set up in a way that dpgrad refuses"
        return self._unit.call(module, scope, arguments, problem)

"""Checking that a model carries no Python number from its call on one part of a batch to its call on the next.

A running mean from `.item()` would let one chunk change all later ones. So would a count of the calls.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad._base.torch_private import disable_torch_function
from dpgrad.capture.reruns import RepeatedCall, any_differ, is_power_of_two, results_on
from dpgrad.tracing.scope import Forward, Scope
from dpgrad.tracing.unwinding import undoing

# By the `id` of a layer and the name of its attribute.
_Numbers = dict[tuple[int, str], float]


class KeptNumbers:
    """Follows the numbers among one model's attributes, and tests them the 1st, 2nd, 4th, ... time that they change."""

    def __init__(self) -> None:
        #: The `moment` of the batch on a part of which the model was last called, and its numbers after that call.
        self._moment: int | None = None
        self._numbers: _Numbers = {}
        self._changes = 0

    def check(self, forward: Forward, scope: Scope, arguments: Any, may_rerun: bool) -> str | None:
        """Return a doubt if the call on a part that `scope` describes depends on what earlier parts have left."""
        batch = scope.batch
        assert batch is not None
        if not torch.is_grad_enabled():
            return None
        earlier = self._numbers if self._moment == batch.whole.moment else {}
        now = dict(_numbers_in(scope.root))
        self._moment, self._numbers = batch.whole.moment, now
        changed = {key: value for key, value in earlier.items() if now.get(key, value) != value}
        if not changed:
            return None
        self._changes += 1
        if not is_power_of_two(self._changes):
            return None

        call = RepeatedCall(forward, scope.root, batch, arguments, scope.scales)
        runs = [_results_with(call, numbers) for numbers in (now, changed)] if may_rerun else [None, None]
        if runs[0] is None or runs[1] is None:
            # Without a rerun, only a model that reads the records is in doubt. Many others count their calls.
            matters = bool(scope.escapes)
        else:
            with disable_torch_function():
                pairs = [pair for pair in zip(runs[0], runs[1], strict=False) if pair[0].shape == pair[1].shape]
                matters = any_differ(scope.root, [pair for pair in pairs if pair[0].is_floating_point()])
        if not matters:
            return None
        names = ", ".join(sorted({name for _, name in changed}))
        return (
            f"the model ({type(scope.root).__name__}) keeps a number ({names}) from its call on one part of the batch "
            "for the next, so one record may change the others' gradients"
        )


def _numbers_in(root: nn.Module) -> Iterator[tuple[tuple[int, str], float]]:
    for layer in root.modules():
        for name, value in vars(layer).items():
            if isinstance(value, (int, float)) and not isinstance(value, bool):
                yield (id(layer), name), value


def _results_with(call: RepeatedCall, numbers: _Numbers) -> list[Tensor] | None:
    """Return the outputs of `call` if the model begins it with `numbers`."""
    attributes = {id(layer): vars(layer) for layer in call.root.modules()}
    present = {(layer, name): attributes[layer][name] for layer, name in numbers}

    def assign(values: _Numbers) -> None:
        for (layer, name), value in values.items():
            attributes[layer][name] = value

    with undoing(lambda: assign(present)):
        assign(numbers)
        return results_on(call, torch.arange(call.batch.size, device="cpu"))

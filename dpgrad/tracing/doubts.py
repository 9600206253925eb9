"""Why a result that looks like each record's own may not be, and what dpgrad says about a step that uses it.

A tensor without a tag is not taken for a constant on that ground alone. It is doubted if it may hold values that have
left the tracer's sight, or if it sets the records apart by their place.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.tracing.escapes import may_have_come_back, reader_of
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import has_drawn_numbers, reads_values
from dpgrad.tracing.places import rejoins_unlike_parts, row_addresses, uses_places
from dpgrad.tracing.scope import current, drawn_batch, where
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows


class _ByPlace(str):
    """A doubt that lapses if the value turns out to be an address of the record's own rows."""


def unchecked(doubt: str) -> str:
    """Return the warning, and the line in the report, for a step that has `doubt`.

    `doubt` is a clause that says where the records left sight. It is saved, so it must hold no value of theirs.
    """
    return (
        f"A step was not checked: {doubt}. ε holds only if no record changes another's gradient there, which "
        "dpgrad.verify_step can check."
    )


def by_place(user: str) -> str:
    """Return the doubt about an untagged tensor that differs from record to record."""
    return _ByPlace(
        f"{user} uses a tensor that differs from record to record, and that dpgrad has not followed from the "
        "records, so it may depend on their place or rank in the batch"
    )


def came_back(exit_: str, user: str) -> str:
    """Return the doubt about an untagged value that is used after the records left sight at `exit_`."""
    return f"{exit_}, and {user} then uses a value that dpgrad has not followed"


def some_records(user: str) -> str:
    """Return the doubt about a loss on a part of a batch."""
    return f"{user} takes a loss from records that were picked by their place in the batch"


def is_random_treatment(inputs: list[Input], batch: Batch) -> bool:
    """Return whether records that the loop treats in different ways are taken to be augmented at random."""
    return not any(given.tensor.requires_grad for given in inputs) and has_drawn_numbers(batch)


def _inherited(call: Operation, inputs: list[Input]) -> str | None:
    for given in inputs:
        doubt = None if isinstance(given.tag, Mixed) else given.tag.doubt
        # In `rows[index + T * arange(B)]`, the place only leads each record to its own rows.
        is_integer_place = isinstance(doubt, _ByPlace) and given.tensor.dtype in (torch.int32, torch.int64)
        if doubt and not (is_integer_place and given.tensor is row_addresses(call, inputs)):
            return doubt
    return None


def doubt_about(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Rows | Pooled
) -> str | None:
    """Return the doubt about a call's result, which the operator's rule has given `tag`."""
    if doubt := _inherited(call, inputs) or (current.scope and current.scope.doubt):
        return doubt
    parts = [given.tag.batch for given in inputs if isinstance(given.tag, Rows) and given.tag.batch.part_of]
    if not parts and not constants and current.scope is not None:
        return None
    batch = drawn_batch(inputs[0].tag)
    if batch is None or batch.size < 2:
        return None
    name = f"`{call.operator.name}` in "
    if parts and isinstance(tag, Pooled):
        return some_records(name + where())
    if len(parts) > 1 and rejoins_unlike_parts(inputs) and not is_random_treatment(inputs, batch):
        return f"{name}{where()} puts together records that were treated in different ways, by their place in the batch"
    if current.scope is None:
        if reader := reader_of(call.operator.name, call.numbers):
            return f"{reader} reads a number from the whole batch, and {name}{where()} uses an equal one"
        for constant in constants:
            if reads_values(call, constant) and (exit_ := may_have_come_back(batch, constant.tensor)):
                return came_back(exit_, name + where())
    if constants and uses_places(call, inputs, constants, out, batch):
        return by_place(name + where())
    return None


def doubt_about_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Return the doubt about a call in the training loop, if a Python number in it may come from the whole batch."""
    batch = drawn_batch(None)
    if batch is None or batch.size < 2 or not (batch.left or batch.number_left):
        return None
    for value in (*args, *kwargs.values()):
        if isinstance(value, (float, np.number)) and (exit_ := may_have_come_back(batch, value)):
            return came_back(exit_, f"`{getattr(func, '__name__', func)}` in {where()}")
    return None

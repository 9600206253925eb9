"""Why a result that looks like each record's own may not be, and what dpgrad says about a step that uses it.

A *doubt* is a clause that gives the reason. It travels with a tag, and a step whose gradient it reaches is unchecked.

Having no tag does not prove that a tensor is a constant. An untagged tensor raises a doubt if it may hold values that
the tracer lost track of, or if it sets the records apart by their place.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpgrad.tracing.escapes import may_have_come_back, reader_of
from dpgrad.tracing.factors import terms_of
from dpgrad.tracing.grouped_products import GROUPED_PRODUCTS
from dpgrad.tracing.hit_places import follow_places
from dpgrad.tracing.likeness import difference
from dpgrad.tracing.operation import Constant, Input, Operation
from dpgrad.tracing.origins import has_drawn_numbers, reads_values
from dpgrad.tracing.places import row_index_of, uses_places
from dpgrad.tracing.readings import leave_to_probe
from dpgrad.tracing.scope import current, drawn_batch, where
from dpgrad.tracing.shares import Share, part_of
from dpgrad.tracing.tags import Batch, Mixed, Pooled, Rows
from dpgrad.tracing.treatments import treatment_of


class _ByPlace(str):
    """A doubt that is dropped if the value turns out to be an index of the record's own rows."""


def by_place(user: str) -> str:
    """Return the doubt about an untagged tensor that differs from record to record. `user` names where it is used."""
    return _ByPlace(
        f"{user} uses a tensor that differs from record to record, and that dpgrad has not followed from the "
        "records, so it may depend on their place or rank in the batch"
    )


def came_back(exit_: str, user: str) -> str:
    """Return the doubt about an untagged value that `user` uses. `exit_` says where the records had left torch."""
    return f"{exit_}, and {user} then uses a value that dpgrad has not followed"


def some_records(user: str) -> str:
    """Return the doubt about a loss that `user` takes on a part of a batch."""
    return f"{user} takes a loss from records that were picked by their place in the batch"


def is_random_treatment(inputs: list[Input], batch: Batch) -> bool:
    """Return whether records that the loop treats in different ways are taken to be augmented at random."""
    has_gradient = any(given.tensor.requires_grad for given in inputs)
    return not has_gradient and has_drawn_numbers(batch)


def _rejoins_unlike_parts(inputs: list[Input], joined: Batch) -> bool:
    """Return whether the parts that a call puts together, as rows of `joined`, were treated in different ways."""
    parts = [given for given in inputs if part_of(given.tag) is not None]
    with_gradient = {part_of(given.tag) for given in parts if given.tensor.requires_grad}
    if with_gradient and with_gradient != {part_of(given.tag) for given in parts}:
        return True
    shares = [Share(part_of(given.tag), treatment_of(given.tensor), terms_of(given.tensor)) for given in parts]
    # A record of which nothing was selected is in no input.
    present = dict.fromkeys(position for share in shares if share.part for position in share.part.positions)
    if not present or difference(shares, joined.whole.part(sorted(present))) is None:
        return False
    scope = current.scope
    if scope is not None:
        return not (torch.is_grad_enabled() and leave_to_probe(scope))
    return not is_random_treatment(inputs, joined.whole)


def _inherited_doubt(call: Operation, inputs: list[Input]) -> str | None:
    """Return the first doubt that a call's inputs pass on to its result."""
    for given in inputs:
        if isinstance(given.tag, Mixed) or not given.tag.doubt:
            continue
        doubt = given.tag.doubt
        # In `rows[index + T * arange(B)]`, the place only leads each record to its own rows.
        is_integer_place = isinstance(doubt, _ByPlace) and given.tensor.dtype in (torch.int32, torch.int64)
        if is_integer_place and given.tensor is row_index_of(call, inputs):
            continue
        return doubt
    return None


def doubt_about(
    call: Operation, inputs: list[Input], constants: list[Constant], out: Tensor, tag: Rows | Pooled
) -> str | None:
    """Return the doubt about a call's result `out`, to which the operator's rule has given `tag`."""
    inherited = _inherited_doubt(call, inputs)
    if not inherited and call.operator.name in GROUPED_PRODUCTS:
        inherited = tag.doubt  # That about the keys by which the rows were sorted, which are not among the inputs.
    if inherited:
        return inherited
    scope = current.scope
    if scope is not None and scope.doubt:
        return scope.doubt
    if follow_places(call, inputs, out):
        return _ByPlace(f"`{call.operator.name}` in {where()} computes with places in the batch that `nonzero` gave")

    parts = [given.tag.batch for given in inputs if isinstance(given.tag, Rows) and given.tag.batch.part_of]
    if not parts and not constants and scope is not None:
        return None
    batch = drawn_batch(inputs[0].tag)
    if batch is None or batch.size < 2:
        return None

    # `where()` can be slow, so it is called only once there is a doubt.
    name = call.operator.name
    if len(set(parts)) > 1 and isinstance(tag, Rows) and _rejoins_unlike_parts(inputs, tag.batch):
        return (
            f"`{name}` in {where()} puts together records that were treated in different ways, by their place in the "
            "batch"
        )

    # In the training loop, an untagged value may be one that left torch earlier.
    if scope is None:
        reader = reader_of(name, call.numbers)
        if reader:
            return f"{reader} reads a number from the whole batch, and `{name}` in {where()} uses an equal one"
        for constant in constants:
            if not reads_values(call, constant):
                continue
            exit_ = may_have_come_back(batch, constant.tensor)
            if exit_:
                return came_back(exit_, f"`{name}` in {where()}")

    # Public rows that all records share have places of their own, such as those of their labels.
    public = inputs[0].tag.batch.public if isinstance(inputs[0].tag, Rows) else None
    if constants and (public is None or not public.is_shared()) and uses_places(call, inputs, constants, out, batch):
        return by_place(f"`{name}` in {where()}")
    return None


def doubt_about_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Return the doubt about a call in the training loop, if a Python number in it may come from the whole batch."""
    batch = drawn_batch(None)
    if batch is None or batch.size < 2:
        return None
    if not batch.left and not batch.number_left:
        return None
    for value in (*args, *kwargs.values()):
        if not isinstance(value, (float, np.number)):
            continue
        exit_ = may_have_come_back(batch, value)
        if exit_:
            name = getattr(func, "__name__", func)
            return came_back(exit_, f"`{name}` in {where()}")
    return None

"""Chunks of a batch that the training loop picks with index tensors, as in `for i in randperm(n).chunk(2): x[i]`."""

import torch
from torch import Tensor

from dpgrad._base.torch_private import in_backward
from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.scope import current
from dpgrad.tracing.tags import Rows, Tag, leading_rows


def picked_part(call: Operation, inputs: list[Input], out: Tensor, tag: Tag | None) -> Rows | None:
    """Return the rows of `out` as those of a part, if the loop has picked some records once each by their place."""
    if current.scope is not None or len(inputs) != 1 or inputs[0].name != "self" or in_backward():
        return None
    source = inputs[0].tag
    if not isinstance(tag, Rows) or not isinstance(source, Rows) or source.axis is None or source.guess:
        return None
    batch = source.batch
    has_one_row_each = source.owners is None and inputs[0].tensor.shape[source.axis] == batch.size
    indices = [index for index in call.get("indices") or [call.get("index")] if index is not None]
    if not has_one_row_each or len(indices) != 1 or indices[0].ndim != 1:
        return None
    if indices[0].dtype not in (torch.int32, torch.int64) or tag.axis not in (None, source.axis):
        return None
    records = tag.row_owners(out.shape[source.axis]).tolist()
    if len(set(records)) != len(records) or len(records) == batch.size:
        return None
    return leading_rows(batch.part(records), source.axis).doubted(tag.doubt)

"""Mean losses over the rows of a joined batch, whose records have different numbers of rows.

A plain mean would let one record's number of rows rescale the others' gradients. So the mean is taken within each
record, as it would be if that record were alone, and then over the records. The result is a total, which the tracer
lets nothing but a loss be made of. A mean without a gradient, such as an accuracy, is left as it is.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.devices import upload
from dpgrad.grad_samplers.sample_grads import widen
from dpgrad.tracing.factors import MEAN, multiplied, set_terms, terms_of
from dpgrad.tracing.scope import where
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Pooled, Rows, is_even
from dpgrad.tracing.tracer import untraced

_MEANS = frozenset({torch.mean, Tensor.mean})
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
# With a `weight`, these divide by its total.
_DIVIDED_BY_WEIGHT = frozenset({F.l1_loss, F.mse_loss})
# The "mean" of each is the plain mean of the terms that "none" gives.
_LOSSES = _DIVIDED_BY_WEIGHT | {
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.cross_entropy,  # With soft labels. class_losses.py has the case of class indices.
    F.gaussian_nll_loss,
    F.hinge_embedding_loss,
    F.huber_loss,
    F.kl_div,
    F.margin_ranking_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
}
#: The calls that `mean_within_records` may take over.
AVERAGING_CALLS = _MEANS | _LOSSES


def mean_within_records(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Make one of `AVERAGING_CALLS` if it averages a joined batch's unequal rows. Otherwise return None."""
    if not torch.is_grad_enabled():
        return None
    tensors = tensors_in((*args, *kwargs.values()))
    if not any(tensor.requires_grad and _unequal_rows(tensor) for tensor in tensors):
        return None
    if func in _MEANS:
        return _mean(*args, **{_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()})

    reduction = kwargs.get("reduction")
    has_legacy_flags = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    has_other_divisor = func in _DIVIDED_BY_WEIGHT and kwargs.get("weight") is not None
    has_class_indices = func is F.cross_entropy and not args[1].is_floating_point()
    if reduction not in ("mean", "batchmean") or has_legacy_flags or has_other_divisor or has_class_indices:
        return None
    terms = func(*args, **{**kwargs, "reduction": "none"})
    if reduction == "batchmean":
        terms = terms.reshape(len(terms), -1).sum(1)
    loss = _mean(terms)
    return terms.mean() if loss is None else loss


def _unequal_rows(tensor: Tensor) -> Rows | None:
    """Return the rows of `tensor` if they are a joined batch's, and differ in number between its records."""
    rows = tag_of(tensor)
    if not isinstance(rows, Rows) or rows.guess or rows.batch.row_counts is None or is_even(rows):
        return None
    return rows


def _axis_of_only_record(tensor: Tensor, rows: Rows) -> int:
    """Return the axis of the rows if only one record has any, as when only one graph has edges. The tag has no axis."""
    own_counts = {int(counts.sum()) for counts in rows.batch.row_counts or () if counts[rows.only] == counts.sum()}
    fitting_axes = [axis for axis, length in enumerate(tensor.shape) if length in own_counts]
    return fitting_axes[0] if fitting_axes else 0


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    """Return the mean of each record's mean, or None unless `torch.mean` would average unequal rows."""
    rows = _unequal_rows(input)
    if rows is None or not input.ndim or not input.numel() or options.keys() - {"dtype"}:
        return None
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    dims = [each % input.ndim for each in dims]
    if rows.axis is None and rows.doubt and len(dims) < input.ndim:
        return None  # As in `h[batch == i].mean(0)`, which pools one record. Its step is unchecked in any case.
    axis = _axis_of_only_record(input, rows) if rows.axis is None else rows.axis
    if axis not in dims:
        return None

    with untraced():
        owners = rows.row_owners(input.shape[axis])
        counts = torch.bincount(owners, minlength=rows.batch.size)
        # A plain mean of the rows with these weights gives each record the same share.
        weights = len(owners) / (counts[owners] * rows.batch.size).double()
        terms = widen(input)
        later_axes = [1] * (input.ndim - axis - 1)
        weights = upload(weights.to(terms.dtype), input.device).view(-1, *later_axes)
        mean = (terms * weights).mean(dims, keepdim).to(options.get("dtype") or input.dtype)
    set_tag(mean, Pooled(f"`mean` in {where()} adds up values of different records", doubt=rows.doubt))
    set_terms(mean, multiplied(terms_of(input), MEAN))
    return mean

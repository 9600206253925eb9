"""Guarding the taps behind a tensor whose guessed rows have been taken back."""

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dpgrad.capture.parameters import find_tracked
from dpgrad.capture.sources import history
from dpgrad.tracing.doubts import unchecked
from dpgrad.tracing.scope import current, where


def guard_lost_guess(tensor: Tensor, meets_records: bool) -> None:
    """Keep an ordinary gradient of `tensor` from being split by the rows that it no longer has.

    A captured call treats it as a source, whose gradients are pulled back with the parameters diverted. Any other
    gradient is a sum over records, which the taps in its history would deal out to the records row by row.
    """
    if tensor.grad_fn is None or (current.scope is None and not meets_records):
        return
    leaves = [node.variable for node in history(tensor.grad_fn) if hasattr(node, "variable")]
    tracked_parameters, place = list(filter(None, map(find_tracked, leaves))), where()

    @unserializable_hook
    def check(grad: Tensor | None) -> None:
        for tracked in tracked_parameters:
            if grad is None or tracked.diverted is not None:
                continue
            if meets_records:
                tracked.refuse(
                    f"{place} gives all records a tensor that is computed both from {tracked.name} and from a "
                    "trainable tensor outside the private model. Make that one a parameter of the model, or detach it."
                )
            # It may still be right, as for the mean of a loss term that is the same for each record.
            tracked.remark(unchecked(f"{place} pools a trainable tensor that has as many rows as the batch"))

    tensor.register_hook(check)

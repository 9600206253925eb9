"""Memory of tagged tensors that NumPy or a raw kernel can write to, which no operator would report.

A copy is kept from the moment that it is lent, and compared whenever the training loop uses the tensor again.
"""

import torch
from torch import Tensor

from dpgrad._base.torch_private import disable_torch_dispatch, disable_torch_function
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import add_doubt, is_tagged, notes_on

# The note on a lent storage: a copy of its bytes, and the place in the code that lent it.
_KEY = "_dpgrad_lent"


def _bytes_of(tensor: Tensor) -> Tensor:
    """Return a view of the tensor's whole storage as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _remember(tensor: Tensor, lender: str) -> None:
    """Keep a copy of the tensor's storage as it is now."""
    with disable_torch_function(), disable_torch_dispatch():
        notes_on(tensor)[_KEY] = (_bytes_of(tensor).clone(), lender)


def note_lent(tensor: Tensor) -> None:
    """Note that code outside torch gets the memory of `tensor`. Inside a model, the probe checks what it does."""
    can_compare = tensor.layout is torch.strided and not tensor.is_nested
    if current.scope is None and can_compare and is_tagged(tensor) and _KEY not in notes_on(tensor):
        _remember(tensor, where())


def note_traced_write(tensor: Tensor) -> None:
    """Note that an operator has written to `tensor`, so that this is not taken for a write from outside."""
    lent = notes_on(tensor).get(_KEY)
    if lent is not None:
        _, lender = lent
        _remember(tensor, lender)


def check_lent(tensor: Tensor) -> None:
    """Doubt `tensor` if its memory has been lent, and has changed since."""
    lent = notes_on(tensor).get(_KEY)
    if lent is None:
        return
    earlier_bytes, lender = lent
    with disable_torch_function(), disable_torch_dispatch():
        if not torch.equal(earlier_bytes, _bytes_of(tensor)):
            add_doubt(tensor, f"{lender} lends the memory of the records to code outside torch, which writes to it")

"""Working with a `GradScaler`, which may not skip a step or change its scale because of one record."""

import inspect
from dataclasses import dataclass

from torch import Tensor
from torch.amp import GradScaler

from dpgrad.capture.pending import PendingGrad

# A cumulative-sum test, in units of the count's noise. It sounds falsely about once in 19,000 steps.
_ALLOWANCE, _ALARM = 0.5, 8.0


def take_scale(pending: list[PendingGrad], grad_scale: Tensor | None) -> tuple[Tensor | int, Tensor | None]:
    """Return the factor that undoes a scaler's scale, and the flag that tells it to back off, if there is a scaler."""
    scaled = next((grad for grad in pending if grad.unscale is not None), None)
    if scaled is None or scaled.unscale is None:
        return 1, None
    return (scaled.unscale if grad_scale is None else grad_scale.reciprocal()).reshape(()), scaled.overflow


def discount_piece() -> None:
    """Keep the scaler that is stepping from counting this piece: how many a draw has shows its size."""
    frame = inspect.currentframe()  # A scaler does not introduce itself to the optimizer.
    while frame is not None and not (
        frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), GradScaler)
    ):
        frame = frame.f_back
    if frame is not None:
        frame.f_locals["self"]._growth_tracker.sub_(1)


@dataclass
class OverflowWatch:
    """Decides, from noisy counts of dropped records alone, when the scale is too high."""

    evidence: float = 0.0

    def should_back_off(self, dropped: float, noise: float) -> bool:
        """Take in one step's count, whose noise has the standard deviation `noise`."""
        self.evidence = max(self.evidence + dropped - _ALLOWANCE * noise, 0.0)
        if self.evidence <= _ALARM * noise:
            return False
        self.evidence = 0.0
        return True

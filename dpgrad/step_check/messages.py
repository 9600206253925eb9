"""The message for a trial that has failed."""

import math

from dpgrad.step_check.search import Outcome


def describe_fault(fault: Outcome, loss_reduction: str) -> str:
    """Return what was measured, followed by its likely cause."""
    return f"{_finding(fault)} {_likely_cause(fault, loss_reduction)}"


def _finding(fault: Outcome) -> str:
    trial = fault.trial
    decimals = 1 if fault.multiple >= 3 else 2
    distance = f"{fault.multiple:.{decimals}f} C (at C = {fault.bound:.3g})"
    percentage = f"{100 * fault.largest_change:.3g}%"
    if trial.one_at_a_time:
        return (
            f"The clipped sum of a batch of {len(trial.after)} is {distance} away from that of one-record autograd, "
            f"and a record's gradient differs by {percentage}."
        )
    allowed = "twice C" if trial.replaced else "C"
    finding = f"{trial.description} moves the clipped sum by {distance}. The guarantee allows {allowed}"
    if fault.extra_rows > 0:
        return f"{finding}."
    return f"{finding}, and needs the other records' gradients to stay, but one changed by {percentage}."


def _likely_cause(fault: Outcome, loss_reduction: str) -> str:
    if fault.extra_rows > 0:
        return "The model gets more than one row for each record. Fold views into the batch axis inside the model."
    if _looks_like_wrong_reduction(fault, loss_reduction):
        direction = "grow" if loss_reduction == "mean" else "shrink"
        return (
            f"The gradients {direction} with the size of the batch, so the loss is not the "
            f'{loss_reduction} that loss_reduction="{loss_reduction}" declares. Change one to match the other.'
        )
    if fault.trial.one_at_a_time:
        return "Check the hooks, custom backward functions and samplers; dpgrad.verify names the parameters at fault."
    return (
        "Look in the dataset, the collate function, the loop and the model for a statistic of the batch, a branch on "
        "one, unmasked padding, or a weight that depends on a record's place or rank. Compute it within each record."
    )


def _looks_like_wrong_reduction(fault: Outcome, loss_reduction: str) -> bool:
    """Return whether the gradients changed with the batch's size as if a mean and a sum had been mixed up."""
    trial = fault.trial
    size_before = 1 if trial.one_at_a_time else len(trial.before)
    size_after = len(trial.after)
    size_ratio = size_after / size_before
    if size_ratio == 1:
        return False
    # A sum that is declared as a mean multiplies each gradient by the batch's size. The reverse divides it.
    expected_growth = size_ratio if loss_reduction == "mean" else 1 / size_ratio
    return math.isclose(fault.growth, expected_growth, rel_tol=0.05 / size_after)

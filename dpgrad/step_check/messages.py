"""The message for a trial that has failed."""

import math

from dpgrad.step_check.search import Outcome


def _likely_cause(fault: Outcome, loss_reduction: str) -> str:
    trial = fault.trial
    if fault.extra_rows > 0:
        return "The model gets more than one row for each record. Fold views into the batch axis inside the model."
    ratio = len(trial.after) / (1 if trial.alone else len(trial.before))
    is_mean = loss_reduction == "mean"
    if ratio != 1 and math.isclose(fault.growth, ratio if is_mean else 1 / ratio, rel_tol=0.05 / len(trial.after)):
        return (
            f"The gradients {'grow' if is_mean else 'shrink'} with the size of the batch, so the loss is not the "
            f'{loss_reduction} that loss_reduction="{loss_reduction}" declares. Change one to match the other.'
        )
    if trial.alone:
        return "Check the hooks, custom backward functions and samplers; dpgrad.verify names the parameters at fault."
    return (
        "Look in the dataset, the collate function, the loop and the model for a statistic of the batch, a branch on "
        "one, unmasked padding, or a weight that depends on a record's place or rank. Compute it within each record."
    )


def describe_fault(fault: Outcome, loss_reduction: str) -> str:
    trial, moved = fault.trial, f"{fault.multiple:.{1 if fault.multiple >= 3 else 2}f} C (at C = {fault.bound:.3g})"
    if trial.alone:
        finding = (
            f"The clipped sum of a batch of {len(trial.after)} is {moved} away from that of one-record autograd, and a "
            f"record's gradient differs by {100 * fault.change:.3g}%."
        )
    else:
        allowed = "twice C" if trial.replaced else "C"
        finding = f"{trial.change} moves the clipped sum by {moved}. The guarantee allows {allowed}"
        if fault.extra_rows > 0:
            finding += "."
        else:
            finding += (
                f", and needs the other records' gradients to stay, but one changed by {100 * fault.change:.3g}%."
            )
    return f"{finding} {_likely_cause(fault, loss_reduction)}"

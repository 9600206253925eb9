"""Choosing σ so that a run ends within a target ε."""

from typing import NamedTuple

from dpgrad.accountants import Accountant, get_noise_multiplier
from dpgrad.accountants.checks import check_delta, check_positive
from dpgrad.errors import InvalidArgumentError
from dpgrad.mechanisms.clipping import ClipRule

# Dividing by the discount and multiplying by it again must not round σ below the calibrated value.
_ROUNDING_MARGIN = 1 + 1e-12


class Plan(NamedTuple):
    """So many more `steps` at `sample_rate`, after which the whole ledger is to be within (`epsilon`, `delta`)."""

    epsilon: float
    delta: float
    sample_rate: float
    steps: int


def calibrate(accountant: Accountant, plan: Plan, rule: ClipRule) -> float:
    """Return the least noise multiplier that keeps to `plan`, on top of what `accountant` has recorded."""
    spent = accountant.get_epsilon(check_delta(plan.delta, "target_delta"))
    if spent > check_positive("target_epsilon", plan.epsilon):
        raise InvalidArgumentError(
            f"The ledger's {accountant.steps} steps have already spent ε = {spent:.6g} at δ = {plan.delta:g}, "
            f"which leaves nothing of target_epsilon={plan.epsilon:g}. Stop training, or raise target_epsilon."
        )
    charged = get_noise_multiplier(
        target_epsilon=plan.epsilon,
        target_delta=plan.delta,
        sample_rate=plan.sample_rate,
        steps=plan.steps,
        accountant=accountant.mechanism,
        history=accountant.history,
    )
    if rule.noise_discount == 1:
        return charged
    return charged / rule.noise_discount * _ROUNDING_MARGIN

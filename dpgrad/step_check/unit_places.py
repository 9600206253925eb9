"""The part of `verify_step` that privacy units add: each row's gradient must come back in the row's own place.

The other trials show that no row changes another's gradient, and allow a loop to put the rows in any order. But a
unit's rows are known by their places. So a loop that sorts them outside torch has several units clipped together.
"""

import torch
from torch import Tensor

from dpgrad.errors import DpgradError
from dpgrad.step_check.gradients import Difference, Gradients
from dpgrad.step_check.records import Pick, Records
from dpgrad.step_check.runs import NoResultError, Runner, StartingConditions
from dpgrad.step_check.trials import first_trial

_CONDITIONS = StartingConditions(seed=0, constant_draws=True)


def keeps_units_apart(runner: Runner, records: Records, tolerance: float) -> bool:
    """Return True if the loop leaves each row in its place, and False if that cannot be told. Raise if it moves them.

    `tolerance` is the change in a gradient, as a share of its norm, that rounding explains.
    """
    assert records.units is not None
    if records.units.most_taken == 1:
        return True  # Each row is clipped on its own, wherever it is.
    picks = first_trial(records).after
    try:
        before, picks_before = _run(runner, picks)
        # A sorted batch stays the same if its rows are rotated, and a reversed one is rotated the other way.
        after, picks_after = _run(runner, (*picks[1:], picks[0]))
        if picks_after == picks_before:
            # The loader sorts too, so the loop has seen the same batch twice. Only records alone show whose a row is.
            after = runner.run_one_at_a_time(picks_before, _CONDITIONS).gradients
    except NoResultError:
        return False
    if Difference.between(before, after).largest_change > tolerance:
        return False  # Chance changes the gradients, so they do not show whose they are.
    rows_after = [picks_after.index(pick) for pick in picks_before]
    changes = (before.rows - after.rows[rows_after]).norm(dim=1)
    if (changes > tolerance * _scales(before)).any():
        name = records.units.name
        raise DpgradError(
            f"The loop changes the order of the rows where dpgrad cannot follow them, so rows of more than one {name} "
            f"are clipped together, and one {name} can move the clipped sum by more than C. Keep the rows in the "
            "loader's order, or sort them with torch or in the collate function."
        )
    return True


def _run(runner: Runner, picks: tuple[Pick, ...]) -> tuple[Gradients, list[Pick]]:
    """Return the gradients of a batch, and the record that training would take each row of them for."""
    places = runner.collated_places(picks, _CONDITIONS)
    gradients = runner.run_private(picks, _CONDITIONS).gradients
    if len(places) != len(gradients.norms) or not gradients.is_finite():
        raise NoResultError("the rows could not be matched to the records")
    return gradients, [picks[place] for place in places]


def _scales(gradients: Gradients) -> Tensor:
    """Return what each row's change is measured against. A gradient that is nearly zero is mostly rounding error."""
    return torch.maximum(gradients.norms, gradients.norms.median())

"""Whether a step's rows can be grouped into the privacy units that its engines protect."""

from dpgrad.accountants.events import RECORD
from dpgrad.data.unit_pieces import UnitRows
from dpgrad.errors import DpgradError
from dpgrad.tracing.remarks import UNCHECKED
from dpgrad.tracing.tags import Batch
from dpgrad.training.origin import Origin

_UNCHECKED_UNITS = (
    "With a privacy_unit, ε also needs every row that left torch to come back in its own place, or the rows of "
    "different units are clipped together."
)


def units_in(origin: Origin, seen: Batch | None) -> UnitRows | None:
    """Return which rows of a step's gradients belong together, or None if each row is a unit.

    `seen` is the batch that the gradients are of, if there are any. This raises if an engine that pays for the step
    protects another unit than the one that would be clipped.
    """
    units: UnitRows | None = None if origin.piece is None else origin.piece.units
    has_rows = seen is not None and seen.size > 0
    for payer in origin.payers:
        protected = payer.account.mechanism.unit
        if origin.piece is None:
            if has_rows and protected != RECORD:
                raise _not_drawn(protected)
        elif protected != (RECORD if units is None else units.name):
            raise _other_unit(protected, units)
    if units is None or not has_rows:
        return None
    if units.sizes is None:
        raise _rows_lost(units.name)
    return units


def with_unit_caveat(remark: str, origin: Origin) -> str:
    """Return a step's `remark`, with what more an unchecked step must do right if its rows belong to units."""
    has_units = origin.piece is not None and origin.piece.units is not None
    return f"{remark} {_UNCHECKED_UNITS}" if has_units and remark.startswith(UNCHECKED) else remark


def _not_drawn(protected: str) -> DpgradError:
    return DpgradError(
        "This step's batch is not one that the private loader yielded, or is only a slice of one, so dpgrad cannot "
        f"tell which of its rows belong to one {protected}. Train on whole batches of the loader that make_private "
        "returned, and set max_physical_batch_size to make them smaller."
    )


def _other_unit(protected: str, units: UnitRows | None) -> DpgradError:
    drawn = RECORD if units is None else units.name
    return DpgradError(
        f"This step's engine protects one {protected!r}, but its batch comes from a loader whose privacy unit is "
        f"{drawn!r}. Train on the loader that make_private returned with this optimizer, or give both the same "
        "privacy_unit."
    )


def _rows_lost(name: str) -> DpgradError:
    return DpgradError(
        "The collate function, or the dataset's __getitems__, moves or leaves out rows in a way that dpgrad could not "
        f"follow, so it cannot tell which rows belong to one {name}. Return the rows in the order that they are given: "
        "pack sequences with enforce_sorted=False, sort in the training loop, and filter the dataset beforehand."
    )

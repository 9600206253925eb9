"""`verify_step` on a loader with a privacy unit."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from dpgrad import DpgradError, verify_step
from tests.data.test_row_order import ReadsInOrder
from tests.unit_runs import UnitRun, classify


def through_numpy(order_of):
    def step(model, batch):
        x, y = (column.numpy() for column in batch[:2])
        order = order_of(x).copy()
        classify(model, torch.tensor(x[order]), torch.tensor(y[order])).backward()

    return step


def sorted_by_torch(model, batch):
    order = batch[0][:, 0].argsort()
    classify(model, batch[0][order], batch[1][order]).backward()


def sorting_loader(data):
    return DataLoader(list(data), 2, collate_fn=lambda rows: default_collate(sorted(rows, key=lambda row: row[0][1])))


IN_ORDER = through_numpy(lambda x: torch.arange(len(x)).numpy())
SORTED = through_numpy(lambda x: x[:, 0].argsort())
REVERSED = through_numpy(lambda x: torch.arange(len(x)).numpy()[::-1])


@pytest.mark.parametrize(
    ("step", "options"), [(sorted_by_torch, {}), (IN_ORDER, {"loader": sorting_loader}), (SORTED, {"max_rows": 1})]
)
def test_loop_that_keeps_units_apart_passes_for_the_unit(step, options):
    run = UnitRun(**options)
    result = verify_step(run.model.cpu(), run.loader, step)
    assert result.unit == "patient"
    assert "one patient moves the sum by at most C" in repr(result)
    assert run.engine.accountant.steps == 0


def test_dataset_that_reads_its_rows_in_sorted_order_passes():
    run = UnitRun(loader=lambda data: DataLoader(ReadsInOrder(data), 2))
    assert verify_step(run.model.cpu(), run.loader, IN_ORDER).unit == "patient"
    with pytest.raises(DpgradError, match="rows of more than one patient are clipped together"):
        verify_step(run.model, run.loader, SORTED)


@pytest.mark.parametrize("options", [{}, {"loader": sorting_loader}])
@pytest.mark.parametrize("step", [SORTED, REVERSED])
def test_loop_that_moves_rows_outside_torch_fails(step, options):
    run = UnitRun(**options)
    with pytest.raises(DpgradError, match="rows of more than one patient are clipped together"):
        verify_step(run.model.cpu(), run.loader, step)

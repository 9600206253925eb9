"""A small run whose rows belong to patients, and the oracle for its steps."""

import copy
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from tests.oracle import DEVICE, assert_same, one_record_grads, record_norms

#: Eight patients with one to five rows each, which are not adjacent.
IDS = list("abcabdeafgbahdbagc")
PATIENTS = len(set(IDS))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def unit_means(row_grads, rows, ids):
    """Return {name: [units, *shape]}: for each id among `rows`, the mean of its rows' gradients."""
    by_id = defaultdict(list)
    for row in rows:
        by_id[ids[row]].append(row)
    return {name: torch.stack([grad[own].mean(0) for own in by_id.values()]) for name, grad in row_grads.items()}


def assert_step_is_exact(model, row_grads, rows, ids, bound, divisor):
    """The last step must have applied the sum of the clipped means of the units among `rows`, over `divisor`."""
    found = {name: p.grad.cpu() for name, p in model.named_parameters()}
    if not rows:
        assert not any(grad.any() for grad in found.values())
        return
    means = unit_means(row_grads, rows, ids)
    factors = (bound / record_norms(means)).clamp(max=1)
    assert_same(found, {name: torch.tensordot(factors, mean, 1) / divisor for name, mean in means.items()})


class UnitRun:
    """Its dataset's rows are (x, y, the row's index). Steps have no noise and leave the weights alone, by default."""

    def __init__(self, ids=IDS, batch_size=2, *, max_rows=None, name="patient", seed=3, engine=None, **options):
        torch.manual_seed(0)
        self.ids = ids
        self.batch_size = batch_size
        self.engine = engine or dpgrad.PrivacyEngine("rdp")
        x = torch.randn(len(IDS), 4, dtype=torch.float64)[: len(ids)]
        self.data = TensorDataset(x, torch.arange(len(ids)) % 3, torch.arange(len(ids)))
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
        self.row_grads = one_record_grads(model, classify, self.data.tensors[:2])
        self.bound = float(record_norms(unit_means(self.row_grads, range(len(ids)), ids)).quantile(0.5))
        loader = options.pop("loader", lambda data: DataLoader(data, batch_size))(self.data)
        model = copy.deepcopy(model).to(DEVICE)
        defaults = {
            "noise_multiplier": 0.0,
            "max_grad_norm": self.bound,
            "privacy_unit": dpgrad.PrivacyUnit(ids, name, max_rows),
            "noise_generator": None if seed is None else torch.Generator().manual_seed(seed),
        }
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), data_loader=loader, **defaults | options
        )

    def step(self, x, y):
        self.optimizer.zero_grad()
        logits = self.model(x.to(DEVICE))
        F.cross_entropy(logits, y.to(DEVICE), reduction=self.optimizer.loss_reduction).backward()
        self.optimizer.step()

    def draws(self, epochs=1):
        """Train, and after each draw's step yield the rows of each of its pieces, without the padding."""
        pieces = []
        for _ in range(epochs):
            for x, y, rows in self.loader:
                self.step(x, y)
                pieces.append(list(dict.fromkeys(rows.tolist())))
                if self.optimizer.released:
                    yield pieces
                    pieces = []

    def assert_exact(self, pieces):
        divisor = self.batch_size if self.optimizer.loss_reduction == "mean" else 1
        rows = [row for piece in pieces for row in piece]
        assert_step_is_exact(self.model, self.row_grads, rows, self.ids, self.bound, divisor)

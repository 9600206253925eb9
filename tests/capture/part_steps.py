"""Comparing steps on Poisson draws of any collated form with each record's own gradient."""

import copy
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import dpgrad
from tests.oracle import DEVICE, assert_same, charging, record_norms

# Of 12 records in batches of 3, it draws 6, 2, 1, 4, 5, 0, 7 and 2.
SEED = 331


def as_lists(records):
    return tuple(zip(*records, strict=True))


def moved(value):
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE)
    if isinstance(value, dict):
        return {key: moved(item) for key, item in value.items()}
    return [moved(item) for item in value]


def own_grads(model, step, records, collate):
    """Return {name: [N, *shape]} from running `step` on each of `records` alone."""
    model, each = copy.deepcopy(model), []
    for record in records:
        model.zero_grad()
        step(model, *collate([record]))
        each.append([torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in model.parameters()])
    names = [name for name, _ in model.named_parameters()]
    return {name: torch.stack(grads) for name, grads in zip(names, zip(*each, strict=True), strict=True)}


def step_on_all(model, step, records, collate=default_collate, max_grad_norm=1.0, **options):
    """Take one step on all `records` without noise. Return the clipped sum as one vector, and the remarks."""
    model, engine = copy.deepcopy(model).to(DEVICE), dpgrad.PrivacyEngine("rdp")
    with warnings.catch_warnings(action="ignore", category=dpgrad.PrivacyWarning):
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(records, batch_size=len(records), collate_fn=collate),
            noise_multiplier=0.0,
            max_grad_norm=max_grad_norm,
            **options,
        )
        step(model, *moved(next(iter(loader))))
        optimizer.step()
    divisor = 1 if options.get("loss_reduction") == "sum" else len(records)
    return torch.cat([p.grad.cpu().flatten() for p in model.parameters()]) * divisor, list(engine.ledger.broken)


def assert_neighbours_are_close(model, step, records, collate=default_collate):
    """Removing the first, a middle or the last of `records` must move the clipped sum by at most C.

    It must even be by that record's own clipped norm, so the others' new places and chunks must change nothing.
    """
    norms = record_norms(own_grads(model, step, records, collate))
    bound = float(norms.quantile(0.5))
    total, remarks = step_on_all(model, step, records, collate, max_grad_norm=bound)
    assert not remarks
    for removed in (0, len(records) // 2, len(records) - 1):
        others = records[:removed] + records[removed + 1 :]
        smaller, _ = step_on_all(model, step, others, collate, max_grad_norm=bound)
        assert float((total - smaller).norm()) == pytest.approx(min(bound, float(norms[removed])), rel=1e-6)


def assert_exact_on_parts(model, step, records, collate=default_collate, reference=None, **options):
    """Poisson draws of many sizes, also of none, must give the sum of each record's own clipped gradient.

    So one more record moves that sum by at most C. The steps must be charged at q, with no remark.
    """
    grads = own_grads(model, reference or step, records, collate)
    norms = record_norms(grads)
    bound = float(norms.quantile(0.5))
    weights = (bound / norms).clamp(max=1) / (1 if options.get("loss_reduction") == "sum" else 3)
    numbered = [(*record, torch.tensor(number)) for number, record in enumerate(records)]
    model, sizes = copy.deepcopy(model).to(DEVICE), set()
    with charging(8, 3 / len(records)) as engine:
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(numbered, batch_size=3, collate_fn=collate),
            noise_multiplier=0.0,
            max_grad_norm=bound,
            noise_generator=torch.Generator().manual_seed(SEED),
            **options,
        )
        for _ in range(2):
            drawn = []
            for *given, numbers in loader:
                optimizer.zero_grad()
                step(model, *moved(given))
                optimizer.step()
                drawn += [int(number) for number in numbers]
                if not optimizer.released:
                    continue
                rows, drawn = sorted(set(drawn)), []  # Padding repeats a record.
                sizes.add(len(rows))
                found = {name: p.grad.cpu() for name, p in model.named_parameters()}
                if rows:
                    assert_same(found, {name: torch.tensordot(weights[rows], g[rows], 1) for name, g in grads.items()})
                else:
                    assert not any(grad.any() for grad in found.values())
    assert sizes >= {0, 1, 2, 4, 5, 7}, sizes

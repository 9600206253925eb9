"""Comparing private steps on collated batches with the same loop on `collate([record])`."""

import copy

import torch
from torch.utils.data import DataLoader, Dataset

import dpgrad
from tests.oracle import DEVICE, assert_same, charging, record_norms


class Records(Dataset):
    """A list of records that notes which of them are read."""

    def __init__(self, records):
        self.records = records
        self.read = []

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        self.read.append(index)
        return self.records[index]


def grads_alone(model, records, collate, loss):
    """Return {name: [records, *shape]}, from an ordinary backward pass on each record's own batch."""
    model = copy.deepcopy(model)
    grads = {name: [] for name, _ in model.named_parameters()}
    for record in records:
        model.zero_grad()
        loss(model, collate([copy.deepcopy(record)])).backward()
        for name, p in model.named_parameters():
            grads[name].append(torch.zeros_like(p) if p.grad is None else p.grad.to_dense().nan_to_num())
    return {name: torch.stack(each) for name, each in grads.items()}


def private(model, dataset, collate, bound=1.0, batch_size=None, engine=None, **options):
    model = copy.deepcopy(model).to(DEVICE)
    return (engine or dpgrad.PrivacyEngine(accountant="rdp")).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(dataset, batch_size or len(dataset), collate_fn=collate),
        noise_multiplier=0.0,
        max_grad_norm=bound,
        noise_generator=torch.Generator().manual_seed(3),
        **options,
    )


def on_device(batch):
    if isinstance(batch, dict):
        return {key: on_device(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(on_device, batch))
    return batch.to(DEVICE) if hasattr(batch, "to") else batch


def step(model, optimizer, loss, batch):
    """Take one step, and return {name: p.grad}."""
    optimizer.zero_grad()
    loss(model, on_device(batch)).backward()
    optimizer.step()
    return {name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.grad is not None}


def whole_sum(model, records, collate, loss, bound, **options):
    """Return the clipped sum of a step on all of `records`, which must get no remark."""
    with charging(1, 1.0) as engine:
        model, optimizer, loader = private(model, records, collate, bound, engine=engine, **options)
        for batch in loader:
            found = step(model, optimizer, loss, batch)
    divisor = 1 if options.get("loss_reduction") == "sum" else len(records)
    return {name: grad * divisor for name, grad in found.items()}


def assert_exact_when_collated(model, records, collate, loss, epochs=2, **options):
    """Steps on all `records`, and on Poisson draws of which some are empty, must equal clipped one-record autograd.

    One more record must also move the sum by at most C.
    """
    grads = grads_alone(model, records, collate, loss)
    norms = record_norms(grads)
    bound = float(norms[norms > 0].quantile(0.5))
    factors = (bound / norms).clamp(max=1)

    def expected(drawn):
        return {name: torch.tensordot(factors[drawn], grad[drawn], 1) for name, grad in grads.items()}

    whole = whole_sum(model, records, collate, loss, bound, **options)
    assert_same(whole, expected(list(range(len(records)))))
    without_first = whole_sum(model, records[1:], collate, loss, bound, **options)
    moved = torch.cat([(whole[name] - without_first[name]).flatten() for name in whole]).norm()
    assert moved <= bound * (1 + 1e-5)

    dataset, batch_size, sizes = Records(records), 2, []
    divisor = 1 if options.get("loss_reduction") == "sum" else batch_size
    with charging(epochs * len(records) // batch_size, batch_size / len(records)) as engine:
        model, optimizer, loader = private(model, dataset, collate, bound, batch_size, engine, **options)
        for _ in range(epochs):
            for batch in loader:
                drawn = _latest_draw(dataset, is_first=not sizes)
                found = {name: grad * divisor for name, grad in step(model, optimizer, loss, batch).items()}
                if norms[drawn].any():
                    assert_same(found, expected(drawn))
                else:
                    assert not any(grad.any() for grad in found.values())
                sizes.append(len(drawn))
    assert {0, 1, 2} < set(sizes), f"Choose a seed whose draws have more sizes than {sizes}."


def _latest_draw(dataset, is_first):
    """Return the records that were read for the latest batch. For an empty draw, one record is read twice."""
    read, dataset.read = dataset.read, []
    if is_first:
        read = read[read.index(0) :]
        while len(read) > 2 and read[:3] != [0, 0, 0]:
            read = read[1:]
        read = read[5:] if read[:5] == [0] * 5 else read[3:]  # The loader's probes.
    return [] if read == [0, 0] else read

"""One fixed sequence of Poisson draws, so that all contenders in a benchmark step on the same records.

dpgrad follows the records from its loader, so a dpgrad contender must get its batches from a loader of its own. Loaders
with the same seed make the same draws. Every other contender looks up the rows that `drawn_rows` yields.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad

NOISE_MULTIPLIER = 1.0


def make_seeded_private(
    model: nn.Module, optimizer: Any, data: list[Tensor], batch_size: int, bound: float, backend: str | None = None
) -> tuple[Any, ...]:
    """Return `make_private`'s results, with the benchmarks' seed. If a `backend` is given, the step is compiled."""
    options = {} if backend is None else {"compile": {"backend": backend}}
    return dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(TensorDataset(*data), batch_size=batch_size),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=bound,
        noise_generator=torch.Generator().manual_seed(0),
        **options,
    )


def batches_with_records(loader: Any, optimizer: Any) -> Iterator[list[Tensor]]:
    """Yield a private loader's batches, epoch after epoch.

    Most contenders cannot run on an empty draw, so those are left out. dpgrad must still step on every draw.
    """
    while True:
        for batch in loader:
            if len(batch[0]):
                yield batch
            else:
                optimizer.step()
                optimizer.zero_grad()


def drawn_rows(records: int, batch_size: int) -> Iterator[Tensor]:
    """Yield the rows of each batch that a seeded loader takes from a dataset of this many `records`."""
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    data = [torch.zeros(records, 1), torch.arange(records)]
    model, optimizer, loader = make_seeded_private(model, optimizer, data, batch_size, bound=1.0)
    for inputs, rows in batches_with_records(loader, optimizer):
        # A seeded epoch's draws depend on the number of steps so far, so this loader must be stepped on too.
        model(inputs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield torch.tensor(rows.tolist())

"""What `max_physical_batch_size=1` costs, beside a private step on the whole batch.

Run it with `python -m benchmarks.one_by_one`. It measures CPU time on one thread.
"""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad

ROUNDS = 3


def mlp() -> tuple[nn.Module, Tensor]:
    layers = [nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)]
    return nn.Sequential(*layers), torch.randn(32, 100)


def transformer() -> tuple[nn.Module, Tensor]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(64 * 128, 2)), torch.randn(32, 64, 128)


def cnn_3d() -> tuple[nn.Module, Tensor]:
    layers = [nn.Conv3d(1, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv3d(16, 16, 3), nn.AdaptiveAvgPool3d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)), torch.randn(8, 1, 32, 32, 32)


def step_time(build: Callable[[], tuple[nn.Module, Tensor]], max_physical_batch_size: int | None) -> float:
    """Return the least time of a whole private step, in seconds. Every draw has all of the inputs."""
    model, inputs = build()
    model, optimizer, loader = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        data_loader=DataLoader(TensorDataset(inputs, torch.randint(2, (len(inputs),))), batch_size=len(inputs)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        max_physical_batch_size=max_physical_batch_size,
    )
    times = []
    for _ in range(1 + ROUNDS):
        start = time.process_time()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        times.append(time.process_time() - start)
    return min(times[1:])  # The first one warms up.


def main() -> None:
    torch.set_num_threads(1)
    print("| Model | Batched, ms | One by one, ms | Ratio |\n|---|---|---|---|")
    for build in (mlp, transformer, cnn_3d):
        batched, one_by_one = step_time(build, None), step_time(build, 1)
        print(f"| {build.__name__} | {1000 * batched:.1f} | {1000 * one_by_one:.1f} | {one_by_one / batched:.1f} |")


if __name__ == "__main__":
    main()

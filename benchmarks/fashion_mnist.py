"""Test accuracy on the full Fashion-MNIST, with settings for which Tramèr and Boneh (2021) report 86.0%."""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks.results import hardware
from benchmarks.workloads import small_cnn
from dpgrad import DpgradError, PrivacyEngine
from dpgrad.demo.idx import load_split
from dpgrad.demo.training import accuracy, as_dataset

EPOCHS = 40
DELTA = 1e-5
TARGET = 0.853


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fashion_mnist", description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="folder of IDX files (default: where Debian's dataset-fashion-mnist puts them)",
    )
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="the target is checked only at %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be positive")
    try:
        train = as_dataset(load_split(args.data, "train"))
        test = as_dataset(load_split(args.data, "t10k"))
    except DpgradError as error:
        parser.error(str(error))

    torch.manual_seed(args.seed)
    model = small_cnn().model
    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=4.0, momentum=0.9),
        data_loader=DataLoader(train, batch_size=2048),
        noise_multiplier=2.15,
        max_grad_norm=0.1,
        noise_generator=torch.Generator().manual_seed(args.seed),
    )
    print(hardware("cpu"))
    start = time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        score = accuracy(model, test)
        epsilon = engine.get_epsilon(DELTA)
        elapsed = time.perf_counter() - start
        print(
            f"epoch {epoch}: test accuracy {score:.2%}, ε = {epsilon:.3f} at δ = {DELTA}, {elapsed:.0f} s", flush=True
        )
    if engine.ledger.broken:
        raise SystemExit(f"The run was remarked on: {engine.ledger.broken[0]}")
    if args.epochs == EPOCHS and score < TARGET:
        raise SystemExit(f"The last epoch's accuracy is below the target of {TARGET:.1%}.")


if __name__ == "__main__":
    main()

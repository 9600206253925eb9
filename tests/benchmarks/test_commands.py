import re

import pytest

from benchmarks import fashion_mnist, loader, long_run, memory, noise, privacy_units
from dpgrad import demo


def test_loader_benchmark_compares_both_loaders(capsys):
    loader.main(["--rows", "100", "--batch-size", "50", "--batches", "5"])
    assert capsys.readouterr().out.count("| 100 |") == 4


def test_noise_benchmark_covers_secure_mode(capsys):
    noise.main(["--values", "100", "--rounds", "1"])
    assert "secure mode" in capsys.readouterr().out


def test_accuracy_benchmark_reports_each_epoch(capsys):
    fashion_mnist.main(["--data", str(demo._SUBSET), "--epochs", "1"])
    assert "epoch 1: test accuracy" in capsys.readouterr().out


@pytest.mark.skipif(not memory.can_measure("cpu"), reason="needs Linux")
def test_long_run_catches_a_leak(monkeypatch):
    leaked = []
    monkeypatch.setattr(
        long_run.Dpgrad, "clear", lambda self: (self.optimizer.zero_grad(), leaked.append(b"x" * 2**23))
    )
    with pytest.raises(SystemExit, match="Memory grew"):
        long_run.main(["--steps", "10", "--batch-scale", "0.01"])


def test_unit_benchmark_gives_a_ratio_for_equal_and_for_unequal_units(capsys):
    privacy_units.main(["--workloads", "mlp", "--rounds", "1", "--seconds", "0"])
    assert re.search(r"\| `mlp` \| 256 \| [\d.]+ \| [\d.]+x \| [\d.]+x \|", capsys.readouterr().out)

"""Whole objects that release 0.1 pickled open, and then give what they give in the release."""

import json
import os
import pickle
import ssl
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import dpgrad
from scripts import make_release_fixtures as release

ROOT = Path(__file__).parent.parent
PICKLES = ROOT / "tests" / "fixtures" / "release-0.1" / "pickles"
EXPECTED = json.loads((PICKLES / "expected.json").read_text(encoding="utf-8"))

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")


def assert_same(actual, expected, where):
    """Compare nested plain values. Seeded noise may round differently on other hardware."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-7, abs=1e-9), where
    else:
        assert actual == expected, where


def test_every_fixture_has_a_use():
    files = {path.name for path in PICKLES.iterdir()} - {"expected.json"}
    assert files == EXPECTED.keys() == release.CASES.keys()


@pytest.mark.parametrize("saved_again", [False, True], ids=["as released", "saved again"])
@pytest.mark.parametrize("name", EXPECTED)
def test_pickle_gives_what_it_gives_in_the_release(name, saved_again, tmp_path):
    if name == "callback.pt":
        pytest.importorskip("lightning.pytorch")
    with release.one_rank() if name == "model-replicated.pt" else nullcontext():
        loaded = release.load(PICKLES / name)
        if saved_again:
            release.save(loaded, tmp_path / name)
            loaded = release.load(tmp_path / name)
        assert_same(release.CASES[name].use(loaded), EXPECTED[name], name)


@pytest.mark.parametrize(
    ("name", "owner", "source"), [("optimizer-os-seeded.pt", os, "urandom"), ("optimizer-secure.pt", ssl, "RAND_bytes")]
)
def test_unseeded_optimizer_takes_new_noise_from_its_own_source(name, owner, source, monkeypatch):
    def train_on():
        return release.use_optimizer(release.load(PICKLES / name))["weights"]

    assert train_on() != train_on()
    monkeypatch.setattr(owner, source, lambda count: bytes(index % 251 for index in range(count)))
    assert train_on() == train_on() != EXPECTED[name]["weights"]


def test_engine_takes_a_checkpoint_before_any_call_of_make_private(tmp_path):
    used, unused = (release.load(PICKLES / name) for name in ("engine-used.pkl", "engine-unused.pkl"))
    used.save_checkpoint(path=tmp_path / "run.pt", module=release.small_model())
    unused.load_checkpoint(path=tmp_path / "run.pt", module=release.small_model())
    assert unused.get_epsilon(release.DELTA) == pytest.approx(EXPECTED["engine-used.pkl"]["before"][0])


def run_in_new_process(code):
    subprocess.run([sys.executable, "-c", code, PICKLES], cwd=ROOT, check=True)


def test_pickles_open_in_a_process_that_has_not_imported_dpgrad():
    run_in_new_process(
        """
import pickle, sys, torch
from pathlib import Path

folder = Path(sys.argv[1])
collate = pickle.loads((folder / "pad-collate.pkl").read_bytes())
clipping = torch.load(folder / "adaptive-clipping.pt", weights_only=False)
model = torch.load(folder / "model-frozen-batch-norm.pt", weights_only=False)
_, optimizer = torch.load(folder / "optimizer-adaptive.pt", weights_only=False)

import dpgrad

assert type(collate) is dpgrad.PadCollate
assert type(optimizer) is dpgrad.DPOptimizer
assert clipping == dpgrad.AdaptiveClipping(0.7, 0.3, 2.0, 0.01, 9.0)
assert dpgrad.ModuleValidator.is_valid(model.train())
"""
    )


def test_accounting_pickles_open_without_torch():
    run_in_new_process(
        """
import pickle, sys
from pathlib import Path

def load(name):
    return pickle.loads(Path(sys.argv[1], name).read_bytes())

assert abs(load("ledger.pkl").accountant.get_epsilon(1e-3) - load("report.pkl").epsilon) < 1e-6
assert load("budget.pkl")[0].max_epsilon == 2
assert "torch" not in sys.modules
"""
    )


def test_weights_only_load_needs_the_class_allowed_under_its_released_path():
    # Torch compares the path in the file with the allowed ones as text, and imports nothing.
    file = PICKLES / "adaptive-clipping.pt"
    refused = pytest.raises(pickle.UnpicklingError, match=r"dpgrad\.clipping\.AdaptiveClipping")
    with torch.serialization.safe_globals([dpgrad.AdaptiveClipping]), refused:
        torch.load(file, weights_only=True)
    with torch.serialization.safe_globals([(dpgrad.AdaptiveClipping, "dpgrad.clipping.AdaptiveClipping")]):
        assert torch.load(file, weights_only=True) == release.adaptive_clipping()

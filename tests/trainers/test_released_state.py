"""The trainers resume from what release 0.1 saved within an epoch, and end as its own uninterrupted run did."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from dpgrad.accountants import Ledger
from dpgrad.trainers import session
from scripts import make_release_fixtures as release

SAVED = Path(__file__).parent.parent / "fixtures" / "release-0.1" / "trainers"
EXPECTED = json.loads((SAVED / "expected.json").read_text(encoding="utf-8"))

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning"),
]


@pytest.fixture
def lightning():
    pytest.importorskip("lightning.pytorch")


@pytest.fixture
def transformers():
    pytest.importorskip("transformers")
    yield
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["lightning", "transformers"])
def trainer_name(request):
    request.getfixturevalue(request.param)
    return request.param


def resume(trainer_name, folder):
    if trainer_name == "lightning":
        return release.fit_lightning(resume=SAVED / "lightning.ckpt")
    checkpoint = shutil.copytree(SAVED / "transformers", folder / f"checkpoint-{release.STOPPED_AT}")
    return release.train_transformers(folder, resume=checkpoint)


def pretend_version_2(monkeypatch, migration):
    monkeypatch.setattr(session, "VERSION", 2)
    monkeypatch.setattr(session, "MIGRATIONS", {1: migration})


def assert_resumed_to(actual, expected):
    assert actual["steps_taken"] == expected["steps_taken"][release.STOPPED_AT :] == [5, 6]
    # σ comes from the checkpoint, to the last digit, so the ledger has one row.
    assert [list(row) for row in actual["history"]] == expected["history"]
    assert actual["epsilon"] == pytest.approx(expected["epsilon"])
    assert actual["broken"] == []
    assert actual["weights"] == pytest.approx(expected["weights"], rel=1e-7, abs=1e-9)


def test_trainer_resumes_from_the_released_checkpoint(trainer_name, tmp_path):
    assert_resumed_to(resume(trainer_name, tmp_path), EXPECTED[trainer_name])


def test_released_state_is_migrated_once_as_version_1_and_resumes(trainer_name, tmp_path, monkeypatch):
    versions_seen = []

    def to_version_2(state):
        versions_seen.append(state["version"])
        return state

    pretend_version_2(monkeypatch, to_version_2)
    assert_resumed_to(resume(trainer_name, tmp_path), EXPECTED[trainer_name])
    assert versions_seen == [1]


def test_training_goes_on_from_what_the_migration_returns(trainer_name, tmp_path, monkeypatch):
    def with_twice_the_noise(state):
        state["engine"]["private"]["noise_multiplier"] *= 2
        return state

    pretend_version_2(monkeypatch, with_twice_the_noise)
    ((noise_multiplier, sample_rate, steps),) = EXPECTED[trainer_name]["history"]
    before, after = resume(trainer_name, tmp_path)["history"]
    assert list(before) == [noise_multiplier, sample_rate, release.STOPPED_AT]
    assert list(after) == [2 * noise_multiplier, sample_rate, steps - release.STOPPED_AT]


def test_ledger_beside_the_released_weights_has_the_steps_so_far():
    ledger = Ledger.load(SAVED / "transformers" / "privacy_ledger.json")
    ((noise_multiplier, sample_rate, _),) = EXPECTED["transformers"]["history"]
    assert ledger.accountant.history == [(noise_multiplier, sample_rate, release.STOPPED_AT)]


def test_released_states_have_no_version_number():
    """A fixture that later code had written would not test the migration."""
    from_lightning = torch.load(SAVED / "lightning.ckpt", weights_only=True)["callbacks"]["dpgrad"]
    from_transformers = torch.load(SAVED / "transformers" / "privacy_state.pt", weights_only=True)["run"]
    assert from_lightning.keys() == from_transformers.keys() == {"engine", "purpose", "first_norm", "epoch_length"}

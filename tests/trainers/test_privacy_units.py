"""`privacy_unit` in both trainers."""

import pytest

from dpgrad import DpgradError, PrivacyUnit
from dpgrad.accountants import Ledger
from tests.trainers import lightning_runs as lightning
from tests.trainers import transformers_runs as hugging_face
from tests.trainers.plain_loop import DELTA, assert_poisson_ledger, assert_same_weights

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")]

PATIENTS = PrivacyUnit(list("abcabdeafbac"), max_rows=3)
USERS = ["ann", "bo", "ann", "cy", "di", "ann", "bo", "cy"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_lightning_takes_the_plain_loops_steps_and_resumes_only_with_the_same_unit():
    private = {"privacy_unit": PATIENTS, "max_physical_batch_size": 4}
    module, engine, _ = lightning.fit(lightning.every_step("saved"), data=lightning.loader(2), private=private)
    assert_same_weights(module, lightning.plain(6, 2, privacy_unit=PATIENTS).model)
    assert_poisson_ledger(engine, 0.8, 2 / 6, 6)
    assert engine.ledger.unit == "patient"
    resumed, _, _ = lightning.fit(data=lightning.loader(2), private=private, ckpt_path="saved/step=2.ckpt")
    assert_same_weights(resumed, module, 0)
    with pytest.raises(DpgradError, match="protects one 'patient'"):
        lightning.fit(data=lightning.loader(2), ckpt_path="saved/step=2.ckpt")


def test_lightning_meets_a_target_over_epochs_of_units():
    private = {"privacy_unit": PATIENTS, "noise_multiplier": None, "target_epsilon": 5}
    _, engine, _ = lightning.fit(data=lightning.loader(4), private=private)
    assert engine.accountant.steps == 4
    assert 4.9 < engine.get_epsilon(DELTA) <= 5


def with_authors():
    return [row | {"author": user} for row, user in zip(hugging_face.texts(), USERS, strict=True)]


def as_arrow_dataset():
    datasets = pytest.importorskip("datasets")
    rows = [{"input_ids": row["input_ids"].tolist(), "author": row["author"]} for row in with_authors()]
    backwards = datasets.Dataset(pytest.importorskip("pyarrow").Table.from_pylist(rows[::-1]), fingerprint="rows")
    return backwards.select(range(7, -1, -1)).with_format("torch", columns=["input_ids"])


@pytest.mark.parametrize(
    ("given", "dataset", "name", "max_rows"),
    [
        ("author", with_authors, "author", None),
        (PrivacyUnit("author", "user", 2), with_authors, "user", 2),
        (PrivacyUnit("author", "user", 2), as_arrow_dataset, "user", 2),
        pytest.param(PrivacyUnit(USERS, "user"), hugging_face.texts, "user", None, marks=pytest.mark.exhaustive),
    ],
)
def test_hugging_face_takes_the_plain_loops_steps(given, dataset, name, max_rows):
    # Accumulation asks for pieces of one row, which grow to hold a unit.
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    trainer = hugging_face.train({"privacy_unit": given}, {"train_dataset": dataset()}, **sizes)
    expected = hugging_face.plain(4, 2, privacy_unit=PrivacyUnit(USERS, max_rows=max_rows))
    assert_same_weights(trainer.model, expected.model, hugging_face.TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, 2 / 4, 4)
    trainer.save_model("saved")
    assert Ledger.load("saved/privacy_ledger.json").unit == name


def test_unusable_unit_is_refused_before_any_step():
    with pytest.raises(DpgradError, match="Pass the column itself"):
        lightning.fit(private={"privacy_unit": "patient_id"})
    with pytest.raises(DpgradError, match="names the column 'author'"):
        hugging_face.train({"privacy_unit": "author"})
    with pytest.raises(DpgradError, match="One author has up to 3 rows"):
        hugging_face.train({"privacy_unit": "author", "max_physical_batch_size": 2}, {"train_dataset": with_authors()})

import contextlib
import json

import pytest

from dpgrad import DpgradError
from dpgrad.accountants import Ledger, RDPAccountant, accountant, history
from dpgrad.accountants.ledger import decode
from dpgrad.accountants.ledger_json import MAX_FILE_BYTES, encode
from tests.accountants.test_ledger import FIXTURE, STEP


def ledger_of(sigmas, **changes):
    ledger = Ledger(RDPAccountant())
    for sigma in sigmas:
        ledger.record(**STEP | changes | {"noise_multiplier": sigma})
    return ledger


def mixed_ledger():
    """Imported steps, a schedule, steps given straight to the accountant, and later rounds."""
    ledger = Ledger.from_state_dict({"history": [(1.3, 0.02, 70)], "mechanism": "prv"})
    for sigma in (1.5, 1.4, 1.3):
        ledger.record(**STEP | {"noise_multiplier": sigma, "max_grad_norm": sigma, "clipping": "adaptive"})
    ledger.accountant.step(noise_multiplier=1.4, sample_rate=0.01, steps=5)
    ledger.record(**STEP | {"noise_multiplier": 1.4, "dataset_size": 500, "sample_rate": 0.02})
    ledger.record(**STEP | {"sampling": "unamplified", "sample_rate": 1})
    ledger.note_broken("σ was odd.")
    return ledger


def damaged_versions(contents):
    """Yield `contents` with each bit flipped, and with each digit replaced by each other."""
    for place, byte in enumerate(contents):
        others = {byte ^ 1 << bit for bit in range(8)}
        if chr(byte).isdigit():
            others |= set(b"0123456789") - {byte}
        for other in others:
            yield contents[:place] + bytes([other]) + contents[place + 1 :]


def accepted(contents):
    for damaged in damaged_versions(contents):
        with contextlib.suppress(DpgradError):
            yield decode(damaged, "file")[0]


def test_no_flipped_bit_or_edited_digit_changes_a_saved_ledger():
    ledger = mixed_ledger()
    assert all(each.state_dict() == ledger.state_dict() for each in accepted(encode(ledger.state_dict())))


def test_damage_to_a_file_without_a_checksum_is_refused_or_shows_as_imported_steps():
    whole = Ledger.load(FIXTURE).accountant
    for ledger in accepted(FIXTURE.read_bytes()):
        if ledger.accountant.history != whole.history:
            assert [row[:2] for row in ledger.accountant.history] == [row[:2] for row in whole.history]
            assert ledger.accountant.steps > whole.steps
            assert sum(setting.steps for setting in ledger._settings.values()) == whole.steps


@pytest.mark.parametrize("sigma", [0.5, 9.1])
def test_long_run_without_a_checksum_is_checked_both_ways(sigma):
    state = ledger_of([1.1]).state_dict()
    state["settings"][0]["steps"], state["accountant"]["history"] = 10**6, [[sigma, 0.01, 10**6]]
    with pytest.raises(DpgradError, match="history does not have"):
        Ledger.from_state_dict(state)


def test_ledger_with_every_kind_of_step_opens_without_a_checksum():
    state = mixed_ledger().state_dict()
    assert len(state["settings"]) == 3
    assert Ledger.from_state_dict(state).state_dict() == state


@pytest.mark.parametrize("sigmas", [[2.1 * 0.999**step for step in range(130)], [1.1, 1.3] * 65])
def test_history_that_was_compacted_still_fits_its_settings(monkeypatch, sigmas):
    for module in (accountant, history):
        monkeypatch.setattr(module, "MAX_ROWS", 100)
    ledger = ledger_of(sigmas)
    assert ledger.accountant.history[0][0] < sigmas[0]
    assert Ledger.from_state_dict(ledger.state_dict())._settings == ledger._settings


def test_ledger_whose_history_was_replaced_is_saved_with_a_line_that_says_so():
    ledger = ledger_of([1.1])
    ledger.accountant.history = [(2.0, 0.5, 7)]
    loaded = Ledger.from_state_dict(ledger.state_dict())
    assert loaded.accountant.history == [(2.0, 0.5, 7)]
    assert "history was replaced" in loaded.broken[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_checksum_survives_another_tools_layout(tmp_path, encoding):
    ledger, path = mixed_ledger(), tmp_path / "ledger.json"
    ledger.save(path)
    state = json.loads(path.read_text().replace("1.0,", "1,"))
    path.write_text(json.dumps(state, indent=4, sort_keys=True, ensure_ascii=False), encoding, newline="\r\n")
    assert Ledger.load(path).state_dict() == ledger.state_dict()


def test_oversized_file_is_refused_with_the_limit(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(DpgradError, match="limit is 32 MiB"):
        Ledger.load(tmp_path / "huge.json")


def test_checksum_of_a_file_saved_earlier_still_matches():
    saved = FIXTURE.with_name("ledger_v1_checksum.json")
    assert "checksum" in json.loads(saved.read_bytes())
    assert Ledger.load(saved).state_dict() == Ledger.load(FIXTURE).state_dict()

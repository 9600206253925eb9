import contextlib
import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from dpgrad import DpgradError, PrivacyEngine
from dpgrad.schedulers import ExponentialGradClip, ExponentialNoise
from dpgrad.training import checkpoints, run_state
from tests.oracle import privatize
from tests.toy_models import classify, table

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")


class Run:
    """A program that starts from the top each time, as a restarted process does."""

    def __init__(self, seeded=True, width=6, **options):
        torch.manual_seed(0)
        self.engine = PrivacyEngine()
        model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.Linear(width, 3)).double()
        self.model, self.optimizer, self.loader = privatize(
            model, table(20), noise=1.0, engine=self.engine, optimizer=torch.optim.Adam(model.parameters(), 0.1),
            noise_generator=torch.Generator().manual_seed(1) if seeded else None, **{"batch_size": 5} | options,
        )  # fmt: skip
        lr = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.schedulers = [lr, ExponentialNoise(self.optimizer, gamma=0.95)]
        if "clipping" not in options:
            self.schedulers.append(ExponentialGradClip(self.optimizer, gamma=0.9))
        self.parts = {"module": self.model, "optimizer": self.optimizer, "lr_scheduler": lr}

    def train(self, until):
        while self.engine.accountant.steps < until:
            for batch in self.loader:
                self.optimizer.zero_grad()
                classify(self.model, *batch).backward()
                self.optimizer.step()
                for scheduler in self.schedulers if self.optimizer.released else ():
                    scheduler.step()
                if self.engine.accountant.steps == until:
                    break
        return self

    def save(self, path, **options):
        self.engine.save_checkpoint(path=path, **self.parts | options)
        return self

    def load(self, path, **options):
        self.engine.load_checkpoint(path=path, **self.parts | options)
        return self

    def snapshot(self):
        numbers = [self.optimizer.noise_multiplier, self.optimizer.max_grad_norm, self.optimizer.param_groups[0]["lr"]]
        return copy.deepcopy(
            [self.model.state_dict(), self.optimizer.state_dict()["state"], numbers, self.engine.accountant.history]
        )


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"max_physical_batch_size": 2}, {"clipping": "adaptive"}, {"poisson_sampling": False}]
)
@pytest.mark.parametrize("stop", [0, 3, 4, 6])
def test_seeded_run_resumes_exactly(tmp_path, stop, options):
    whole = Run(**options).train(10).snapshot()
    Run(**options).train(stop).save(tmp_path / "run.pt").train(stop + 2)
    resumed = Run(**options).load(tmp_path / "run.pt").save(tmp_path / "again.pt")
    assert_identical(resumed.train(10).snapshot(), whole)
    assert_identical(Run(**options).load(tmp_path / "again.pt").train(10).snapshot(), whole)


def test_unseeded_run_stores_no_generator_state_and_finishes_its_epoch(tmp_path):
    Run(seeded=False).train(3).save(tmp_path / "run.pt")
    private = torch.load(tmp_path / "run.pt", weights_only=True)["private"]
    assert private["noise"] == private["position"]["stream"] == {"name": "os-seeded"}
    assert private["torch_random"] == []
    first, second = (Run(seeded=False).load(tmp_path / "run.pt") for _ in range(2))
    assert [len(list(first.loader)) for _ in range(2)] == [1, 4]
    assert not torch.equal(first.train(4).model[0].weight, second.train(4).model[0].weight)


def test_going_back_restores_weights_but_neither_budget_nor_noise(tmp_path):
    run = Run().train(2).save(tmp_path / "run.pt")
    saved, later = run.snapshot(), run.train(3).snapshot()
    assert_identical(run.load(tmp_path / "run.pt").snapshot()[:3], saved[:3])
    assert run.engine.accountant.steps == 3
    assert not torch.equal(run.train(4).model[0].weight, later[0]["0.weight"])


def test_another_batch_size_starts_a_new_epoch(tmp_path):
    Run().train(3).save(tmp_path / "run.pt")
    run = Run(batch_size=10).load(tmp_path / "run.pt")
    assert len(list(run.loader)) == 2
    assert [rate for _, rate, _ in run.train(4).engine.accountant.history] == [0.25] * 3 + [0.5]


def test_model_and_ledger_load_without_an_optimizer_with_the_users_values():
    file = io.BytesIO()
    run = Run().train(3).save(file, checkpoint_dict={"epoch": 7})
    engine, model = PrivacyEngine(), Run().model
    assert engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=model)["epoch"] == 7
    assert_identical(model.state_dict(), run.model.state_dict())
    assert engine.get_epsilon(1e-5) == run.engine.get_epsilon(1e-5)


def edited(change):
    def edit(path):
        state = torch.load(path, weights_only=True)
        change(state)
        torch.save(state, path)

    return edit


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weight = torch.load(path, weights_only=True)["module_state_dict"]["0.weight"]
    data[data.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_weight, "damaged"),
        (lambda path: path.unlink(), "Check the path"),
        (lambda path: torch.save({"module_state_dict": {}}, path), "not a dpgrad checkpoint"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "not a dpgrad checkpoint"),
        (edited(lambda state: state.update(version=2)), "Upgrade dpgrad"),
        (edited(lambda state: state.pop("ledger")), "ledger"),
        (edited(lambda state: state["schedulers"].pop("noise")), "noise_scheduler"),
        (edited(lambda state: state["private"].update(max_grad_norm=-1.0)), "max_grad_norm"),
        (lambda path: Run(width=5).train(1).save(path), "does not fit"),
        (lambda path: Run(seeded=False).train(1).save(path), "noise_generator"),
        (lambda path: Run().train(1).save(path, optimizer=None), "without an optimizer"),
    ],
)
def test_bad_file_is_explained_and_changes_nothing(tmp_path, damage, match):
    expected = Run().train(2).snapshot()
    Run().train(3).save(tmp_path / "run.pt")
    damage(tmp_path / "run.pt")
    run = Run()
    with pytest.raises(DpgradError, match=match):
        run.load(tmp_path / "run.pt")
    assert_identical(run.train(2).snapshot(), expected)


def test_checkpoint_cannot_erase_what_another_run_has_spent(tmp_path):
    Run().train(1).save(tmp_path / "run.pt")
    with pytest.raises(DpgradError, match="new engine"):
        Run().train(3).load(tmp_path / "run.pt")


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    run = Run().train(1).save(tmp_path / "run.pt")
    before = (tmp_path / "run.pt").read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(DpgradError, match="No space"):
        run.train(2).save(tmp_path / "run.pt")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("run.pt", before)]


def test_values_that_are_private_or_would_not_load_are_not_saved(tmp_path):
    run = Run()
    loss = classify(run.model, *table())
    for extra, match in [({"loss": loss}, "without noise"), ({"run": 1}, "reserved"), ({"model": run.model}, "safely")]:
        with pytest.raises(DpgradError, match=match):
            run.save(tmp_path / "run.pt", checkpoint_dict=extra)
    assert not list(tmp_path.iterdir())


def test_version_1_opens_whole():
    run, state = Run().load(FIXTURES / "checkpoint-v1.pt"), torch.load(FIXTURES / "checkpoint-v1.pt", weights_only=True)
    assert_identical(run.engine.accountant.history, [(0.95**step, 0.25, 1) for step in range(3)])
    assert_identical(run.snapshot()[:2], [state["module_state_dict"], state["optimizer_state_dict"]["state"]])
    assert run.snapshot()[2] == pytest.approx([0.95**3, 0.9**3, 0.1 * 0.9**3])
    assert len(list(run.loader)) == 1
    assert run.train(4).optimizer.noise_multiplier == pytest.approx(0.95**4)


def test_loading_an_earlier_checkpoint_after_a_later_one_keeps_the_budget_spent(tmp_path):
    Run().train(2).save(tmp_path / "best.pt").train(5).save(tmp_path / "last.pt")
    assert Run().load(tmp_path / "last.pt").load(tmp_path / "best.pt").engine.accountant.steps == 5
    assert Run().load(tmp_path / "best.pt").load(tmp_path / "last.pt").engine.accountant.steps == 5


def test_seeded_run_that_resumes_from_the_ledger_alone_repeats_neither_noise_nor_draws():
    def first_epoch(run):
        draws = [x for x, _ in run.loader]
        run.optimizer.step()
        return torch.cat(draws), run.model[0].weight.grad

    first, again, resumed = Run(), Run(), Run()
    seen = first_epoch(first)
    assert_identical(first_epoch(again), seen)
    resumed.engine.ledger.load_state_dict(first.engine.ledger.state_dict())
    assert not any(map(torch.equal, first_epoch(resumed), seen))


def test_numpy_numbers_from_a_schedule_are_saved_as_plain_ones(tmp_path):
    run = Run().train(1)
    run.optimizer.param_groups[0]["lr"] = np.cos(1.0)
    run.save(tmp_path / "run.pt", checkpoint_dict={"epoch": np.int64(3)})
    assert Run().load(tmp_path / "run.pt").optimizer.param_groups[0]["lr"] == np.cos(1.0)
    run.optimizer.param_groups[0]["note"] = run.model
    with pytest.raises(DpgradError, match=r"optimizer_state_dict.*safely"):
        run.save(tmp_path / "run.pt")


def test_engine_state_resumes_a_run_whose_weights_are_saved_elsewhere():
    whole, run, file = Run().train(7).snapshot(), Run().train(3), io.BytesIO()
    parts = {name: part.state_dict() for name, part in run.parts.items()}
    torch.save([run.engine.state_dict(run.optimizer), parts], file)
    resumed, (state, parts) = Run(), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for name, part in resumed.parts.items():
        part.load_state_dict(parts[name])
    resumed.engine.load_state_dict(state, resumed.optimizer)
    assert_identical(resumed.train(7).snapshot(), whole)


def test_checkpoint_of_another_branch_or_run_cannot_replace_a_loaded_ledger(tmp_path):
    Run().train(1).save(tmp_path / "fork.pt").train(5).save(tmp_path / "quiet.pt")
    branch = Run().load(tmp_path / "fork.pt")
    branch.optimizer.noise_multiplier = 0.1
    branch.train(3).save(tmp_path / "loud.pt")
    Run().train(6).save(tmp_path / "other.pt")
    for name in ("loud.pt", "other.pt"):
        with pytest.raises(DpgradError, match="new engine"):
            Run().load(tmp_path / "quiet.pt").load(tmp_path / name)


def test_pass_that_began_before_a_load_cannot_replay_its_draws(tmp_path):
    Run().train(3).save(tmp_path / "run.pt")
    run = Run()
    next(batches := iter(run.loader))
    run.load(tmp_path / "run.pt")
    with pytest.raises(DpgradError, match="start a new pass"):
        next(batches)


def test_no_flipped_bit_in_an_archives_headers_or_contents_changes_what_loads():
    file, state = io.BytesIO(), {"history": [[1.1, 0.1, 20]], "weight": torch.arange(4.0)}
    torch.save(state, file)
    for bit in range(8 * len(file.getvalue())):
        damaged = bytearray(file.getvalue())
        damaged[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(DpgradError):
            loaded = checkpoints._read(io.BytesIO(damaged), mapped=False)
            assert loaded["history"] == state["history"] and torch.equal(loaded["weight"], state["weight"])


def test_changed_ledger_in_an_engines_state_is_refused():
    run = Run().train(3)
    state = run.engine.state_dict(run.optimizer)
    state["ledger"]["accountant"]["history"][1][0] = 0.99  # Within the schedule's range.
    resumed = Run()
    with pytest.raises(DpgradError, match="checksum"):
        resumed.engine.load_state_dict(state, resumed.optimizer)


def test_saving_again_keeps_the_files_permissions(tmp_path):
    run = Run().save(tmp_path / "run.pt")
    (tmp_path / "run.pt").chmod(0o440)
    before = (tmp_path / "run.pt").stat().st_mode
    run.save(tmp_path / "run.pt")
    assert (tmp_path / "run.pt").stat().st_mode == before


def test_version_1_goes_through_each_migration_and_opens_whole(monkeypatch):
    expected = Run().load(FIXTURES / "checkpoint-v1.pt").train(10).snapshot()
    # The first migration takes the weights away, so the load works only if the second has put them back.
    migrations = {
        1: lambda state: state | {"weights": state["module_state_dict"], "module_state_dict": None},
        2: lambda state: state | {"module_state_dict": state["weights"], "migrated": True},
    }
    monkeypatch.setattr(run_state, "VERSION", 3)
    monkeypatch.setattr(run_state, "MIGRATIONS", migrations)
    run = Run()
    assert_identical(run.load(FIXTURES / "checkpoint-v1.pt").train(10).snapshot(), expected)
    assert run.engine.state_dict(run.optimizer)["version"] == 3
    contents = PrivacyEngine().load_checkpoint(path=FIXTURES / "checkpoint-v1.pt", module=Run().model)
    assert (contents["version"], contents["migrated"]) == (3, True)

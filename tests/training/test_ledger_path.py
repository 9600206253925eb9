"""Training with `PrivacyEngine(ledger_path=)`. Run as a program, this file is the process that the tests kill."""

import atexit
import contextlib
import datetime
import os
import shutil
import signal
import subprocess
import sys
from itertools import chain, islice, repeat
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import ledger_path
from dpgrad import BudgetExceededError, DpgradError, PrivacyEngine, PrivacyWarning
from dpgrad.accountants import Ledger, get_steps, reservations

ROOT = Path(__file__).parents[2]
BUDGET = {"max_epsilon": 4.0, "delta": 1e-5}
TARGET = {"target_epsilon": 4.0, "target_delta": 1e-5}


def records():
    return TensorDataset(torch.arange(400.0).view(100, 4) / 400, torch.arange(100) % 3)


class Run:
    def __init__(self, path, epochs=None, wrap=lambda model: model, **budget):
        torch.manual_seed(0)
        model = wrap(nn.Linear(4, 3))
        self.engine = PrivacyEngine("rdp", ledger_path=path, **budget)
        make = self.engine.make_private_with_epsilon if epochs else self.engine.make_private
        self.model, self.optimizer, self.loader = make(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(records(), batch_size=10),
            max_grad_norm=1e-3,
            noise_generator=torch.Generator().manual_seed(1),
            **(TARGET | {"epochs": epochs} if epochs else {"noise_multiplier": 1.5}),
        )
        self.parts = {"module": self.model, "optimizer": self.optimizer}
        self.draws, self.grads = [], []

    def train(self, steps):
        for x, y in islice(chain.from_iterable(repeat(self.loader)), steps):
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(x), y).backward()
            self.optimizer.step()
            self.draws.append(x.clone())
            self.grads.append(next(self.model.parameters()).grad.clone())
        return self

    def save(self, path):
        self.engine.save_checkpoint(path=path, **self.parts)
        return self

    def load(self, path):
        self.engine.load_checkpoint(path=path, **self.parts)
        return self


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.json"


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "run.pt"


def steps_in(path):
    return Ledger.load(path).accountant.steps


def start(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.training.test_ledger_path", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | loopback, text=True, **pipes)


def test_budget_holds_across_a_kill_and_a_live_process_keeps_others_out(path, checkpoint):
    with start("train_and_wait", path, checkpoint) as child:
        assert child.stdout.readline() == "trained\n"
        with pytest.raises(DpgradError, match="Another process"):
            Run(path)
        child.send_signal(signal.SIGKILL)
    spent = steps_in(path)
    assert 22 < spent <= 33
    run = Run(path, **BUDGET).load(checkpoint)
    with pytest.raises(BudgetExceededError):
        run.train(1000)
    assert spent + len(run.grads) == get_steps(**TARGET, noise_multiplier=1.5, sample_rate=0.1, accountant="rdp")
    assert Ledger.load(path).accountant.get_epsilon(1e-5) <= 4


def test_clean_exit_gives_reserved_steps_back(path, checkpoint):
    with start("train_and_wait", path, checkpoint) as child:
        child.communicate()
    assert (child.returncode, steps_in(path)) == (0, 22)


def test_two_ranks_share_one_file_and_a_failed_write_stops_both(path, tmp_path):
    ranks = [start("one_of_two_ranks", path, tmp_path / "store", rank) for rank in range(2)]
    for rank in ranks:
        rank.communicate()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert steps_in(path) == 14


def test_older_checkpoint_keeps_its_place_but_repeats_neither_noise_nor_draws(path, checkpoint):
    runs = [Run(path).train(3).save(checkpoint).train(4)]
    for _ in range(2):
        run = Run(path).load(checkpoint)
        assert len(list(run.loader)) == 7
        runs.append(run.load(checkpoint).train(4))
    runs.append(Run(path).train(4))
    assert runs[-1].engine.accountant.steps == 19
    draws = [tuple(draw.flatten().tolist()) for run in runs for draw in run.draws]
    assert len(set(draws)) == len(draws)
    # The same noise on other records would leave two gradients within a fraction of the noise of each other.
    noises = torch.stack([grad.flatten() for run in runs for grad in run.grads])
    assert torch.pdist(noises).min() > 0.4 * noises.norm(dim=1).mean()


def test_seeded_run_that_lost_no_step_resumes_exactly(path, checkpoint):
    whole = Run(None).train(7)
    Run(path).train(3).save(checkpoint)
    assert torch.equal(Run(path).load(checkpoint).train(4).model.weight, whole.model.weight)


def test_checkpoint_from_before_the_file_goes_into_it(path, checkpoint):
    Run(None).train(5).save(checkpoint)
    Run(path).load(checkpoint)
    assert steps_in(path) == 5
    Run(path).load(checkpoint).train(2)
    assert Run(path).load(checkpoint).engine.accountant.steps == 7


def test_saved_ledger_serves_as_the_file_for_its_runs_checkpoints(path, checkpoint):
    Run(None).train(2).save(checkpoint).train(3).engine.ledger.save(path)
    assert Run(path).load(checkpoint).engine.accountant.steps == 5


def test_checkpoint_of_another_run_is_refused(path, checkpoint):
    Run(None).train(2).save(checkpoint)
    run = Run(path).train(3)
    with pytest.raises(DpgradError, match="each have steps"):
        run.load(checkpoint)
    assert run.train(1).engine.accountant.steps == 4


def test_checkpoint_brings_an_old_copy_of_the_file_up_to_date(path, checkpoint, tmp_path):
    run = Run(path).train(2).save(checkpoint)
    shutil.copy(path, tmp_path / "backup.json")
    run.train(3).save(checkpoint)
    Run(tmp_path / "backup.json").load(checkpoint)
    assert steps_in(tmp_path / "backup.json") == 5


@pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")
def test_full_disk_stops_the_step_before_the_weights_change(path):
    run = Run(path).train(1)
    weight = run.model.weight.detach().clone()
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(DpgradError, match="No space"):
        run.train(1)
    assert torch.equal(run.model.weight, weight)
    assert run.engine.accountant.steps == steps_in(path) == 1
    assert run.train(1).engine.accountant.steps == 2
    assert not run.engine.ledger.broken


def test_run_with_a_target_ends_at_it_despite_lost_steps(path, checkpoint):
    Run(path, epochs=3).train(10).save(checkpoint).train(8)
    Run(path, epochs=3).load(checkpoint).train(5).save(checkpoint).train(4)
    run = Run(path, epochs=3).load(checkpoint).train(15)
    assert run.engine.accountant.steps == 42
    assert 3.99 < run.engine.get_epsilon(1e-5) <= 4


def test_target_that_is_used_up_is_explained(path):
    Run(path).train(150)
    with pytest.raises(DpgradError, match="150 steps have already spent"):
        Run(path, epochs=1)


def test_engine_takes_in_what_was_spent_between_its_creation_and_make_private(path):
    waiting, model = PrivacyEngine("rdp", ledger_path=path), nn.Linear(4, 3)
    Run(path).train(30)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "data_loader": DataLoader(records(), batch_size=10)}
    _, optimizer, _ = waiting.make_private_with_epsilon(module=model, max_grad_norm=1.0, epochs=3, **options, **TARGET)
    waiting.accountant.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=0.1, steps=30)
    assert waiting.accountant.steps == 60
    assert 3.99 < waiting.get_epsilon(1e-5) <= 4


def test_broken_assumptions_outlive_an_older_checkpoint(path, checkpoint):
    run = Run(path).save(checkpoint)
    nn.functional.cross_entropy(run.model(torch.ones(2, 4)), torch.tensor([0, 1])).backward()
    with pytest.warns(PrivacyWarning):
        run.optimizer.step()
    assert Run(path).load(checkpoint).engine.ledger.broken == run.engine.ledger.broken != []


def test_lightning_resumes_with_the_lost_steps_spent_and_meets_its_target(path, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from dpgrad.trainers.lightning import PrivacyCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def training_step(self, batch):
            if self.global_step == self.crash_at:
                raise InterruptedError
            return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for Model.crash_at, resumed in ((16, None), (None, tmp_path / "saved.ckpt")):
        engine = PrivacyEngine("rdp", ledger_path=path)
        privacy = PrivacyCallback(delta=1e-5, max_grad_norm=1.0, target_epsilon=4.0, engine=engine)
        saver = lightning.callbacks.ModelCheckpoint(tmp_path, "saved")
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[privacy, saver])
        with contextlib.suppress(InterruptedError):
            trainer.fit(Model(), DataLoader(records(), batch_size=10), ckpt_path=resumed)
    assert steps_in(path) == 26
    assert 3.99 < engine.get_epsilon(1e-5) <= 4


def test_hugging_face_resumes_with_the_lost_steps_spent(path, tmp_path):
    transformers = pytest.importorskip("transformers")
    from dpgrad.trainers.transformers import PrivateTrainer

    class Model(nn.Linear):
        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(super().forward(x), labels)}

    rows = [{"x": x, "labels": y} for x, y in records()]
    options = {"per_device_train_batch_size": 10, "max_steps": 6, "save_steps": 4, "use_cpu": True, "report_to": []}
    for resumed in (None, str(tmp_path / "out" / "checkpoint-4")):
        engine, args = (
            PrivacyEngine("rdp", ledger_path=path),
            transformers.TrainingArguments(tmp_path / "out", **options),
        )
        privacy = {"delta": 1e-5, "max_grad_norm": 1.0, "noise_multiplier": 1.0, "engine": engine}
        PrivateTrainer(Model(4, 3), args, train_dataset=rows, **privacy).train(resumed)
    assert steps_in(path) == 8


def test_benchmark_covers_a_schedule(capsys):
    ledger_path.main(["--steps", "3"])
    assert "| new at every step |" in capsys.readouterr().out


def train_and_wait(path, checkpoint):
    reservations._TRAINING_PER_WRITE = 1e9  # Reserve, whatever this disk's speed.
    run = Run(path, **BUDGET).train(5).save(checkpoint).train(17)
    print("trained", flush=True)
    sys.stdin.read()
    return run


def one_of_two_ranks(path, store, rank):
    reservations._TRAINING_PER_WRITE = 1e9
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=int(rank))
    options = {"wrap": nn.parallel.DistributedDataParallel, **BUDGET}
    first = Run(path, **options).train(12)
    run = Run(path, **options)
    assert run.engine.ledger.state_dict() == first.engine.ledger.state_dict()
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(DpgradError, match="No space"):
        run.train(1)
    assert run.train(2).engine.accountant.steps == 14
    dist.destroy_process_group()
    # A gloo thread that is still alive can abort the process while Python shuts down. So only the exit handlers run.
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    alive_until_exit = globals()[sys.argv[1]](*sys.argv[2:])

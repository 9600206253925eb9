"""Write the fixtures that show whether this code opens what release 0.1 saved.

They are made with the released code, once, and are never regenerated. To make them in a new folder:

    git worktree add ../release 513b006
    PYTHONPATH=../release python scripts/make_release_fixtures.py ../release FOLDER

Each case has a function that builds an object, and one that uses it and returns plain values. This script pickles the
object, opens the pickle again, and writes down what using it gives. The tests use the same pickle in the same way.
Only the public API is called, and no pickle refers to this file.
"""

import argparse
import inspect
import json
import math
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import dpgrad
import dpgrad.accountants
import dpgrad.report
import dpgrad.schedulers

ROWS, BATCH_SIZE, DELTA = 12, 4, 1e-3
#: The trainers take two epochs of three steps, and are stopped within the second.
STOPPED_AT = 4

# Data and weights come from a formula, so that they are the same on every version of torch.


def wave(*shape: int, phase: float = 0.0) -> Tensor:
    places = torch.arange(math.prod(shape), dtype=torch.float64)
    return torch.sin(0.7 * places**2 + phase).reshape(shape)


def with_fixed_weights(model: nn.Module) -> nn.Module:
    model = model.double()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = wave(*parameter.shape, phase=number + 1)
    return model


def small_model() -> nn.Module:
    return with_fixed_weights(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2)))


def records() -> tuple[Tensor, Tensor]:
    return wave(ROWS, 3), torch.arange(ROWS) % 2


def plain_loader(**options: Any) -> DataLoader[Any]:
    return DataLoader(TensorDataset(*records()), batch_size=BATCH_SIZE, **options)


def seed(number: int = 1) -> torch.Generator:
    return torch.Generator().manual_seed(number)


def weights(model: nn.Module) -> list[float]:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def train(model: nn.Module, optimizer: Any, batches: Iterable[Any], schedulers: Iterable[Any] = ()) -> None:
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


class Run(NamedTuple):
    engine: Any
    model: nn.Module
    optimizer: Any
    loader: Any


def private_run(
    model: nn.Module | None = None, optimizer: Any = None, loader: Any = None, engine: Any = None, **options: Any
) -> Run:
    """Call `make_private` with a seed, and train for an epoch. Whatever is not given is made anew."""
    engine = dpgrad.PrivacyEngine() if engine is None else engine
    model = small_model() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) if optimizer is None else optimizer
    loader = plain_loader() if loader is None else loader
    options = {"noise_multiplier": 1.5, "max_grad_norm": 0.5, "noise_generator": seed()} | options
    model, optimizer, loader = engine.make_private(module=model, optimizer=optimizer, data_loader=loader, **options)
    train(model, optimizer, loader)
    return Run(engine, model, optimizer, loader)


def spending(ledger: Any) -> dict[str, Any]:
    return {
        "history": ledger.accountant.history,
        "epsilon": ledger.accountant.get_epsilon(DELTA),
        "broken": ledger.broken,
    }


def outcome(run: Run) -> dict[str, Any]:
    return {"weights": weights(run.model), **spending(run.engine.ledger)}


# Models


def fixed_model(freeze_batch_norm: bool) -> nn.Module:
    model = with_fixed_weights(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    model(wave(8, 3, phase=2.0))  # Gives the batch norm statistics of its own.
    return dpgrad.ModuleValidator.fix(model, freeze_batch_norm=freeze_batch_norm)


def use_model(model: nn.Module) -> dict[str, Any]:
    model.train()
    with torch.no_grad():
        outputs = model(records()[0]).tolist()
    return {"outputs": outputs, "valid": dpgrad.ModuleValidator.is_valid(model), **outcome(private_run(model))}


def private_lstm() -> nn.Module:
    lstm = with_fixed_weights(nn.LSTM(3, 2, batch_first=True))
    optimizer = torch.optim.SGD(lstm.parameters(), lr=0.1)
    dpgrad.PrivacyEngine().make_private(
        module=lstm, optimizer=optimizer, data_loader=plain_loader(), noise_multiplier=1.0, max_grad_norm=1.0
    )
    return lstm


def use_lstm(lstm: nn.Module) -> list[Any]:
    dpgrad.GradSampleModule(lstm, loss_reduction="sum")(wave(2, 4, 3))[0].sum().backward()
    return [parameter.grad_sample.tolist() for parameter in lstm.parameters()]


def grad_sample_module() -> nn.Module:
    module = dpgrad.GradSampleModule(small_model())
    inputs, labels = records()
    F.cross_entropy(module(inputs), labels).backward()
    module.zero_grad()
    return module


def use_grad_sample_module(module: nn.Module) -> dict[str, Any]:
    inputs, labels = records()
    outputs = module(inputs).tolist()
    module = dpgrad.GradSampleModule(module)  # A copy takes no per-record gradients until it is wrapped again.
    F.cross_entropy(module(inputs[:3]), labels[:3]).backward()
    grads = [parameter.grad_sample.tolist() for parameter in module.parameters()]
    return {"outputs": outputs, "grads": grads, "unwrapped": type(module.to_standard_module()).__name__}


@contextmanager
def one_rank() -> Iterator[None]:
    """Be a job of one process, which `DistributedDataParallel` needs."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def replicated_model() -> tuple[type, nn.Module]:
    """Return the wrapper's class and the model inside it. Torch's part of a wrapper differs between its versions."""
    wrapper = private_run(dpgrad.DifferentiallyPrivateDistributedDataParallel(small_model())).model
    return type(wrapper), wrapper.module


def use_replicated_model(parts: tuple[type, nn.Module]) -> dict[str, Any]:
    wrapper_class, model = parts
    return use_model(wrapper_class(model))


# Optimizers


def optimizer_by_hand(**options: Any) -> tuple[nn.Module, Any]:
    model = small_model()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}]
    options = {"noise_multiplier": 0.8, "max_grad_norm": 0.5, "generator": seed()} | options
    optimizer = dpgrad.DPOptimizer(torch.optim.Adam(groups, lr=0.1), expected_batch_size=BATCH_SIZE, **options)
    train(dpgrad.GradSampleModule(model), optimizer, plain_loader())
    return model, optimizer


def optimizer_from_engine(**options: Any) -> tuple[nn.Module, Any]:
    run = private_run(**options)
    return run.model, run.optimizer


def use_optimizer(parts: tuple[Any, ...]) -> dict[str, Any]:
    """Train on for an epoch, with the noise that the optimizer's seed has left."""
    model, optimizer, *schedulers = parts
    train(dpgrad.GradSampleModule(model), optimizer, plain_loader(), schedulers)
    return {
        "weights": weights(model),
        "noise_multiplier": optimizer.noise_multiplier,
        "max_grad_norm": optimizer.max_grad_norm,
        "expected_batch_size": optimizer.expected_batch_size,
        "released": optimizer.released,
        "rates": [group["lr"] for group in optimizer.original_optimizer.param_groups],
        "schedulers": [scheduler.last_epoch for scheduler in schedulers],
    }


def use_optimizer_without_noise(parts: tuple[Any, ...]) -> dict[str, Any]:
    parts[1].noise_multiplier = 0.0
    return use_optimizer(parts)


def model_of(optimizer: Any) -> nn.Module:
    """Return a new model around the optimizer's own parameters."""
    model = small_model()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    model[0].weight, model[0].bias, model[2].weight, model[2].bias = parameters
    return model


def use_optimizer_alone(optimizer: Any) -> dict[str, Any]:
    return use_optimizer((model_of(optimizer), optimizer))


def with_schedulers(noise: Callable[..., Any], grad_clip: Callable[..., Any]) -> tuple[Any, ...]:
    run = private_run()
    schedulers = [noise(run.optimizer), grad_clip(run.optimizer)]
    schedulers.append(torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9))
    train(run.model, run.optimizer, run.loader, schedulers)
    return run.model, run.optimizer, *schedulers


def use_scheduler_alone(scheduler: Any) -> dict[str, Any]:
    return use_optimizer((model_of(scheduler.optimizer), scheduler.optimizer, scheduler))


def use_clipping(clipping: Any) -> dict[str, Any]:
    run = private_run(clipping=clipping)
    return {"repr": repr(clipping), "max_grad_norm": run.optimizer.max_grad_norm, **outcome(run)}


# Data


def ragged_rows() -> list[dict[str, Any]]:
    return [{"tokens": torch.arange(1, 2 + row % 3), "label": row % 2} for row in range(ROWS)]


def pad_collate() -> Any:
    return dpgrad.PadCollate(axes=0, align=4, fill_value={"tokens": -1}, fields=["tokens"], return_lengths=True)


def listed(batch: dict[str, Any]) -> dict[str, Any]:
    tokens, lengths = batch["tokens"]
    return {"tokens": tokens.tolist(), "lengths": lengths.tolist(), "label": batch["label"].tolist()}


def loader_by_hand(epochs: int) -> Any:
    loader = dpgrad.DPDataLoader(ragged_rows(), sample_rate=0.25, generator=seed(), collate_fn=pad_collate())
    for _ in range(epochs):
        list(loader)
    return loader


def use_loader_by_hand(loader: Any) -> dict[str, Any]:
    sizes = {"length": len(loader), "rate": loader.sample_rate, "expected": loader.expected_batch_size}
    return {**sizes, "batches": [listed(batch) for batch in loader]}


def edited_loader() -> Any:
    loader = loader_by_hand(epochs=0)
    loader.classes = ["cat", "dog"]
    loader.sample_rate = loader.batch_sampler.sample_rate = 0.5
    loader.batch_sampler.steps = 3
    return loader


def use_edited_loader(loader: Any) -> dict[str, Any]:
    return {**use_loader_by_hand(loader), "classes": loader.classes}


def evaluated_run() -> Run:
    """Train for an epoch, and then read another without a step.

    A seeded loader of an engine moves its stream on by the ledger's steps when an epoch starts. An unpickled loader
    belongs to no engine, so its draws can equal the release's only if no step has been taken since then.
    """
    run = private_run()
    list(run.loader)
    return run


def use_loader(loader: Any) -> list[Any]:
    return [inputs.tolist() for inputs, _ in loader]


def memory_manager() -> tuple[Any, ...]:
    run = evaluated_run()
    manager = dpgrad.BatchMemoryManager(data_loader=run.loader, max_physical_batch_size=2, optimizer=run.optimizer)
    return run.model, run.optimizer, manager


def use_memory_manager(parts: tuple[Any, ...]) -> list[float]:
    model, optimizer, manager = parts
    with manager as loader:
        train(dpgrad.GradSampleModule(model), optimizer, loader)
    return weights(model)


# Engines


def budgeted_engine() -> Any:
    return dpgrad.PrivacyEngine("rdp", max_epsilon=3.0, delta=DELTA)


def use_engine(engine: Any) -> dict[str, Any]:
    """Train a new model until the engine's budget is spent."""
    before = [engine.get_epsilon(DELTA), engine.report(DELTA).steps, engine.secure_mode]
    run = private_run(engine=engine)
    try:
        for _ in range(20):
            train(run.model, run.optimizer, run.loader)
    except dpgrad.BudgetExceededError:
        engine.load_state_dict(engine.state_dict(run.optimizer), run.optimizer)
        return {"before": before, "reported": engine.report(DELTA).epsilon, **outcome(run)}
    raise AssertionError("The budget was not enforced.")


def use_whole_run(parts: tuple[Any, ...]) -> dict[str, Any]:
    engine, model, optimizer, loader = parts
    return outcome(private_run(model, optimizer, loader, engine))


# Accounting


def accountant(name: str) -> Any:
    built = dpgrad.accountants.create_accountant(name)
    built.step(noise_multiplier=1.2, sample_rate=0.05, steps=30)
    built.step(noise_multiplier=2.0, sample_rate=0.1, steps=5)
    built.get_epsilon(DELTA)  # Fills whatever it caches.
    return built


def use_accountant(loaded: Any) -> dict[str, Any]:
    before = loaded.get_epsilon(DELTA)
    loaded.step(noise_multiplier=2.0, sample_rate=0.1)
    return {"before": before, "after": loaded.get_epsilon(DELTA), "history": loaded.history, "steps": loaded.steps}


def record_step(ledger: Any, sampling: str, sample_rate: float) -> None:
    ledger.record(
        noise_multiplier=3.0,
        sample_rate=sample_rate,
        max_grad_norm=0.5,
        sampling=sampling,
        dataset_size=ROWS,
        batch_size=BATCH_SIZE,
        clipping="flat",
        noise_source="os-seeded",
    )


def ledger() -> Any:
    built = dpgrad.accountants.Ledger(accountant("pld"))
    record_step(built, "poisson", 1 / 3)
    record_step(built, "unamplified", 1.0)
    built.note_broken("A batch was used twice.")
    return built


def use_ledger(loaded: Any) -> dict[str, Any]:
    record_step(loaded, "poisson", 1 / 3)
    copy = dpgrad.accountants.Ledger(dpgrad.accountants.create_accountant("pld"))
    copy.load_state_dict(loaded.state_dict())
    return {**spending(loaded), "report": use_report(dpgrad.report.PrivacyReport.from_ledger(copy, DELTA))}


def use_report(report: Any) -> dict[str, Any]:
    fields = report.to_dict()
    names = ("epsilon", "delta", "steps", "history", "adjacency", "privacy_unit", "broken_assumptions")
    return {
        **{name: fields[name] for name in names},
        "settings": [(setting["sampling"], setting["steps"]) for setting in fields["settings"]],
        "shown": ["A batch was used twice." in text for text in (str(report), report.to_markdown(), report.to_json())],
    }


def budget() -> tuple[Any, Any]:
    limit, counter = dpgrad.accountants.Budget(2.0, DELTA), accountant("rdp")
    limit.check(counter, noise_multiplier=2.0, sample_rate=0.1)
    return limit, counter


def use_budget(parts: tuple[Any, Any]) -> dict[str, Any]:
    limit, counter = parts
    try:
        for _ in range(1000):
            limit.check(counter, noise_multiplier=2.0, sample_rate=0.1)
            counter.step(noise_multiplier=2.0, sample_rate=0.1)
    except dpgrad.BudgetExceededError:
        return {"steps": counter.steps, "max_epsilon": limit.max_epsilon, "delta": limit.delta}
    raise AssertionError("The budget was not enforced.")


# Results, errors and functions


def verification() -> Any:
    return dpgrad.verify(small_model(), lambda model, x, y: F.cross_entropy(model(x), y), *records())


def use_verification(result: Any) -> list[Any]:
    return [result.records, result.parameters, result.error, repr(result)]


def errors() -> list[Exception]:
    found = [dpgrad.BudgetExceededError("spent"), dpgrad.PrivacyWarning("careful")]
    found += dpgrad.ModuleValidator.validate(nn.BatchNorm1d(2))
    try:
        dpgrad.AdaptiveClipping(target_quantile=2)
    except ValueError as error:
        found.append(error)
    return found


def use_errors(found: list[Exception]) -> list[Any]:
    kinds = (dpgrad.DpgradError, dpgrad.BudgetExceededError, dpgrad.PrivacyWarning, ValueError)
    return [[str(error), *(isinstance(error, kind) for kind in kinds)] for error in found]


def functions() -> dict[str, Any]:
    return {
        "loss": partial(dpgrad.per_record_cross_entropy, label_smoothing=0.1),
        "pad": partial(dpgrad.pad_batch, fill_value=9),
        "unfold": dpgrad.unfold,
        "fold": dpgrad.fold,
        "fix": dpgrad.ModuleValidator.fix,
        "calibrate": partial(dpgrad.accountants.get_noise_multiplier, target_delta=DELTA, accountant="rdp"),
    }


def use_functions(loaded: dict[str, Any]) -> dict[str, Any]:
    columns = loaded["unfold"](wave(1, 2, 4), 2)
    return {
        "loss": loaded["loss"](wave(2, 3, 2), torch.tensor([[0, 2], [1, -100]])).item(),
        "pad": [row.tolist() for row in loaded["pad"]([torch.arange(1), torch.arange(3)])],
        "unfold": columns.tolist(),
        "fold": loaded["fold"](columns, 4, 2).tolist(),
        "fix": type(loaded["fix"](nn.BatchNorm2d(2))).__name__,
        "calibrate": loaded["calibrate"](target_epsilon=2.0, sample_rate=0.1, steps=10),
    }


# Trainers


def trainer_options() -> dict[str, Any]:
    return {
        "delta": DELTA,
        "target_epsilon": 3.0,
        "max_grad_norm": 0.5,
        "max_physical_batch_size": 2,
        "clipping": dpgrad.AdaptiveClipping(),
        "noise_generator": seed(),
    }


def privacy_callback() -> Any:
    return import_module("dpgrad.trainers.lightning").PrivacyCallback(**trainer_options())


def fit_lightning(callback: Any = None, resume: Path | None = None, save: Path | None = None) -> dict[str, Any]:
    """Fit to the end, from the checkpoint `resume` if given. Write a checkpoint to `save` on the way, if given."""
    import lightning.pytorch as pl

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = small_model()

        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), lr=0.1)

        def on_train_batch_end(self, *arguments: Any) -> None:
            steps_taken.append(self.global_step)
            if save is not None and self.global_step == STOPPED_AT:  # `ModelCheckpoint` would store its folder's path.
                self.trainer.save_checkpoint(save)

    steps_taken: list[int] = []
    callback = privacy_callback() if callback is None else callback
    module = Classifier()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(callbacks=[callback], max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(module, plain_loader(), ckpt_path=resume)
    return {"steps_taken": steps_taken, "weights": weights(module), **spending(callback.engine.ledger)}


class LossModel(nn.Module):
    """A model that returns its loss, as Hugging Face's do."""

    def __init__(self) -> None:
        super().__init__()
        self.net = small_model()

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.net(inputs), labels)}


def train_transformers(output: Path, resume: Path | None = None) -> dict[str, Any]:
    """Train to the end, from the checkpoint `resume` if given. Checkpoints go under `output`."""
    from transformers import TrainerCallback, TrainingArguments

    from dpgrad.trainers.transformers import PrivateTrainer

    class Steps(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            steps_taken.append(state.global_step)

    steps_taken: list[int] = []
    arguments = TrainingArguments(
        output_dir=str(output),
        use_cpu=True,
        disable_tqdm=True,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=2,
        learning_rate=0.1,
        optim="adamw_torch",
        save_steps=STOPPED_AT,
    )
    rows = [{"inputs": inputs, "labels": label} for inputs, label in zip(*records(), strict=True)]
    trainer = PrivateTrainer(LossModel(), arguments, train_dataset=rows, callbacks=[Steps()], **trainer_options())
    trainer.train(None if resume is None else str(resume))
    return {"steps_taken": steps_taken, "weights": weights(trainer.model), **spending(trainer.engine.ledger)}


class Case(NamedTuple):
    build: Callable[[], Any]
    use: Callable[[Any], Any]


def exponential_schedulers() -> tuple[Any, ...]:
    return with_schedulers(
        partial(dpgrad.schedulers.ExponentialNoise, gamma=0.9),
        partial(dpgrad.schedulers.ExponentialGradClip, gamma=0.8),
    )


def step_schedulers() -> tuple[Any, ...]:
    return with_schedulers(
        partial(dpgrad.schedulers.StepNoise, step_size=2, gamma=0.9),
        partial(dpgrad.schedulers.StepGradClip, step_size=2, gamma=0.8),
    )


def lambda_schedulers() -> tuple[Any, ...]:
    return with_schedulers(
        partial(dpgrad.schedulers.LambdaNoise, noise_lambda=partial(pow, 1.1)),
        partial(dpgrad.schedulers.LambdaGradClip, scheduler_function=partial(pow, 0.7)),
    )


def adaptive_clipping() -> Any:
    return dpgrad.AdaptiveClipping(target_quantile=0.7, learning_rate=0.3, count_noise=2.0, min_norm=0.01, max_norm=9.0)


def fixed_batches_loader() -> Any:
    loader = plain_loader(sampler=SubsetRandomSampler(range(2, 10), generator=seed()))
    return private_run(loader=loader, poisson_sampling=False).loader


#: By file name. A `.pt` file is written by `torch.save`, and a `.pkl` file by `pickle`.
CASES = {
    "model-group-norm.pt": Case(partial(fixed_model, False), use_model),
    "model-frozen-batch-norm.pt": Case(partial(fixed_model, True), use_model),
    "model-private.pt": Case(lambda: private_run().model, use_model),
    "model-private-lstm.pt": Case(private_lstm, use_lstm),
    "model-replicated.pt": Case(replicated_model, use_replicated_model),
    "grad-sample-module.pt": Case(grad_sample_module, use_grad_sample_module),
    "optimizer-flat.pt": Case(optimizer_by_hand, use_optimizer),
    "optimizer-per-layer.pt": Case(partial(optimizer_by_hand, clipping="per_layer"), use_optimizer),
    "optimizer-per-group.pt": Case(
        partial(optimizer_by_hand, clipping="per_group", max_grad_norm=[0.1, 0.4]), use_optimizer
    ),
    "optimizer-automatic.pt": Case(partial(optimizer_by_hand, clipping="automatic"), use_optimizer),
    "optimizer-adaptive.pt": Case(lambda: optimizer_by_hand(clipping=adaptive_clipping()), use_optimizer),
    "optimizer-os-seeded.pt": Case(partial(optimizer_by_hand, generator=None), use_optimizer_without_noise),
    "optimizer-secure.pt": Case(
        partial(optimizer_by_hand, generator=None, secure_mode=True), use_optimizer_without_noise
    ),
    "optimizer-from-engine.pt": Case(optimizer_from_engine, use_optimizer),
    "optimizer-from-engine-alone.pkl": Case(lambda: private_run(clipping="adaptive").optimizer, use_optimizer_alone),
    "optimizer-by-hand-alone.pkl": Case(lambda: optimizer_by_hand()[1], use_optimizer_alone),
    "schedulers-exponential.pt": Case(exponential_schedulers, use_optimizer),
    "schedulers-step.pt": Case(step_schedulers, use_optimizer),
    "schedulers-lambda.pt": Case(lambda_schedulers, use_optimizer),
    "scheduler-alone.pt": Case(lambda: step_schedulers()[2], use_scheduler_alone),
    "adaptive-clipping.pt": Case(adaptive_clipping, use_clipping),
    "pad-collate.pkl": Case(pad_collate, lambda collate: listed(collate(ragged_rows()[:3]))),
    "loader-unused.pt": Case(partial(loader_by_hand, epochs=0), use_loader_by_hand),
    "loader-used.pt": Case(partial(loader_by_hand, epochs=1), use_loader_by_hand),
    "loader-edited.pt": Case(edited_loader, use_edited_loader),
    "loader-from-engine.pt": Case(lambda: evaluated_run().loader, use_loader),
    "loader-fixed-batches.pt": Case(fixed_batches_loader, use_loader),
    "memory-manager.pt": Case(memory_manager, use_memory_manager),
    "engine-unused.pkl": Case(budgeted_engine, use_engine),
    "engine-used.pkl": Case(lambda: private_run(engine=budgeted_engine()).engine, use_engine),
    "whole-run.pt": Case(lambda: tuple(private_run()), use_whole_run),
    "accountant-pld.pkl": Case(partial(accountant, "pld"), use_accountant),
    "accountant-rdp.pkl": Case(partial(accountant, "rdp"), use_accountant),
    "accountant-gdp.pkl": Case(partial(accountant, "gdp"), use_accountant),
    "ledger.pkl": Case(ledger, use_ledger),
    "budget.pkl": Case(budget, use_budget),
    "report.pkl": Case(lambda: dpgrad.report.PrivacyReport.from_ledger(ledger(), DELTA), use_report),
    "verification.pkl": Case(verification, use_verification),
    "errors.pkl": Case(errors, use_errors),
    "functions.pkl": Case(functions, use_functions),
    "callback.pt": Case(privacy_callback, fit_lightning),  # The release cannot pickle one after `fit`.
}


def save(value: Any, path: Path) -> None:
    if path.suffix == ".pt":
        torch.save(value, path)
    else:
        path.write_bytes(pickle.dumps(value))


def load(path: Path) -> Any:
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def write_json(values: dict[str, Any], path: Path) -> None:
    """Write one line for each key."""
    lines = [f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def write_pickles(folder: Path) -> None:
    folder.mkdir()
    expected = {}
    with one_rank():
        for name, case in CASES.items():
            save(case.build(), folder / name)
            expected[name] = case.use(load(folder / name))
    write_json(expected, folder / "expected.json")


def write_trainer_states(folder: Path) -> None:
    folder.mkdir()
    expected = {"lightning": fit_lightning(save=folder / "lightning.ckpt")}
    with tempfile.TemporaryDirectory() as output:
        expected["transformers"] = train_transformers(Path(output))
        # The arguments hold the output folder's path, and resuming does not read them.
        without_arguments = shutil.ignore_patterns("training_args.bin")
        shutil.copytree(Path(output, f"checkpoint-{STOPPED_AT}"), folder / "transformers", ignore=without_arguments)
    write_json(expected, folder / "expected.json")


def public_objects() -> Iterator[tuple[str, Any]]:
    """Yield everything that the release's docs/api.md lists, with its import path."""
    schedules = ("Exponential", "Step", "Lambda")
    names_by_module = {
        "dpgrad": dpgrad.__all__,
        "dpgrad.accountants": dpgrad.accountants.__all__,
        "dpgrad.report": ["PrivacyReport"],
        "dpgrad.schedulers": [schedule + target for schedule in schedules for target in ("Noise", "GradClip")],
        "dpgrad.demo": ["load_fashion_mnist"],
        "dpgrad.trainers.lightning": ["PrivacyCallback"],
        "dpgrad.trainers.transformers": ["PrivateTrainer"],
    }
    for module, names in names_by_module.items():
        for name in names:
            yield f"{module}:{name}", getattr(import_module(module), name)


def parameters_of(function: Any) -> list[list[Any]] | None:
    """Return each parameter's name, its kind and the `repr` of its default. None stands for no signature."""
    if not callable(function) or (inspect.isclass(function) and issubclass(function, Exception)):
        return None
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        described.append([parameter.name, parameter.kind.name, default])
    return described


def public_signatures() -> dict[str, Any]:
    """Return the parameters of each public name, and of each public member that dpgrad gives its classes."""
    signatures = {}
    for path, value in public_objects():
        signatures[path] = parameters_of(value)
        own_classes = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("dpgrad")]
        members = {name for cls in own_classes for name in vars(cls) if not name.startswith("_")}
        for name in sorted(members):
            signatures[f"{path}.{name}"] = parameters_of(getattr(value, name))
    return signatures


def module_paths(release: Path) -> list[str]:
    paths = []
    for package in ("dpgrad", "accountants", "grad_samplers"):
        for file in (release / package).rglob("*.py"):
            path = ".".join(file.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
            paths.append(path if package == "dpgrad" else f"dpgrad.{path}")
    return sorted(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the release, which PYTHONPATH must name too")
    parser.add_argument("folder", type=Path, help="where to write the fixtures; it must not exist")
    arguments = parser.parse_args()
    release, folder = arguments.release.resolve(), arguments.folder
    if Path(dpgrad.__file__).resolve() != release / "dpgrad" / "__init__.py":
        parser.error(f"dpgrad was imported from {dpgrad.__file__}. Set PYTHONPATH to {release}.")
    folder.mkdir(parents=True)
    write_pickles(folder / "pickles")
    write_trainer_states(folder / "trainers")
    write_json(public_signatures(), folder / "signatures.json")
    (folder / "modules.txt").write_text("\n".join(module_paths(release)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

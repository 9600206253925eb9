import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import dpgrad
from dpgrad.accountants import Ledger, get_noise_multiplier, get_steps
from dpgrad.errors import InvalidArgumentError
from dpgrad.trainers.session import VERSION
from tests.trainers.plain_loop import DELTA, assert_poisson_ledger, assert_same_weights, privacy
from tests.trainers.transformers_runs import (
    ROWS,
    TOLERANCE,
    PrivateTrainer,
    arguments,
    build,
    collate,
    gpt2,
    hf,
    plain,
    texts,
    train,
)

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning"),
    pytest.mark.filterwarnings("error:Detected call of `lr_scheduler"),
]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


class Logs(hf.TrainerCallback):
    def __init__(self):
        self.rows = {}

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.rows[state.global_step] = dict(logs)


@pytest.mark.parametrize(("batch_size", "physical"), [(1, None), (1, 1), (3, None), (3, 2)])
def test_update_and_logs_equal_the_plain_loop(batch_size, physical):
    logs, steps = Logs(), 2 * -(-ROWS // batch_size)
    private, parts = {"max_physical_batch_size": physical}, {"callbacks": [logs]}
    trainer = train(private, parts, per_device_train_batch_size=batch_size, logging_steps=1)
    expected = plain(steps, batch_size)
    assert 0 in expected.sizes if batch_size == 1 else max(expected.sizes) > 2
    assert_same_weights(trainer.model, expected.model, TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, batch_size / ROWS, steps)
    assert list(logs.rows) == list(range(1, steps + 1))
    assert logs.rows[steps]["epsilon"] == expected.engine.get_epsilon(DELTA)
    for row, size, loss in zip(logs.rows.values(), expected.sizes, expected.losses, strict=True):
        assert row.keys() == {"loss", "learning_rate", "epsilon", "epoch"}
        assert not size or row["loss"] == pytest.approx(loss)


def test_accumulation_becomes_one_draw_in_pieces():
    model, sizes = gpt2(), []
    model.lm_head.register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    args = arguments(per_device_train_batch_size=2, gradient_accumulation_steps=3, dataloader_num_workers=1)
    trainer = PrivateTrainer(model, args, collate, texts(), **privacy())
    assert trainer.train().global_step == 4
    assert max(sizes) == 2
    assert args.gradient_accumulation_steps == 3
    assert_same_weights(model, plain(4, 6).model, TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, 6 / ROWS, 4)


def test_own_loss_function_gets_no_token_count():
    def loss(outputs, labels, num_items_in_batch):
        assert num_items_in_batch is None
        return dpgrad.per_record_cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])

    trainer = train({"max_physical_batch_size": 3}, {"compute_loss_func": loss})
    assert_same_weights(trainer.model, plain(4).model, TOLERANCE)


def test_lora_with_checkpointing_and_evaluation_equals_the_plain_loop():
    def lora():
        return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))

    class Both(PrivateTrainer, hf.Seq2SeqTrainer):
        pass

    options = arguments(eval_strategy="epoch", activation_checkpointing=True, save_strategy="epoch")
    args = hf.Seq2SeqTrainingArguments(**{name: getattr(options, name) for name in options.to_dict()})
    trainer = Both(lora(), args, collate, texts(), texts(), **privacy(max_physical_batch_size=3))
    trainer.train()
    assert_same_weights(trainer.model, plain(4, model=lora()).model, TOLERANCE)
    assert [row["step"] for row in trainer.state.log_history if {"eval_loss", "eval_epsilon"} <= row.keys()] == [2, 4]


def test_bf16_and_a_tokenizer_style_batch_keep_poisson_sampling():
    parts = {"model": gpt2().float(), "data_collator": lambda rows: hf.BatchEncoding(collate(rows))}
    trainer = train({"max_physical_batch_size": 3}, parts, bf16=True, optim="adamw_torch_fused")
    assert_poisson_ledger(trainer.engine, 0.8, 0.5, 4)
    assert all(p.isfinite().all() for p in trainer.model.parameters())


@pytest.mark.parametrize(("limit", "steps"), [({"num_train_epochs": 1.2}, 3), ({"max_steps": 5}, 5)])
def test_target_epsilon_is_met_after_the_real_number_of_steps(limit, steps):
    trainer = train({"noise_multiplier": None, "target_epsilon": 3.0, "max_physical_batch_size": 3}, **limit)
    sigma = get_noise_multiplier(target_epsilon=3, target_delta=DELTA, sample_rate=0.5, steps=steps, accountant="rdp")
    assert_poisson_ledger(trainer.engine, sigma, 0.5, steps)
    assert 2.99 < trainer.state.log_history[-1]["epsilon"] <= 3


def test_budget_stops_training_with_a_last_checkpoint(tmp_path):
    def limited():
        return {"engine": dpgrad.PrivacyEngine("rdp", max_epsilon=10, delta=DELTA), "max_physical_batch_size": 3}

    steps = get_steps(target_epsilon=10, target_delta=DELTA, noise_multiplier=0.8, sample_rate=0.5, accountant="rdp")
    with pytest.warns(dpgrad.PrivacyWarning, match=f"stops after {steps} steps"):
        trainer = train(limited(), max_steps=50, save_strategy="steps")
    assert_same_weights(trainer.model, plain(steps, planned=50).model, TOLERANCE)
    assert Ledger.load(tmp_path / f"out/checkpoint-{steps}/privacy_ledger.json").accountant.steps == steps
    with pytest.raises(dpgrad.BudgetExceededError):
        train(limited(), max_steps=50, resume=True)


@pytest.mark.parametrize("noise", [{}, {"noise_multiplier": None, "target_epsilon": 3.0}])
def test_resume_equals_an_uninterrupted_run(noise):
    def run(**options):
        private = noise | {"max_physical_batch_size": 3}
        return train(private, {"model": gpt2(dropout=0.2)}, optim="adamw_torch", max_steps=4, **options)

    whole = run(save_strategy="steps", save_steps=1)
    for options in ({"resume": "out/checkpoint-1"}, {"resume": "out/checkpoint-2"}):
        resumed = run(**options)
        assert_same_weights(resumed.model, whole.model, 0)
        assert resumed.engine.ledger.state_dict() == whole.engine.ledger.state_dict()
    assert_same_weights(run(resume="out/checkpoint-3", ignore_data_skip=True).model, whole.model, 0)


def test_checkpoint_holds_the_ledger_and_nothing_without_noise(tmp_path):
    parts = {"model": gpt2(dropout=0.2)}
    trainer = train({"noise_generator": None}, parts, save_strategy="epoch", logging_steps=1)
    folder = tmp_path / "out/checkpoint-4"
    state = json.loads((folder / "trainer_state.json").read_text())
    assert {name for row in state["log_history"] for name in row} == {"epoch", "step", "learning_rate", "epsilon"}
    assert state["total_flos"] == state["num_input_tokens_seen"] == 0
    assert not list(folder.glob("rng_state*"))
    trainer.save_state()
    assert "loss" not in (tmp_path / "out/trainer_state.json").read_text()
    resumed = train({"noise_generator": None}, num_train_epochs=3, resume=True)
    assert_poisson_ledger(resumed.engine, 0.8, 0.5, 6)


def test_second_call_adds_to_the_ledger_and_the_model_ends_ordinary(tmp_path):
    trainer = train()
    trainer.train()
    trainer.save_model("final")
    assert Ledger.load(tmp_path / "final/privacy_ledger.json").accountant.history == [(0.8, 0.5, 8)]
    trainer.model(**next(iter(trainer.get_train_dataloader()))).loss.backward()
    assert trainer.model.lm_head.weight.grad.abs().sum() > 0


def test_resume_without_the_checkpoints_own_ledger_is_refused(tmp_path):
    train(save_strategy="epoch")
    earlier, last = (tmp_path / f"out/checkpoint-{step}/privacy_state.pt" for step in (2, 4))
    for damage, message in [
        (lambda: shutil.copy(earlier, last), "written at step 2"),
        (lambda: last.write_bytes(last.read_bytes()[:100]), "truncated"),
        (last.unlink, "no privacy ledger"),
    ]:
        damage()
        with pytest.raises(dpgrad.DpgradError, match=message):
            train(num_train_epochs=3, resume=True)


def test_saved_state_has_the_format_version(tmp_path):
    train(save_strategy="steps", max_steps=1)
    state = torch.load(tmp_path / "out/checkpoint-1/privacy_state.pt", weights_only=True)
    assert state["run"]["version"] == VERSION


def test_state_of_a_newer_version_is_refused_and_changes_nothing(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    train(save_strategy="steps", max_steps=1)
    path = tmp_path / "out/checkpoint-1/privacy_state.pt"
    state = torch.load(path, weights_only=True)
    state["run"]["version"] = VERSION + 1
    torch.save(state, path)
    trainer = build(save_strategy="steps")
    files_before, ledger_before = files(), trainer.engine.ledger.state_dict()

    message = f"privacy state has format version {VERSION + 1}, and this dpgrad reads up to {VERSION}. Upgrade dpgrad"
    with pytest.raises(InvalidArgumentError, match=message):
        trainer.train(resume_from_checkpoint=True)

    assert trainer.engine.ledger.state_dict() == ledger_before
    assert files() == files_before
    assert_same_weights(trainer.model, gpt2(), 0)
    trainer.train()  # The trainer can still start a run of its own.
    assert_same_weights(trainer.model, plain(4).model, TOLERANCE)
    assert_poisson_ledger(trainer.engine, 0.8, 0.5, 4)


ARGUMENTS = {
    "max_grad_norm": 0.3,
    "train_sampling_strategy": "group_by_length",
    "label_smoothing_factor": 0.1,
    "neftune_noise_alpha": 5.0,
    "include_num_input_tokens_seen": "all",
    "auto_find_batch_size": True,
    "fp16": True,
    "use_liger_kernel": True,
    "optim": "galore_adamw_layerwise",
    "deepspeed": "config.json",
    "fsdp": True,
    "parallelism_config": object(),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_unsafe_argument_is_refused_by_name_whenever_it_is_set(name):
    trainer = build()
    setattr(trainer.args, name, ARGUMENTS[name])
    with pytest.raises(dpgrad.DpgradError, match=name):
        trainer.train()
    with pytest.raises(dpgrad.DpgradError, match=name):
        PrivateTrainer(gpt2(), trainer.args, **privacy())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(texts())


def overriding(**methods):
    return lambda: train(kind=type("Own", (PrivateTrainer,), methods))


def changed_later(**changes):
    def run():
        trainer = build()
        vars(trainer.args).update(changes)
        trainer.train()

    return run


def already_private():
    model = gpt2()
    optimizer = torch.optim.SGD(model.parameters())
    private = dpgrad.DPOptimizer(optimizer, noise_multiplier=1, max_grad_norm=1, expected_batch_size=4)
    train(parts={"model": model, "optimizers": (private, None)})


REFUSALS = {
    "IterableDataset": lambda: train(parts={"train_dataset": Stream()}, max_steps=2),
    "eval_dataset": lambda: build(parts=dict.fromkeys(["train_dataset", "eval_dataset"], texts())),
    "accelerator_config": lambda: build(accelerator_config={"gradient_accumulation_kwargs": {"num_steps": 2}}),
    "gradient_accumulation_steps": changed_later(gradient_accumulation_steps=2),
    "DataParallel": changed_later(_n_gpu=2),
    "TensorBoard": changed_later(push_to_hub=True, report_to=["tensorboard"]),
    "hyperparameter_search": lambda: build().train(trial={}),
    "not a folder": lambda: train(resume="nowhere"),
    "make_private": already_private,
    "get_train_dataloader": overriding(get_train_dataloader=lambda self: DataLoader(texts())),
    "WeightedRandomSampler": overriding(_get_train_sampler=lambda self, data: WeightedRandomSampler([1.0] * 8, 8)),
    "only within train": lambda: build().training_step(gpt2(), collate(texts())),
    "one step on each whole draw": lambda: train(
        {"max_physical_batch_size": 1}, kind=type("Own", (PrivateTrainer,), {"training_step": hf.Trainer.training_step})
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_unsafe_use_is_refused_by_name(message):
    with pytest.raises(dpgrad.DpgradError, match=message):
        REFUSALS[message]()


def test_unknown_keyword_is_an_error():
    with pytest.raises(TypeError, match="poison_sampling"):
        build({"poison_sampling": False})


def test_callback_can_change_the_noise():
    class Louder(hf.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **kwargs):
            optimizer.noise_multiplier = 5.0

    assert train(parts={"callbacks": [Louder()]}).engine.accountant.history == [(0.8, 0.5, 1), (5.0, 0.5, 3)]


def test_pieces_of_one_train_a_loss_that_a_batch_refuses():
    def root_and_back(outputs, labels, num_items_in_batch):
        loss = dpgrad.per_record_cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return loss.sqrt().square()

    trainer = train({"max_physical_batch_size": 1}, {"compute_loss_func": root_and_back})
    assert_same_weights(trainer.model, plain(4).model, TOLERANCE)

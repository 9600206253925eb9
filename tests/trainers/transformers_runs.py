"""A small Hugging Face run, and the plain loop that it must equal."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.trainers.plain_loop import plain_loop, privacy

hf = pytest.importorskip("transformers")
PrivateTrainer = pytest.importorskip("dpgrad.trainers.transformers").PrivateTrainer

ROWS, VOCABULARY, RATE = 8, 12, 0.05
# Hugging Face computes the loss in float32, whatever the weights are.
TOLERANCE = 1e-6


def gpt2(dropout=0.0):
    torch.manual_seed(3)
    drops = {"resid_pdrop": dropout, "embd_pdrop": 0, "attn_pdrop": 0}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 1}
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=8, **drops, **ids)).double()


def texts():
    generator = torch.Generator().manual_seed(2)
    lengths = [2 + row % 4 for row in range(ROWS)]
    return [{"input_ids": torch.randint(2, VOCABULARY, (length,), generator=generator)} for length in lengths]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def arguments(**changes):
    usual = {"output_dir": "out", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "optim": "sgd"}
    sizes = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": RATE}
    return hf.TrainingArguments(**usual | sizes | changes)


def build(private=None, parts=None, kind=PrivateTrainer, **changes):
    parts = {"model": gpt2(), "train_dataset": texts(), "data_collator": collate} | (parts or {})
    return kind(args=arguments(**changes), **parts, **privacy(**private or {}))


def train(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume)
    return trainer


def plain(steps, batch_size=4, model=None, planned=None, **changes):
    model = model or gpt2()
    # Noise is drawn in the optimizer's order, and the trainer puts weights that may decay before biases and norms.
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(sorted(trainable, key=lambda p: p.ndim == 1), lr=RATE)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 0, planned or steps)
    loader = DataLoader(texts(), batch_size=batch_size, collate_fn=collate)
    return plain_loop(model, optimizer, schedule, loader, lambda model, batch: model(**batch).loss, steps, **changes)

"""`verify_step` on sequences of different lengths."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

import dpgrad
from tests.step_check.verdicts import assert_passes, failure


def sentences():
    return [torch.randint(1, 20, (int(length),)) for length in torch.randint(3, 10, (30,))]


def padded(rows):
    return pad_sequence(rows, batch_first=True)


def next_token(loss):
    def step(model, ids):
        loss(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:]).backward()

    return step


def language_model():
    return nn.Sequential(nn.Embedding(20, 6), nn.Linear(6, 20))


def test_padding_to_the_longest_passes_if_it_is_masked():
    step = next_token(lambda logits, ids: dpgrad.per_record_cross_entropy(logits, ids, ignore_index=0))
    assert_passes(language_model(), DataLoader(sentences(), 8, collate_fn=padded), step)


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        lambda logits, ids: F.cross_entropy(logits, ids, ignore_index=0),
        lambda logits, ids: (
            F.cross_entropy(logits, ids, ignore_index=0, reduction="sum") / int((ids.numpy() > 0).sum())
        ),
    ],
    ids=["unmasked padding", "token mean", "token mean through numpy"],
)
def test_a_mean_over_the_tokens_of_a_batch_is_found(loss):
    assert failure(language_model(), DataLoader(sentences(), 8, collate_fn=padded), next_token(loss))[0] > 1


def test_a_collate_function_that_sorts_by_length_passes_time_first():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru = nn.Embedding(20, 4), nn.GRU(4, 3)

        def forward(self, ids, lengths):
            return self.gru(pack_padded_sequence(self.embed(ids), lengths))[1][0]

    def collate(rows):
        rows.sort(key=len, reverse=True)
        return pad_sequence(rows), torch.tensor([len(row) for row in rows])

    def step(model, batch):
        model(*batch).square().mean().backward()

    assert_passes(Reader(), DataLoader(sentences(), 6, collate_fn=collate), step, batch_first=False)


def test_a_tokenizer_in_the_loop_passes():
    def step(model, texts):
        ids = padded([torch.tensor([ord(letter) % 19 + 1 for letter in text]) for text in texts])
        next_token(lambda logits, ids: dpgrad.per_record_cross_entropy(logits, ids, ignore_index=0))(model, ids)

    texts = ["a cat", "two dogs", "no", "a parliament of owls", "geese", "one more bird"]
    assert_passes(language_model(), DataLoader(texts, 4), step)


def test_a_hugging_face_model_with_its_own_loss_passes():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=1, n_head=2)

    def collate(rows):
        ids = padded(rows)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    model = transformers.GPT2LMHeadModel(config).train()
    assert_passes(model, DataLoader(sentences(), 4, collate_fn=collate), lambda m, batch: m(**batch).loss.backward())

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from dpgrad import PrivacyEngine
from dpgrad.capture import wrapping
from dpgrad.capture.empty_batch import run_empty
from tests.toy_models import Lambda

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")

END = 2


def sentences():
    return [(torch.tensor([*range(4, 5 + index % 4), END]), index % 2) for index in range(1, 11)]


def labels(rows):
    return torch.tensor([y for _, y in rows])


def padded(rows):
    ids = pad_sequence([x for x, _ in rows], batch_first=True, padding_value=1)
    return {"mask": (ids != 1).long(), "ids": ids, "lengths": (ids != 1).sum(1), "y": labels(rows)}


def bags(rows, end):
    offsets = torch.tensor([0, *(len(x) for x, _ in rows)]).cumsum(0)
    return {"ids": torch.cat([x for x, _ in rows]), "offsets": offsets if end else offsets[:-1], "y": labels(rows)}


def packed(rows):
    return {"x": pack_sequence([x[:, None].float() for x, _ in rows], enforce_sorted=False), "y": labels(rows)}


def bart():
    sizes = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")}
    config = transformers.BartConfig(vocab_size=9, encoder_layers=1, decoder_layers=1, d_model=4, num_labels=2, **sizes)
    return transformers.BartForSequenceClassification(config)


def validating(m, ids, mask):
    torch._assert((ids.flatten(1) == END).any(1).all(), "Each record must have an end.")
    torch._assert((mask <= 1).all(), "A mask holds 0 and 1.")
    return m.table(ids.long()).flatten(1, -2).sum(1)


def strict(forward=validating):
    return Lambda(forward, table=nn.Embedding(9, 2, padding_idx=1))


def recurrent(m, ids, lengths):
    return m.rnn(pack_padded_sequence(m.table(ids), lengths, batch_first=True, enforce_sorted=False))[1][-1]


# The model, the collate function, and the loop's way to the logits.
CASES = {
    "bart": (bart, padded, lambda m, b: m(input_ids=b["ids"], attention_mask=b["mask"]).logits),
    "bart, on copies": (bart, padded, lambda m, b: m(b["ids"].clone(), b["mask"].bool()).logits),
    "cast": (strict, padded, lambda m, b: m(b["ids"].int(), b["mask"].float())),
    "reshaped": (strict, padded, lambda m, b: m(b["ids"][..., None], b["mask"])),
    "dict": (lambda: strict(lambda m, b: validating(m, b["ids"], b["mask"])), padded, lambda m, b: m(b)),
    "dict, moved": (
        lambda: strict(lambda m, b: validating(m, b["ids"], b["mask"])),
        padded,
        lambda m, b: m({key: value.to("cpu", copy=True) for key, value in b.items()}),
    ),
    "lengths": (
        lambda: Lambda(recurrent, table=nn.Embedding(9, 2), rnn=nn.GRU(2, 2)),
        padded,
        lambda m, b: m(b["ids"], b["lengths"]),
    ),
    "packed": (lambda: Lambda(lambda m, x: m.rnn(x)[1][-1], rnn=nn.GRU(1, 2)), packed, lambda m, b: m(b["x"])),
    "stacked in the loop": (
        strict,
        lambda rows: {"ids": [x[-2:] for x, _ in rows], "y": labels(rows)},
        lambda m, b: m(torch.stack(b["ids"]), torch.stack(b["ids"], 1).T > 0),
    ),
    "a list for the model": (
        lambda: strict(lambda m, ids: validating(m, pad_sequence(ids, batch_first=True), torch.ones(1))),
        lambda rows: {"ids": [x for x, _ in rows], "y": labels(rows)},
        lambda m, b: m([ids.clone() for ids in b["ids"]]),
    ),
    "bags": (lambda: nn.EmbeddingBag(9, 2), lambda rows: bags(rows, False), lambda m, b: m(b["ids"], b["offsets"])),
    "bags with an end, cast": (
        lambda: nn.EmbeddingBag(9, 2, include_last_offset=True),
        lambda rows: bags(rows, True),
        lambda m, b: m(b["ids"].int(), b["offsets"].int()),
    ),
}


def private(model, collate, seed):
    engine = PrivacyEngine()
    return engine, *engine.make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), noise_multiplier=0.0, max_grad_norm=1.0,
        data_loader=DataLoader(sentences(), 1, collate_fn=collate), noise_generator=torch.Generator().manual_seed(seed),
    )  # fmt: skip


def starting_empty(build, collate):
    """Return a private run whose very first draw is empty."""
    seed = next(seed for seed in range(99) if not len(next(iter(private(nn.Linear(1, 1), labels, seed)[-1]))))
    return private(build(), collate, seed)


@pytest.mark.parametrize("name", CASES)
def test_empty_draw_is_a_step_without_any_gradient(name):
    build, collate, logits = CASES[name]
    engine, model, optimizer, loader = starting_empty(build, collate)
    sizes = []
    for batch in loader:
        optimizer.zero_grad()
        out = logits(model, batch)
        sizes.append(len(batch["y"]))
        assert out.shape == (sizes[-1], 2)
        F.cross_entropy(out, batch["y"]).backward()
        optimizer.step()
        assert any(p.grad.any() for p in model.parameters()) == bool(sizes[-1])
    assert sizes[0] == 0 and max(sizes) > 1
    assert engine.accountant.history == [(0.0, 0.1, 10)]


@pytest.mark.parametrize("name", CASES)
def test_first_try_suffices_for_a_model_that_may_be_called_only_once(name, monkeypatch):
    monkeypatch.setattr(wrapping, "run_empty", lambda *args, once: run_empty(*args, once=True))
    build, collate, logits = CASES[name]
    _, model, _, loader = starting_empty(build, collate)
    assert logits(model, next(iter(loader))).shape == (0, 2)


@pytest.mark.parametrize("width", [0, 5])
def test_empty_draw_that_the_loop_has_tokenised_gets_an_end_token(width):
    engine, model, optimizer, loader = starting_empty(bart, lambda rows: ["text"] * len(rows))
    ids = torch.zeros(len(next(iter(loader))), width).long()
    model(input_ids=ids, labels=ids.sum(1)).loss.backward()
    optimizer.step()
    assert engine.accountant.history == [(0.0, 0.1, 1)]


@pytest.mark.parametrize("end", [False, True])
def test_bags_that_the_loop_has_made_give_no_rows(end):
    _, model, _, _ = private(nn.EmbeddingBag(9, 2, include_last_offset=end), labels, 0)
    assert model(torch.zeros(0).long(), torch.zeros(int(end)).long()).shape == (0, 2)


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("label", [int, bool, np.int64, torch.tensor])
def test_labels_of_an_empty_draw_keep_their_type_when_the_loop_makes_the_tensor(label, container):
    def collate(rows):
        return container(x.float()[:2] for x, _ in rows), container(label(y) for _, y in rows)

    _, model, _, loader = starting_empty(lambda: nn.Linear(2, 2), collate)
    xs, ys = next(iter(loader))
    assert isinstance(ys, container) and ys == container() == copy.deepcopy(ys)
    assert model(torch.stack(xs)).shape == (0, 2)
    for make in (torch.tensor, torch.as_tensor):
        assert (make(ys).shape, make(ys).dtype) == ((0,), torch.tensor([label(1)]).dtype)


def test_no_value_of_the_record_that_stands_in_reaches_the_result():
    def forward(m, ids, extras):
        out = m.table(ids).sum(1) + torch.stack([extra["x"] for extra in extras]).sum(1, keepdim=True)
        return out, out.sum(), list(out), ids.tolist(), ids.max()

    def collate(rows):
        return padded(rows)["ids"], [{"x": x.float()} for x, _ in rows]

    _, model, _, loader = starting_empty(lambda: strict(forward), collate)
    ids, extras = next(iter(loader))
    out, total, each, numbers, largest = model(ids, extras)
    assert (out.shape, total.item(), each, numbers, largest.item()) == ((0, 2), 0, [], [], 0)
    assert ids.untyped_storage().nbytes() == 0


def on_an_empty_draw(forward):
    """Return a model, its result on an empty draw, and the labels."""
    _, model, _, loader = starting_empty(lambda: strict(forward), padded)
    batch = next(iter(loader))
    return model, model(batch["ids"]), batch["y"]


def test_rows_that_depend_on_no_record_are_cut_and_constants_are_not():
    def forward(m, ids):
        return m.table(ids).sum(1), torch.randn(len(ids), 2), torch.tensor([1.0, 5.0])

    _, (predicted, noise, class_weights), _ = on_an_empty_draw(forward)
    assert (predicted.shape, noise.shape, class_weights.tolist()) == ((0, 2), (0, 2), [1, 5])


@pytest.mark.parametrize("takes_no_rows", [False, True])
def test_no_value_of_the_record_that_stands_in_comes_back_from_outside_torch(takes_no_rows):
    def forward(m, ids):
        assert takes_no_rows or len(ids)
        sums = ids.numpy().sum(0)
        return m.table(ids).sum(1), float(sums.sum()), sums, sums.tolist(), torch.tensor(sums)

    _, (_, *numbers), _ = on_an_empty_draw(forward)
    assert not any(np.any(np.asarray(each)) for each in numbers)


def test_distribution_that_the_model_returns_has_no_rows():
    _, result, y = on_an_empty_draw(lambda m, ids: torch.distributions.Categorical(logits=m.table(ids).sum(1)))
    assert result.log_prob(y).shape == (0,)


def test_features_that_the_model_keeps_have_no_rows_and_its_caches_stay():
    def forward(m, ids):
        m.features, m.cache = m.table(ids).sum(1), m.table(torch.arange(2))
        m.penalty = m.features.square().mean()
        return m.features.tanh()

    model, _, y = on_an_empty_draw(forward)
    assert (model.features.shape, model.penalty.item(), model.cache.shape) == ((0, 2), 0, (2, 2))
    (F.cross_entropy(model.features, y) + model.penalty).backward()

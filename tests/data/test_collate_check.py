import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from dpgrad import DPDataLoader, DpgradError, PadCollate
from dpgrad._base.containers import find_tensors
from dpgrad.data.bulk_fetch import in_bulk
from dpgrad.tracing.joined_rows import Offsets
from dpgrad.tracing.storage import tag_of
from dpgrad.tracing.tags import Mixed
from tests.data.private_loaders import private

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")

WORDS = ["[PAD]", "[UNK]", "[MASK]", "a", "bb", "c", "dddd", "e", "ffffffff", "g"]


def vectors():
    return [(torch.randn(4), index % 3) for index in range(60)]


def sequences():
    return [(torch.randint(3, 10, (random.randint(1, 9),)), index % 3) for index in range(60)]


def features():
    return [{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids, _ in sequences()]


def labelled():
    return [row | {"labels": row["input_ids"][:3]} for row in features()]


def texts():
    return [" ".join(WORDS[word] for word in ids) for ids, _ in sequences()]


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]", **options
    )


@pytest.fixture(autouse=True)
def other_seeds():
    random.seed(0)
    np.random.seed(0)


def batches(rows, collate, size=12, count=12, **options):
    loader = DataLoader(rows, size, collate_fn=collate, **options)
    loader = DPDataLoader.from_data_loader(loader, generator=torch.Generator().manual_seed(0))
    return list(itertools.islice((batch for _ in range(count) for batch in loader), count))


def verdicts(batch):
    """Return, for each tensor of a batch, whether a gradient through it is refused, doubted or fine."""

    def verdict(tag):
        if isinstance(tag, Mixed) and not tag.concatenated:
            return "refused"
        doubt = getattr(tag, "doubt", None)
        return "doubted" if doubt and not isinstance(doubt, Offsets) else "fine"  # Offsets are fine as indices.

    return [verdict(tag_of(tensor)) for tensor in find_tensors(batch)]


def stacked(rows):
    return torch.stack([x for x, _ in rows]), torch.tensor([y for _, y in rows])


def on_batch(change):
    return lambda rows: change(*stacked(rows))


def padded(rows, side="right"):
    lengths = torch.tensor([len(x) for x, _ in rows])
    ids = pad_sequence([x for x, _ in rows], batch_first=True, padding_side=side)
    return ids, lengths, ids != 0, torch.tensor([y for _, y in rows])


def with_positions(rows):
    ids = padded(rows)[0]
    width = ids.shape[1]
    causal = torch.ones(width, width).tril()
    return ids, torch.arange(width).expand_as(ids), causal, causal * (ids != 0)[:, None], width, torch.tensor(len(rows))


def bags(rows, end=False):
    offsets = torch.tensor([0, *(len(x) for x, _ in rows)]).cumsum(0)
    return torch.cat([x for x, _ in rows]), offsets if end else offsets[:-1], torch.tensor([y for _, y in rows])


def by_length(rows):
    rows.sort(key=lambda row: -len(row[0]))
    return padded(rows)


def with_order(rows):
    ids, lengths, _, labels = padded(rows)
    lengths, order = lengths.sort(descending=True)
    return ids[order], labels[order], order, order.argsort()


def relative_lengths(rows):
    ids, lengths, _, _ = padded(rows)
    return ids, lengths / lengths.max()


def rounded_by_size(x, y):
    """Stands for a matrix product, whose last bits depend on the number of rows."""
    return (x * len(x) / len(x)).double(), y


class CountedOnTheClass:
    calls = 0

    def __call__(self, rows):
        CountedOnTheClass.calls += 1
        return stacked(rows)[0] * CountedOnTheClass.calls


def popping(rows):
    labels = torch.tensor([row.pop("labels")[0] for row in rows])
    return pad_sequence([torch.tensor(row.pop("input_ids")) for row in rows]), labels


class Fresh(Dataset):
    """Makes each row anew, so that a collate function may use it up."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return copy.deepcopy(self.rows[index])


class OwnGenerator:
    def __init__(self):
        self.generator, self.calls, self.sizes = np.random.default_rng(0), 0, []

    def __call__(self, rows):
        self.calls += 1
        self.sizes.append(len(rows))
        x, y = stacked(rows)
        return x + torch.from_numpy(self.generator.normal(size=x.shape)), y


class OneBuffer:
    def __init__(self):
        self.buffer = torch.zeros(20_000, 4)

    def __call__(self, rows):
        return torch.stack([x for x, _ in rows], out=self.buffer[: len(rows)])


def tokenizing():
    words = tokenizer()
    return lambda rows: words(rows, padding=True, return_tensors="pt")


def masking_text():
    words = tokenizer()
    collate = transformers.DataCollatorForLanguageModeling(words)
    return lambda rows: collate([words(text) for text in rows])


def seq2seq():
    config = transformers.T5Config(vocab_size=10, d_model=4, d_kv=2, d_ff=4, num_layers=1, decoder_start_token_id=0)
    return transformers.DataCollatorForSeq2Seq(tokenizer(), transformers.T5ForConditionalGeneration(config))


RIGHT = {
    "stack": (vectors, lambda: stacked),
    "identity": (vectors, lambda: list),
    "zip": (sequences, lambda: lambda rows: tuple(zip(*rows, strict=True))),
    "normalised rows": (vectors, lambda: on_batch(lambda x, y: (F.normalize(x @ torch.ones(4, 70).tril()), y))),
    "widened": (vectors, lambda: on_batch(rounded_by_size)),
    "squeezed": (vectors, lambda: on_batch(lambda x, y: (x, y[:, None].squeeze()))),
    "right padding": (sequences, lambda: padded),
    "left padding": (sequences, lambda: lambda rows: padded(rows, "left")),
    "padding in the middle": (sequences, lambda: lambda rows: torch.cat([padded(rows)[0], padded(rows)[0]], 1)),
    "padding that is shifted": (sequences, lambda: lambda rows: padded(rows)[0][..., None] - torch.arange(5)),
    "time first": (sequences, lambda: lambda rows: pad_sequence([x for x, _ in rows])),
    "positions and masks": (sequences, lambda: with_positions),
    "sorted": (sequences, lambda: by_length),
    "packed": (sequences, lambda: lambda rows: pack_sequence([x for x, _ in rows], enforce_sorted=False)),
    "failed records": (
        lambda: [None if index % 7 == 3 else row for index, row in enumerate(vectors())],
        lambda: lambda rows: default_collate([row for row in rows if row is not None]),
    ),
    "bags": (sequences, lambda: bags),
    "bags with an end": (sequences, lambda: lambda rows: bags(rows, end=True)),
    "popping": (lambda: Fresh(labelled()), lambda: popping),
    "in place": (lambda: Fresh(vectors()), lambda: lambda rows: stacked([(x.mul_(2), y) for x, y in rows])),
    "noise": (vectors, lambda: on_batch(lambda x, y: (x + torch.randn_like(x), y))),
    "flips": (vectors, lambda: lambda rows: stacked([(-x if random.random() < 0.5 else x, y) for x, y in rows])),
    "noise for one class": (
        vectors,
        lambda: lambda rows: stacked([(x if y else x + torch.rand(4), y) for x, y in rows]),
    ),
    "bags with word dropout": (
        sequences,
        lambda: lambda rows: bags([(x.where(torch.rand(len(x)) > 0.3, 1), y) for x, y in rows]),
    ),
    "one random scale": (vectors, lambda: on_batch(lambda x, y: (x * np.random.rand(), y))),
    "shuffled": (vectors, lambda: lambda rows: stacked(random.sample(rows, len(rows)))),
    "word dropout, sorted": (
        sequences,
        lambda: lambda rows: by_length([(x.where(torch.rand(len(x)) > 0.3, 1), y) for x, y in rows]),
    ),
    "one buffer": (vectors, OneBuffer),
    "nothing if all failed": (
        lambda: [None if index % 7 == 3 else row for index, row in enumerate(vectors())],
        lambda: lambda rows: stacked(list(filter(None, rows))) if any(rows) else None,
    ),
    "own generator": (vectors, OwnGenerator),
    "tokenizer": (texts, tokenizing),
    "tokenizer and masking": (texts, masking_text),
    "default": (lambda: [{"x": x, "label": y} for x, y in vectors()], lambda: transformers.default_data_collator),
    "with padding": (features, lambda: transformers.DataCollatorWithPadding(tokenizer(padding_side="left"))),
    "seq2seq": (labelled, seq2seq),
    "causal": (features, lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)),
    "masked": (features, lambda: transformers.DataCollatorForLanguageModeling(tokenizer())),
    "masked, seeded": (features, lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), seed=3)),
}


@pytest.mark.parametrize("size", [5, 14])
@pytest.mark.parametrize("name", RIGHT)
def test_right_collate_function_is_unremarked(name, size):
    rows, collate = (make() for make in RIGHT[name])
    checked = in_bulk(rows, collate)[1]
    for _ in range(10):
        assert checked([rows[index] for index in random.sample(range(len(rows)), size)]).findings == {}


@pytest.mark.parametrize("name", RIGHT)
def test_check_changes_neither_the_batches_nor_the_random_streams(name):
    def run(wrap):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        rows, collate = (make() for make in RIGHT[name])
        collate = wrap(rows, collate)
        each = (collate([rows[index] for index in range(start, start + 9)]) for start in range(6))
        values = [tensor.tolist() for batch in each for tensor in find_tensors(batch)]
        streams = torch.rand(1).item(), random.random(), np.random.rand()
        return values, streams

    assert run(lambda rows, collate: in_bulk(rows, collate)[1]) == run(lambda rows, collate: collate)


def test_collate_function_that_counts_its_calls_sees_only_the_real_ones():
    collate, rows = OwnGenerator(), vectors()
    checked = in_bulk(rows, collate)[1]
    checked(rows[:5])
    checked(rows[:9])
    assert (collate.calls, collate.sizes) == (2, [5, 9])


def test_counter_on_the_class_sees_only_the_real_calls(monkeypatch):
    monkeypatch.setattr(CountedOnTheClass, "calls", 0)
    checked = in_bulk([], CountedOnTheClass())[1]
    assert [checked(vectors()[:size]).findings for size in (5, 9)] == [{}, {}]
    assert CountedOnTheClass.calls == 2


def test_returning_the_order_of_sorted_records_casts_no_doubt_on_them():
    assert {tuple(verdicts(batch)[:2]) for batch in batches(sequences(), with_order, count=20)} == {(FINE, FINE)}


def test_lengths_relative_to_the_longest_are_not_refused():
    assert {tuple(verdicts(batch)) for batch in batches(sequences(), relative_lengths)} == {(FINE, DOUBTED)}


@pytest.mark.parametrize("scales", [(1, 2), (1, 2, 3), (1, 1, 2), (1, 1, 1, 1, 2)])
@pytest.mark.parametrize("noise", [torch.zeros_like, torch.randn_like])
def test_state_that_cannot_be_put_back_is_not_taken_for_mixing(scales, noise):
    schedule = itertools.cycle(scales)
    collate = on_batch(lambda x, y: (x * next(schedule) + noise(x), y))
    assert REFUSED not in {verdicts(batch)[0] for batch in batches(vectors(), collate)}


@pytest.mark.parametrize("table", [torch.zeros(1).expand(1 << 25), dict.fromkeys(range(1000))], ids=["tensor", "dict"])
def test_table_that_all_records_refer_to_is_not_copied(table):
    def collate(rows):
        assert all(row["table"] is table for row in rows)
        return [row | {"x": row["x"] + torch.rand(4)} for row in rows]

    for batch in batches([{"x": x, "table": table} for x, _ in vectors()], collate, size=4, count=3):
        assert all(row["table"] is table and verdicts(row["x"]) == [FINE] for row in batch)


def mixup(x, y):
    share, order = np.random.uniform(0.2, 0.8), torch.randperm(len(x))
    return share * x + (1 - share) * x[order], y


def cutmix(x, y):
    start = random.randrange(3)
    x[:, start : start + 2] = x.flip(0)[:, start : start + 2]
    return x, y


def standardised_in_numpy(rows):
    x = np.stack([x.numpy() for x, _ in rows])
    return torch.from_numpy((x - x.mean(0)) / x.std(0)), stacked(rows)[1]


def balanced_in_python(rows):
    labels = [y for _, y in rows]
    return *stacked(rows), torch.tensor([len(labels) / labels.count(y) for y in labels])


def centred_in_lists(rows):
    mean = sum(x for x, _ in rows) / len(rows)
    return [{"x": x - mean, "y": torch.tensor(y)} for x, y in rows]


def padded_with_the_mean(rows):
    values = [x.float() for x, _ in rows]
    return pad_sequence(values, True, float(torch.cat(values).mean())) * torch.arange(1.0, max(map(len, values)) + 1)


def weighted_bags(rows):
    ids, offsets, _ = bags(rows)
    return ids, offsets, ids / ids.sum()


class PreviousBatch:
    previous = None

    def __call__(self, rows):
        x, y = stacked(rows)
        mixed, self.previous = x if self.previous is None else x + self.previous.mean(0), x
        return mixed, y


REFUSED, DOUBTED, FINE = "refused", "doubted", "fine"
WRONG = {
    "mixup": (vectors, on_batch(mixup), [REFUSED, FINE]),
    "mixup and noise": (vectors, on_batch(lambda x, y: mixup(x + torch.randn_like(x), y)), [REFUSED, FINE]),
    "cutmix": (vectors, on_batch(cutmix), [REFUSED, FINE]),
    "standardised": (vectors, on_batch(lambda x, y: ((x - x.mean(0)) / x.std(0), y)), [REFUSED, FINE]),
    "standardised in NumPy": (vectors, standardised_in_numpy, [REFUSED, FINE]),
    "scaled by the largest": (vectors, on_batch(lambda x, y: (x / x.abs().max(), y)), [REFUSED, FINE]),
    "scaled, with noise": (vectors, on_batch(lambda x, y: (x / x.max() + torch.rand_like(x), y)), [REFUSED, FINE]),
    "balanced": (vectors, balanced_in_python, [FINE, FINE, REFUSED]),
    "class weights": (vectors, on_batch(lambda x, y: (x, 1 / y.bincount(minlength=3))), [FINE, REFUSED]),
    "negatives": (vectors, on_batch(lambda x, y: (x, x.roll(1, 0))), [FINE, REFUSED]),
    "random negatives": (vectors, on_batch(lambda x, y: (x, x[torch.randperm(len(x))])), [FINE, REFUSED]),
    "lists": (vectors, centred_in_lists, [REFUSED, FINE]),
    "sorted and scaled": (sequences, lambda rows: by_length(rows)[0] / padded(rows)[0].sum(), [REFUSED]),
    "padded with the mean": (sequences, padded_with_the_mean, [REFUSED]),
    "weighted bags": (sequences, weighted_bags, [FINE, FINE, REFUSED]),
    "by place": (vectors, on_batch(lambda x, y: (x, 0.9 ** torch.arange(len(x)))), [FINE, DOUBTED]),
    "by place, beside noise": (
        vectors,
        on_batch(lambda x, y: (x + torch.randn_like(x), 0.9 ** torch.arange(len(x)))),
        [FINE, DOUBTED],
    ),
    "a number of the batch": (vectors, on_batch(lambda x, y: (x, y, float(x.std()))), [DOUBTED, DOUBTED]),
    "hidden chance": (vectors, on_batch(lambda x, y: (x * random.SystemRandom().random(), y)), [DOUBTED, FINE]),
    "previous batch": (vectors, PreviousBatch(), [DOUBTED, FINE]),
}


@pytest.mark.parametrize("name", WRONG)
def test_mixing_is_found_in_every_batch_and_only_in_the_parts_that_have_it(name):
    rows, collate, expected = WRONG[name]
    for batch in batches(rows(), collate):
        assert verdicts(batch)[: len(expected)] == expected


@pytest.mark.parametrize("change", [mixup, lambda x, y: (x - x.mean(0), y)])
@pytest.mark.parametrize("chance", [lambda x: random.random() < 0.3, lambda x: len(x) % 5 == 0])
def test_function_that_mixes_some_batches_is_refused_on_those(change, chance):
    def collate(rows):
        x, y = stacked(rows)
        return (change(x, y)[0] if len(x) > 3 and chance(x) else x), x

    found = [(verdicts(x), torch.equal(x, original)) for x, original in batches(vectors(), collate, count=30)]
    assert {(*verdict, unchanged) for verdict, unchanged in found} == {(FINE, True), (REFUSED, False)}


def centred(rows):
    x, y = stacked(rows)
    return x - x.mean(0), y


def test_findings_come_back_from_a_worker():
    rows = vectors()
    assert [verdicts(batch) for batch in batches(rows, centred, count=3, num_workers=1)] == [[REFUSED, FINE]] * 3
    assert pickle.loads(pickle.dumps(in_bulk(rows, centred)[1]))(rows).findings


def test_backward_pass_through_mixed_values_names_the_collate_function():
    model, _, loader = private(nn.Linear(4, 3), DataLoader(vectors(), 12, collate_fn=centred))
    x, y = next(iter(loader))
    with pytest.raises(DpgradError, match="collate function centred makes one record's values depend"):
        F.cross_entropy(model(x), y).backward()


def test_mixed_values_that_reach_no_gradient_are_unremarked():
    collate = on_batch(lambda x, y: (x, y, x - x.mean(0)))
    model, optimizer, loader = private(nn.Linear(4, 3), DataLoader(vectors(), 12, collate_fn=collate))
    x, y, _ = next(iter(loader))
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert model.weight.grad.any()


class Batched(Fresh):
    def __init__(self, rows, mixes):
        self.rows, self.mixes = rows, mixes

    def __getitems__(self, indices):
        mean = sum(self.rows[index][0] for index in indices) / len(indices)
        return [(self.rows[index][0] - self.mixes * mean, self.rows[index][1]) for index in indices]


@pytest.mark.parametrize("collate", [None, stacked])
@pytest.mark.parametrize(("mixes", "expected"), [(False, FINE), (True, DOUBTED)])
def test_dataset_that_fetches_many_rows_at_once_is_checked(collate, mixes, expected):
    assert {verdicts(batch)[0] for batch in batches(Batched(vectors(), mixes), collate)} == {expected}


class Stacked(Fresh):
    """Returns a batch that is put together already."""

    def __init__(self, rows, container):
        self.rows, self.container = rows, container

    def __getitems__(self, indices):
        return self.container(stacked([self.rows[index] for index in indices]))


@pytest.mark.parametrize("container", [tuple, list])
@pytest.mark.parametrize(("change", "expected"), [(lambda x: 2 * x, FINE), (lambda x: x - x.mean(0), REFUSED)])
def test_collate_function_that_gets_a_whole_batch_is_checked(container, change, expected):
    found = batches(Stacked(vectors(), container), lambda batch: (change(batch[0]), batch[1]))
    assert {tuple(verdicts(batch)) for batch in found} == {(expected, FINE)}


@pytest.mark.parametrize("collate", [default_collate, PadCollate()])
def test_known_collate_functions_are_not_checked(collate):
    assert in_bulk(vectors(), collate)[1] is collate

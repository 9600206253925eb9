"""Steps on batches that `pad_to_multiple_of` has filled up: padding counts for nothing, on any route."""

import copy
import warnings
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from tests.capture.case_routes import LEAVES_TORCH
from tests.capture.cases import CASES
from tests.oracle import (
    NOT_DRAWN,
    assert_exact,
    assert_same,
    charging,
    clipped_mean,
    one_record_grads,
    privatize,
    record_norms,
)
from tests.runs import Run, as_lists
from tests.toy_models import randomized

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")
UNTRACED = "cannot tell which rows are copies"


def classifier():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def table(rows):
    torch.manual_seed(2)
    return torch.randn(rows, 4, dtype=torch.float64), torch.randint(3, (rows,))


def cross_entropy(model, x, y, reduction="mean"):
    return F.cross_entropy(model(x), y, reduction=reduction)


def grads_of(model):
    return {name: p.grad for name, p in model.named_parameters()}


def oracle(model, data, rows=slice(None), loss=cross_entropy):
    """Return the median norm of the records of `data`, and the sum of those in `rows` after clipping to it."""
    grads = one_record_grads(model, loss, data)
    bound = float(record_norms(grads).quantile(0.5))
    chosen = {name: grad[rows] for name, grad in grads.items()}
    return bound, {name: mean * len(chosen[name]) for name, mean in clipped_mean(chosen, bound).items()}


def assert_sum(model, expected, divisor):
    assert_same({name: grad * divisor for name, grad in grads_of(model).items()}, expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("limit", [None, 6])
def test_each_poisson_step_equals_one_record_autograd(reduction, limit):
    data = table(21)
    model = classifier()
    plain = copy.deepcopy(model)
    bound, _ = oracle(plain, data)
    options = {"loss_reduction": reduction, "max_physical_batch_size": limit, "pad_to_multiple_of": 5}
    seed = torch.Generator().manual_seed(0)
    with charging(3, 1 / 3) as engine:
        numbered = [*data, torch.arange(21)]
        _, optimizer, loader = privatize(
            model, numbered, bound, batch_size=7, engine=engine, noise_generator=seed, **options
        )
        drawn = []
        for x, y, numbers in loader:
            optimizer.zero_grad()
            cross_entropy(model, x, y, reduction).backward()
            optimizer.step()
            drawn += numbers.tolist()
            if optimizer.released:
                assert_sum(model, oracle(plain, data, sorted(set(drawn)))[1], 7 if reduction == "mean" else 1)
                drawn = []


@pytest.mark.parametrize("records", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_each_model_of_the_table_is_exact_with_padding(name, records):
    build, make_batch = CASES[name]
    assert_exact(randomized(build()), make_batch(records), unchecked=name in LEAVES_TORCH, pad_to_multiple_of=5)


def train(clipping, reduction, batch_size, steps=8, **options):
    """Return the gradients and C after each step of a seeded run with noise, and its ledger."""
    model = classifier()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    engine = dpgrad.PrivacyEngine("rdp")
    options |= {"clipping": clipping, "loss_reduction": reduction, "noise_generator": torch.Generator().manual_seed(0)}
    _, optimizer, loader = privatize(
        model,
        table(80),
        noise=0.7,
        batch_size=batch_size,
        engine=engine,
        optimizer=torch.optim.SGD(groups, 0.1),
        **options,
    )
    released = []
    for x, y in loader:
        optimizer.zero_grad()
        cross_entropy(model, x, y, reduction).backward()
        optimizer.step()
        if optimizer.released:
            released.append((grads_of(model), optimizer.max_grad_norm))
            if len(released) == steps:
                break
    return released, engine.accountant.history


@pytest.mark.parametrize("clipping", ["flat", "per_layer", "per_group", "automatic", "adaptive"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("batch_size", "limit"), [(1, None), (10, 9)])
def test_noisy_run_equals_the_unpadded_one(clipping, reduction, batch_size, limit):
    found, history = train(clipping, reduction, batch_size, pad_to_multiple_of=4, max_physical_batch_size=limit)
    expected, expected_history = train(clipping, reduction, batch_size)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    assert history == expected_history


@pytest.mark.parametrize("dynamic", [None, False])
def test_compiled_run_on_one_padded_size_takes_one_graph_and_equals_the_eager_unpadded_run(dynamic):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    options = {"compile": {"backend": backend, "dynamic": dynamic}, "max_physical_batch_size": 8}
    found = train("adaptive", "mean", 10, pad_to_multiple_of=8, **options)
    torch.testing.assert_close(found, train("adaptive", "mean", 10), rtol=1e-9, atol=1e-12)
    assert len(graphs) == 1


def test_fixed_batches_give_the_unpadded_run():
    with pytest.warns(dpgrad.PrivacyWarning, match="poisson_sampling=False"):
        runs = [train("adaptive", "mean", 30, poisson_sampling=False, pad_to_multiple_of=each) for each in (None, 16)]
    torch.testing.assert_close(*runs, rtol=1e-9, atol=1e-12)


def test_make_private_with_epsilon_pads_and_chooses_the_same_noise():
    def made_private(**options):
        model = classifier()
        return dpgrad.PrivacyEngine("rdp").make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(TensorDataset(*table(5)), 5),
            **{"target_epsilon": 3.0, "target_delta": 1e-5, "epochs": 1, "max_grad_norm": 1.0} | options,
        )

    _, optimizer, loader = made_private(pad_to_multiple_of=8)
    assert [len(x) for x, _ in loader] == [8]
    assert optimizer.noise_multiplier == made_private()[1].noise_multiplier


def test_run_resumes_with_another_multiple(tmp_path):
    whole, first = Run(), Run(pad_to_multiple_of=8)
    whole.train(whole.loader)
    first.train(islice(first.loader, 4))
    first.engine.save_checkpoint(path=tmp_path / "run.pt", module=first.model, optimizer=first.optimizer)
    second = Run(pad_to_multiple_of=6, max_physical_batch_size=12)
    second.engine.load_checkpoint(path=tmp_path / "run.pt", module=second.model, optimizer=second.optimizer)
    second.train(second.loader)
    torch.testing.assert_close(second.model.state_dict(), whole.model.state_dict())
    assert second.charged == whole.charged


def test_record_that_is_not_finite_adds_nothing_through_its_copies():
    x, y = table(5)
    model = classifier()
    bound, expected = oracle(model, (x, y), slice(4))
    x[-1] = torch.nan
    _, optimizer, loader = privatize(model, (x, y), bound, pad_to_multiple_of=8)
    for batch in loader:
        cross_entropy(model, *batch).backward()
        with pytest.warns(dpgrad.PrivacyWarning, match="not finite"):
            optimizer.step()
    assert_sum(model, expected, 5)


# --- Collate functions ---


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=True).double()

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0]


def test_collate_function_may_sort_the_records_and_leave_some_out():
    def collate(rows):
        rows = sorted((row for row in rows if row is not None), key=len, reverse=True)
        return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])

    def loss(model, x, lengths):
        return (model(x, lengths) - 0.3).square().mean()

    rows = [torch.randn(length, 4, dtype=torch.float64) for length in (2, 1, 3, 4, 6)]
    rows.insert(2, None)
    model = Reader()
    bound, expected = oracle(model, collate(rows), loss=loss)
    _, optimizer, loader = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=DataLoader(rows, 6, collate_fn=collate),
        noise_multiplier=0.0,
        max_grad_norm=bound,
        pad_to_multiple_of=8,
    )
    for x, lengths in loader:
        loss(model, x, lengths).backward()
        optimizer.step()
    assert lengths.tolist() == [6, 4, 3, 2, 1, 1, 1, 1]
    assert_sum(model, expected, 6)


def test_collate_function_that_mixes_records_is_still_refused():
    def centred(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x - x.mean(0), y

    run = Run(collate_fn=centred, pad_to_multiple_of=64)
    with pytest.raises(dpgrad.DpgradError, match="the collate function centred"):
        run.train(run.loader)


def test_list_of_records_that_the_loop_stacks_gives_the_unpadded_run():
    def stacked(loader):
        for rows in loader:
            yield torch.stack([x for x, _ in rows]), torch.stack([y for _, y in rows])

    runs = [Run(40, 10, collate_fn=list, pad_to_multiple_of=each) for each in (None, 8)]
    for run in runs:
        run.train(stacked(run.loader))
    torch.testing.assert_close(*[run.model.state_dict() for run in runs])


# --- Losses ---


class Tagger(nn.Module):
    """Takes a mean cross-entropy of its own, over the tokens that have a label."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 3).double()

    def forward(self, ids, labels):
        return F.cross_entropy(self.table(ids).flatten(0, 1), labels.flatten())


def test_models_own_mean_over_uneven_tokens_is_exact():
    labels = torch.randint(3, (5, 6)).masked_fill(torch.arange(6) > torch.arange(5)[:, None], -100)
    data = torch.randint(7, (5, 6)), labels
    model = Tagger()
    bound, expected = oracle(model, data, loss=Tagger.__call__)
    _, optimizer, loader = privatize(model, data, bound, pad_to_multiple_of=8)
    for batch in loader:
        model(*batch).backward()
        optimizer.step()
    assert_sum(model, expected, 5)


@pytest.mark.parametrize(
    ("declared", "reduce", "phrases"),
    [
        ("mean", lambda losses: losses.sum() / len(losses), ()),
        ("mean", lambda losses: 0.5 * losses.mean(), ()),
        ("mean", lambda losses: losses.sum(), ("is not the mean",)),
        ("mean", lambda losses: losses.sum() / 20, ("is not the mean",)),
        ("sum", lambda losses: losses.mean(), ("is not the sum",)),
        ("sum", lambda losses: losses.sum() / len(losses), ("is not the sum",)),
    ],
)
@pytest.mark.parametrize(("multiple", "limit"), [(4, None), (64, None), (16, 16)])
def test_loss_is_compared_with_its_declaration_even_if_all_batches_have_one_size(
    declared, reduce, phrases, multiple, limit
):
    run = Run(loss_reduction=declared, pad_to_multiple_of=multiple, max_physical_batch_size=limit)
    with run.reports(*phrases):
        for x, y in run.loader:
            run.optimizer.zero_grad()
            reduce(F.cross_entropy(run.model(x), y, reduction="none")).backward()
            run.optimizer.step()


@pytest.mark.parametrize(
    ("declared", "reduce"),
    [
        ("sum", lambda losses, records: losses.sum() / records),
        ("mean", lambda losses, records: losses.mean() * records),
        ("mean", lambda losses, records: losses.mean() * (len(losses) / records)),
    ],
)
@pytest.mark.parametrize("multiple", [16, 64])
def test_loss_that_is_scaled_by_the_number_of_real_records_is_reported(declared, reduce, multiple):
    run = Run(600, loss_reduction=declared, pad_to_multiple_of=multiple)
    with run.reports(f"is not the {declared}"):
        for x, y in run.loader:
            run.optimizer.zero_grad()
            records = len(x[:, 0].unique())
            reduce(F.cross_entropy(run.model(x), y, reduction="none"), records).backward()
            run.optimizer.step()


def test_copies_of_one_record_do_not_use_up_a_check_of_what_the_model_reads():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 + max(x[:, 0].tolist()))

    model = Scaled(4, 3).double()
    data = table(6)
    first_alone = privatize(nn.Linear(1, 1), [each[:1] for each in data], pad_to_multiple_of=8)[2]
    loader = privatize(model, data, pad_to_multiple_of=8)[2]
    for _ in range(2):  # The next check after two would be the fourth.
        model(next(iter(first_alone))[0])
    with pytest.raises(dpgrad.DpgradError, match="one record changes the results of others"):
        model(next(iter(loader))[0])


# --- Other routes to a step ---


@pytest.mark.parametrize("reorder", [lambda rows, y: rows[y.argsort()], lambda rows, y: torch.cat([rows] * 2)])
def test_loop_may_reorder_or_repeat_the_rows(reorder):
    data = table(5)
    model = classifier()
    bound, expected = oracle(model, data)
    _, optimizer, loader = privatize(model, data, bound, pad_to_multiple_of=8)
    for x, y in loader:
        cross_entropy(model, reorder(x, y), reorder(y, y)).backward()
        optimizer.step()
    assert_sum(model, expected, 5)


@pytest.mark.parametrize("rows", [slice(3), slice(7), slice(3, None), slice(None, None, 2), slice(1, None, 2)])
def test_slice_counts_only_its_real_records(rows):
    data = table(5)
    model = classifier()
    bound, expected = oracle(model, data, rows)
    _, optimizer, loader = privatize(model, data, bound, pad_to_multiple_of=8)
    for x, y in loader:
        cross_entropy(model, x[rows], y[rows]).backward()
        with pytest.warns(dpgrad.PrivacyWarning, match=NOT_DRAWN):
            optimizer.step()
    assert_sum(model, expected, 5)


@pytest.mark.parametrize("rows", [slice(5, None), slice(7, None)])
def test_slice_of_padding_alone_adds_nothing(rows):
    model, optimizer, loader = privatize(classifier(), table(5), pad_to_multiple_of=8)
    for x, y in loader:
        cross_entropy(model, x[rows], y[rows]).backward()
        with pytest.warns(dpgrad.PrivacyWarning, match=NOT_DRAWN):
            optimizer.step()
    assert not any(grad.any() for grad in grads_of(model).values())


def test_item_of_padding_in_a_list_of_records_adds_nothing():
    run = Run(5, 5, collate_fn=list, noise_multiplier=0.0, pad_to_multiple_of=8)
    x, y = next(iter(run.loader))[-1]
    with run.reports(NOT_DRAWN):
        run.train([(x[None], y[None])])
    assert not any(grad.any() for grad in grads_of(run.model).values())


def test_another_engines_optimizer_leaves_the_padding_out():
    data = table(5)
    model = classifier()
    bound, expected = oracle(model, data)
    loader = privatize(classifier(), data, pad_to_multiple_of=8)[2]
    _, optimizer, _ = privatize(model, data, bound)
    for batch in loader:
        cross_entropy(model, *batch).backward()
        with pytest.warns(dpgrad.PrivacyWarning, match=NOT_DRAWN):
            optimizer.step()
    assert_sum(model, expected, 5)


def test_grad_sample_is_zero_for_padding():
    data = table(5)
    model = classifier()
    grads = one_record_grads(model, cross_entropy, data)
    bound, expected = oracle(model, data)
    model, optimizer, loader = privatize(dpgrad.GradSampleModule(model), data, bound, pad_to_multiple_of=8)
    for batch in loader:
        for _ in range(2):
            (0.5 * cross_entropy(model, *batch)).backward()
        assert_same({name: p.grad_sample[:5] for name, p in model.named_parameters()}, grads)
        assert all(len(p.grad_sample) == 8 and not p.grad_sample[5:].any() for p in model.parameters())
        optimizer.step()
    assert_sum(model, expected, 5)


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(1, None)])
@pytest.mark.parametrize("multiple", [5, 8])
def test_rows_that_left_torch_are_refused_and_nothing_is_charged(rows, multiple):
    engine = dpgrad.PrivacyEngine()
    model, optimizer, loader = privatize(classifier(), table(5), engine=engine, pad_to_multiple_of=multiple)
    batch = [torch.tensor(each.tolist()[rows], dtype=each.dtype) for each in next(iter(loader))]
    cross_entropy(model, *batch).backward()
    with pytest.raises(dpgrad.DpgradError, match=UNTRACED):
        optimizer.step()
    assert engine.accountant.steps == 0


def _beside_a_traced_call(model, x):
    return model(x).square().mean() + model(torch.tensor(x.numpy()[::-1].copy())).square().mean()


def _written_through_numpy(model, x):
    array = x.numpy()
    array[:] = array[::-1].copy()
    return model(x).square().mean()


@pytest.mark.parametrize("loss", [_beside_a_traced_call, _written_through_numpy])
@pytest.mark.parametrize("multiple", [None, 2])
def test_unchecked_step_says_once_what_padding_needs_if_the_loader_pads(loss, multiple):
    run = Run(pad_to_multiple_of=multiple)
    with run.reports("A step was not checked"):
        for x, _ in run.loader:
            loss(run.model, x).backward()
            run.optimizer.step()
    assert ("copies of a record count as records" in run.engine.ledger.broken[0]) == (multiple is not None)


def test_another_engines_optimizer_refuses_padded_rows_that_left_torch():
    other = Run()
    padded = Run(collate_fn=as_lists, pad_to_multiple_of=8)
    with pytest.raises(dpgrad.DpgradError, match=UNTRACED):
        other.train(padded.loader)
    assert other.charged == padded.charged == []


def test_verify_step_takes_a_padded_loader_and_refuses_what_training_would():
    model, _, loader = privatize(classifier(), table(12), batch_size=6, pad_to_multiple_of=8)
    result = dpgrad.verify_step(model, loader, lambda model, batch: cross_entropy(model, *batch).backward())
    assert result.multiple == pytest.approx(1)

    def through_numpy(model, batch):
        cross_entropy(model, *[torch.tensor(each.numpy()) for each in batch]).backward()

    with pytest.raises(dpgrad.DpgradError, match=UNTRACED):
        dpgrad.verify_step(model, loader, through_numpy)


def test_annealed_weight_over_a_padded_size_that_never_changes_is_not_reported():
    run = Run(600, pad_to_multiple_of=64)
    with warnings.catch_warnings(action="error", category=dpgrad.PrivacyWarning):
        for step, (x, y) in enumerate(run.loader):
            run.optimizer.zero_grad()
            losses = F.cross_entropy(run.model(x), y, reduction="none")
            (losses.sum() * ((step + 1) / 37 / len(losses))).backward()
            run.optimizer.step()
    assert run.engine.ledger.accountant.steps > 3

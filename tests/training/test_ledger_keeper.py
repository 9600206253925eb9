"""Charging the steps of optimizers that make_private did not return."""

import copy
import pickle
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from tests.runs import Run, as_lists


def new_optimizer(model, **options):
    settings = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": 20} | options
    return dpgrad.DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), **settings)


def of_another_model(run):
    model = dpgrad.GradSampleModule(nn.Linear(4, 3))
    return new_optimizer(model), model


def wrapped_again(model, optimizer):
    return optimizer, dpgrad.GradSampleModule(model)


OTHERS = {
    "new": lambda run: (new_optimizer(run.model), run.model),
    "seeded": lambda run: (new_optimizer(run.model, generator=torch.Generator().manual_seed(0)), run.model),
    "copy": lambda run: (copy.copy(run.optimizer), run.model),
    "deep copy": lambda run: wrapped_again(*copy.deepcopy((run.model, run.optimizer))),
    "pickle": lambda run: wrapped_again(*pickle.loads(pickle.dumps((run.model, run.optimizer)))),
    "another model": of_another_model,
}
others = pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)


@others
@pytest.mark.parametrize("limit", [None, 8])
@pytest.mark.parametrize("collate_fn", [None, as_lists])
def test_steps_of_another_optimizer_are_charged_to_the_draws_engine(other, limit, collate_fn):
    run = Run(max_physical_batch_size=limit, collate_fn=collate_fn)
    with run.reports(*["not checked"] if collate_fn else []):
        run.train(run.loader)
        batches = list(run.loader)
        optimizer, model = other(run)
        optimizer.noise_multiplier = 2.0
        run.train(batches, optimizer, model)
        run.train(run.loader, optimizer, model)
    assert run.engine.accountant.history == [(1.0, run.rate, 10), (2.0, run.rate, 20)]


@others
def test_budget_stops_another_optimizer(other):
    run = Run(engine=dpgrad.PrivacyEngine("rdp", max_epsilon=3.0, delta=1e-5))
    with pytest.raises(dpgrad.BudgetExceededError):
        run.train(run.epochs(9), *other(run))
    assert 0 < run.engine.get_epsilon(1e-5) <= 3.0


@others
@pytest.mark.parametrize("collate_fn", [None, as_lists])
def test_draw_that_is_spent_gives_another_optimizer_no_amplification(other, collate_fn):
    run = Run(collate_fn=collate_fn)
    optimizer, model = other(run)
    with pytest.warns(dpgrad.PrivacyWarning):
        for batch in run.loader:
            run.train([batch])
            run.train([batch], optimizer, model)
    assert run.charged == [(run.rate, 1), (1.0, 1)] * 10


@others
def test_copies_of_a_seeded_optimizer_never_repeat_noise(other):
    run, noises = Run(), []
    for optimizer, model in [other(run), other(run), (run.optimizer, run.model)]:
        optimizer.zero_grad()
        (model(next(iter(run.loader))[0]) * 0).mean().backward()
        optimizer.step()
        noises.append(tuple(model.bias.grad.tolist()))
    assert len(set(noises)) == 3


@pytest.mark.parametrize(
    ("secure_engine", "options", "source"),
    [
        (True, {"generator": torch.Generator()}, "secure"),
        (False, {"secure_mode": True}, "secure"),
        (False, {"generator": torch.Generator()}, "os-seeded"),
    ],
)
def test_noise_is_the_engines_unless_the_optimizers_is_secure(secure_engine, options, source):
    run = Run(engine=dpgrad.PrivacyEngine(secure_mode=secure_engine), seed=None)
    run.train(run.loader, new_optimizer(run.model, **options))
    assert [setting["noise_source"] for setting in run.engine.ledger.state_dict()["settings"]] == [source]


@pytest.mark.parametrize("collate_fn", [None, as_lists])
@pytest.mark.parametrize("second", [False, True])
def test_step_on_another_engines_draw_is_charged_to_both(collate_fn, second):
    drawing, stepping = Run(collate_fn=collate_fn), Run()
    with pytest.warns(dpgrad.PrivacyWarning):
        stepping.train(drawing.loader, new_optimizer(stepping.model) if second else None)
    assert (drawing.charged, stepping.charged) == ([(drawing.rate, 10)], [(1.0, 10)])


def test_loader_of_another_round_is_charged_once_at_its_own_rate():
    first = Run(batch_size=40)
    second = Run(engine=first.engine)
    with first.reports():
        second.train(first.loader)
    assert first.charged == [(first.rate, 5)]


@pytest.mark.parametrize("batches", [lambda run: DataLoader(run.data, 20), lambda run: copy.deepcopy(run.loader)])
def test_second_optimizer_on_the_engines_model_is_charged_for_other_batches_too(batches):
    run = Run()
    with run.reports("did not draw"):
        run.train(batches(run), new_optimizer(run.model))
    assert run.charged == [(1.0, 10)]


def test_slice_of_a_draw_is_charged_without_amplification():
    run = Run()
    with run.reports("only a slice"):
        run.train(((x[:3], y[:3]) for x, y in run.loader), *of_another_model(run))
    assert run.charged == [(1.0, 10)]


def test_pickled_optimizer_does_not_show_how_many_pieces_were_drawn():
    states = []
    for pieces in (1, 2):
        run = Run(max_physical_batch_size=2)
        batches = iter(run.loader)
        run.train(islice(batches, pieces))
        states.append(new_optimizer(run.model).__getstate__())
        run.train(batches)
    numbers = [{name: value for name, value in state.items() if isinstance(value, int)} for state in states]
    assert numbers[0] == numbers[1]


def test_evaluation_that_training_has_gone_past_is_not_taken_for_another_engines_input():
    first = Run(20, 20, collate_fn=as_lists)
    list(first.loader)
    list(first.loader)
    with first.reports("not checked"):
        first.train(first.loader)
    second = Run()
    with second.reports("did not draw"):
        second.train(DataLoader(second.data, 20))
    assert first.engine.accountant.steps == 1


def test_optimizer_on_other_data_is_charged_to_no_engine():
    run = Run()
    optimizer, model = of_another_model(run)
    with run.reports():
        for x, y in run.loader:
            run.train([(torch.randn(len(x), 4), torch.zeros(len(x)).long())], optimizer, model)
            run.train([(x, y)])
    assert run.charged == [(run.rate, 10)]


@pytest.mark.parametrize(("owner", "rate"), [("loader", 0.1), ("sampler", 1.0)])
def test_steps_are_charged_at_the_rate_that_drew_them_whatever_is_set_later(owner, rate):
    run = Run()
    if owner == "loader":
        run.loader.sample_rate = 0.001
    else:
        run.loader.batch_sampler.sample_rate = 1.0
    batches = list(run.loader)
    run.train(batches)
    assert sum(len(x) for x, _ in batches) == pytest.approx(10 * 200 * rate, rel=0.2)
    assert run.charged == [(rate, 10)]


def test_rate_that_is_set_within_an_epoch_changes_neither_its_draws_nor_their_charge():
    run = Run(rows=20_000, batch_size=5_000)
    for x, y in run.loader:
        run.loader.batch_sampler.sample_rate = 1.0
        assert len(x) < 6_000
        run.train([(x, y)])
    assert run.charged == [(0.25, 4)]


@pytest.mark.parametrize(
    ("drawn_at", "saved_at", "resumed_at", "draws_left"),
    [(0.2, 0.2, 0.2, 6), (0.2, 0.2, 0.1, 10), (0.2, 0.1, 0.1, 10), (0.1, 0.2, 0.1, 6)],
)
def test_epoch_is_resumed_only_at_the_rate_that_it_was_drawn_at(drawn_at, saved_at, resumed_at, draws_left):
    # At another rate, the rest of a seeded epoch could use the random numbers of its spent draws again.
    run = Run()
    run.loader.batch_sampler.sample_rate = drawn_at
    run.train(islice(run.loader, 4))
    run.loader.batch_sampler.sample_rate = saved_at
    resumed = Run()
    resumed.loader.batch_sampler.sample_rate = resumed_at
    resumed.engine.load_state_dict(run.engine.state_dict(run.optimizer), resumed.optimizer)
    assert len(list(resumed.loader)) == draws_left


@pytest.mark.parametrize("saved_again", [False, True])
def test_rate_that_is_set_after_loading_starts_a_new_epoch_as_if_it_had_been_set_before(saved_again):
    run = Run()
    run.train(islice(run.loader, 4))
    state = run.engine.state_dict(run.optimizer)

    def loaded_at_another_rate(state):
        resumed = Run()
        resumed.loader.batch_sampler.sample_rate = 0.05
        resumed.engine.load_state_dict(state, resumed.optimizer)
        return resumed

    changed_later = Run()
    changed_later.engine.load_state_dict(state, changed_later.optimizer)
    changed_later.loader.batch_sampler.sample_rate = 0.05
    if saved_again:
        changed_later = loaded_at_another_rate(changed_later.engine.state_dict(changed_later.optimizer))

    draws = [x.tolist() for x, _ in changed_later.loader]
    assert len(draws) == 10
    assert draws == [x.tolist() for x, _ in loaded_at_another_rate(state).loader]

"""Draws that get no step, or only part of one."""

import io
import random
from itertools import islice, pairwise, takewhile
from unittest import mock

import pytest
import torch

import dpgrad
from dpgrad.data.loader import stream_of
from dpgrad.mechanisms.clipping import ClippedSum
from tests.runs import Run, ahead

SKIPPED, DROPPED, AT_LENGTH = "batch was skipped", "partial sum was dropped", "after len(loader)"


def large(batches, least=20):
    return (batch for batch in batches if len(batch[0]) >= least)


def lone(run, count):
    return (next(iter(run.loader)) for _ in range(count))


SKIPPING = {
    "small ones": lambda run: large(run.epochs(2)),
    "nearly all": lambda run: large(run.epochs(10), 29),
    "the first": lambda run: (batch for place, batch in enumerate(run.loader) if place),
    "the last of len(loader)": lambda run: (
        batch for place, batch in zip(range(len(run.loader)), run.loader, strict=False) if place != 9
    ),
    "the last ones before a limit": lambda run: (
        batch for place, batch in enumerate(islice(run.loader, 6)) if place < 4
    ),
    "the last": lambda run: (batch for place, batch in enumerate(run.loader) if place != 9),
    "by leaving at a small one": lambda run: (
        batch for _ in range(20) for batch in takewhile(lambda batch: len(batch[0]) >= 20, run.loader)
    ),
    "from a list": lambda run: large(list(run.loader)),
    "from short lists": lambda run: (batch for _ in range(2) for batch in list(run.loader)[:3:2]),
    "while prefetching": lambda run: large(batch for batch, _ in pairwise(run.epochs(2))),
    "each from a new pass": lambda run: large(lone(run, 40)),
}


@pytest.mark.parametrize("batches", SKIPPING.values(), ids=SKIPPING)
def test_skipped_draws_are_reported(batches):
    run = Run()
    with run.reports(SKIPPED):
        run.train(batches(run))


def test_skipped_last_draw_is_in_the_report_while_the_iterator_is_alive():
    run = Run()
    batches = iter(run.loader)
    with run.reports(SKIPPED):
        run.train(batch for place, batch in enumerate(islice(batches, len(run.loader))) if place != 9)
        assert run.engine.report(1e-5).broken_assumptions


def test_draw_that_was_skipped_in_a_short_list_is_in_the_report():
    run = Run(60)
    with run.reports(SKIPPED):
        run.train(list(run.loader)[::2])
        assert run.engine.report(1e-5).broken_assumptions


def test_report_between_two_pieces_says_so_until_the_draw_is_finished():
    run = Run(max_physical_batch_size=8)
    pieces = iter(run.loader)
    with run.reports():
        run.train([next(pieces)])
        assert "between two pieces" in str(run.engine.report(1e-5))
        run.train(pieces)
        assert "between two pieces" not in str(run.engine.report(1e-5))


@pytest.mark.parametrize("limit", [None, 8])
@pytest.mark.parametrize("lost", [3, 10])
def test_draw_whose_step_failed_is_reported_if_the_loop_goes_on(limit, lost):
    run = Run(max_physical_batch_size=limit)
    with run.reports(DROPPED if limit else SKIPPED):
        for batch in run.loader:
            piece = stream_of(run.loader).progress.latest.piece
            if piece.last and piece.draw.number == lost:
                with mock.patch.object(ClippedSum, "add", side_effect=MemoryError), pytest.raises(MemoryError):
                    run.train([batch])
            else:
                run.train([batch])
    assert run.charged == [(run.rate, 9)]


@pytest.mark.parametrize("limit", [None, 8])
def test_step_that_the_ledger_could_not_record_is_unremarked(limit):
    run = Run(max_physical_batch_size=limit)
    with run.reports():
        with mock.patch.object(run.engine.ledger, "record", side_effect=OSError), pytest.raises(OSError):
            run.train(run.loader)
        run.train(run.loader)
    assert run.charged == [(run.rate, 10)]


@pytest.mark.parametrize("limit", [None, 8])
def test_rest_of_a_pass_may_be_listed_after_a_step(limit):
    run = Run(max_physical_batch_size=limit)
    with run.reports():
        batches = iter(run.loader)
        run.train([next(batches)])
        rest = list(batches)
        run.train(rest)
    assert run.charged == [(run.rate, 10)]


def test_step_without_a_look_at_its_draw_is_reported():
    run = Run()
    with run.reports(SKIPPED):
        for batch in run.loader:
            if len(batch[0]) >= 20:
                run.backward(batch)
            run.optimizer.step()


def peek_in_the_same_pass(run):
    batches = iter(run.loader)
    next(batches)
    yield from batches


def peek_before_each_epoch(run):
    for _ in range(3):
        next(iter(run.loader))
        yield from run.loader


def evaluate_between_steps(run):
    for place, batch in enumerate(run.epochs(2)):
        yield batch
        if place % 7 == 0:
            for x, _ in run.loader:
                run.model(x)


def evaluate_from_the_same_stream(run):
    stream = run.epochs(3)
    for _ in range(14):
        yield next(stream)
        with torch.no_grad():
            run.model(next(stream)[0])


def peek_between_lone_draws(run):
    for batch in lone(run, 30):
        yield batch
        next(iter(run.loader))


LEGITIMATE = {
    "peek in the same pass": peek_in_the_same_pass,
    "peek before each epoch": peek_before_each_epoch,
    "evaluation between steps": evaluate_between_steps,
    "evaluation from the same stream": evaluate_from_the_same_stream,
    "peeks between lone draws": peek_between_lone_draws,
    "lists": lambda run: [*run.loader, *run.loader],
    "part of each list": lambda run: (batch for _ in range(2) for batch in list(run.loader)[:6]),
    "reversed list": lambda run: list(run.loader)[::-1],
    "shuffled list": lambda run: random.Random(0).sample(list(run.loader), 10),
    "one ahead": lambda run: (batch for _ in range(2) for batch, _ in pairwise(run.loader)),
    "in chunks": lambda run: (batch for chunk in chunks(run.loader, 4) for batch in chunk),
    "a limit on the steps": lambda run: islice(run.epochs(2), 13),
    "a limit that fetches one more": lambda run: (batch for batch, _ in zip(run.loader, range(9), strict=False)),
    "such a limit in each epoch": lambda run: (
        batch for _ in range(20) for batch, _ in zip(run.loader, range(2), strict=False)
    ),
    "two passes in turn": lambda run: (batch for pair in zip(run.loader, run.loader, strict=False) for batch in pair),
    "lone draws": lambda run: lone(run, 30),
}


def chunks(batches, size):
    batches = iter(batches)
    while chunk := list(islice(batches, size)):
        yield chunk


@pytest.mark.parametrize("batches", LEGITIMATE.values(), ids=LEGITIMATE)
def test_peeking_evaluating_and_prefetching_are_unremarked(batches):
    run = Run()
    with run.reports():
        run.train(batches(run))
    assert [rate for rate, _ in run.charged] == [run.rate]


def test_fixed_batches_may_be_skipped():
    with pytest.warns(dpgrad.PrivacyWarning, match="poisson_sampling=False"):
        run = Run(rows=50, poisson_sampling=False)
    with run.reports():
        run.train(large(run.epochs(2)))


def leave_the_manager(run):
    with dpgrad.BatchMemoryManager(data_loader=run.loader, max_physical_batch_size=4, optimizer=run.optimizer) as split:
        pieces = iter(split)
        run.train([next(pieces)])
    assert run.engine.ledger.broken


def start_another_pass(run):
    unfinished = iter(run.loader)
    run.train([next(unfinished)])
    run.train(run.loader)
    assert run.engine.ledger.broken


DROPPING = {
    "lone pieces": lambda run: run.train(lone(run, 1)),
    "islice": lambda run: run.train(islice(run.loader, 1)),
    "before the last piece": lambda run: run.train(islice(list(run.loader), 1)) or run.train(run.loader),
    "zip": lambda run: run.train(piece for piece, _ in zip(run.loader, range(1), strict=False)),
    "leaving the manager": leave_the_manager,
    "another pass": start_another_pass,
}


@pytest.mark.parametrize("loop", DROPPING.values(), ids=DROPPING)
def test_dropped_partial_sum_is_reported(loop):
    run = Run(max_physical_batch_size=8)
    with run.reports(DROPPED):
        loop(run)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("steps", range(1, 13))
def test_break_after_a_released_step_is_unremarked(steps, ahead):
    run = Run(max_physical_batch_size=16)
    with run.reports():
        for piece in (piece for piece, _ in pairwise(run.epochs(2))) if ahead else run.epochs(2):
            run.train([piece])
            if run.engine.accountant.steps == steps:
                break


@pytest.mark.parametrize("limit", [None, 8])
def test_exceeded_budget_is_unremarked_and_training_can_go_on_with_more_noise(limit):
    run = Run(engine=dpgrad.PrivacyEngine("rdp", max_epsilon=3.0, delta=1e-5), max_physical_batch_size=limit)
    with run.reports():
        with pytest.raises(dpgrad.BudgetExceededError):
            run.train(run.epochs(9))
        batches, steps = iter(run.loader), run.engine.accountant.steps
        with pytest.raises(dpgrad.BudgetExceededError):
            run.train(batches)
        run.optimizer.noise_multiplier = 100.0
        run.train(batches)
    assert run.engine.accountant.steps == steps + 9


def test_loading_a_checkpoint_within_a_draw_is_unremarked():
    run, file = Run(max_physical_batch_size=8), io.BytesIO()
    parts = {"module": run.model, "optimizer": run.optimizer}
    with run.reports():
        pieces = iter(run.loader)
        run.train(islice(pieces, 7))
        run.engine.save_checkpoint(path=file, **parts)
        while run.optimizer.released:
            run.train([next(pieces)])
        run.engine.load_checkpoint(path=io.BytesIO(file.getvalue()), **parts)
        del pieces
        run.train(run.loader)


def break_at_the_length(loader):
    for place, piece in enumerate(loader):
        yield piece
        if place + 1 == len(loader):
            break


BOUNDED = {
    "zip": lambda loader: (piece for _, piece in zip(range(len(loader)), loader, strict=False)),
    "zip, fetching one more": lambda loader: (piece for piece, _ in zip(loader, range(len(loader)), strict=False)),
    "islice": lambda loader: islice(loader, len(loader)),
    "break": break_at_the_length,
}


@pytest.mark.parametrize("bounded", BOUNDED.values(), ids=BOUNDED)
def test_loop_that_stops_at_the_loaders_length_is_reported_wherever_it_stops(bounded):
    endings = set()
    for seed in range(8):
        run = Run(max_physical_batch_size=20, seed=seed)
        with run.reports(AT_LENGTH):
            run.train(bounded(run.loader))
        assert len(run.loader) == 10
        endings.add(run.optimizer.released)
    assert endings == {False, True}


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("ending", [lambda run: run.engine.report(1e-5), lambda run: run.engine.detach(run.model)])
def test_loop_that_stops_at_the_loaders_length_is_reported_while_its_iterator_is_alive(epochs, ending):
    endings = set()
    for seed in (0, 1, 2, 5, 7, 8):  # With others, the loop stops at an epoch's end, just as a right one does.
        run = Run(max_physical_batch_size=20, seed=seed)
        pieces = run.epochs(9)
        with run.reports(AT_LENGTH):
            run.train(islice(pieces, epochs * len(run.loader)))
            ending(run)
        endings.add(run.optimizer.released)
    assert endings == {False, True}


@pytest.mark.parametrize("depth", range(1, 9))
def test_prefetcher_that_runs_out_at_the_loaders_length_is_unremarked(depth):
    run = Run(max_physical_batch_size=20)
    with run.reports():
        assert len(run.loader) == 10
        run.train(ahead(depth)(run.loader))


def test_report_may_be_read_before_and_after_every_piece():
    run = Run(max_physical_batch_size=20)
    with run.reports():
        assert len(run.loader) == 10
        for piece in run.epochs(2):
            run.engine.report(1e-5)
            run.train([piece])
            run.engine.report(1e-5)


@pytest.mark.parametrize("bounded", BOUNDED.values(), ids=BOUNDED)
def test_loop_may_stop_at_the_loaders_length_if_no_draw_is_split(bounded):
    run = Run(max_physical_batch_size=100)
    with run.reports():
        run.train(bounded(run.loader))
    assert run.charged == [(run.rate, 10)]

"""Crediting the right draw when the model's input has left torch, or there was no backward pass."""

import queue
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.data.loader import stream_of
from tests.runs import Run, ahead, as_lists

UNCHECKED = "not checked"


def in_a_thread(batches):
    fetched = queue.Queue(3)

    def fetch():
        for batch in batches:
            fetched.put(batch)
        fetched.put(None)

    threading.Thread(target=fetch, daemon=True).start()
    return iter(fetched.get, None)


PREFETCHERS = {"none": iter, "list": list, "thread": in_a_thread} | {
    str(depth): ahead(depth) for depth in (1, 5, 7, 30)
}


def through_numpy(batches):
    for x, y in batches:
        yield torch.tensor(x.numpy()), torch.tensor(y.numpy())


def with_drawn(run, batches):
    """Yield each batch with the draw that it really is of."""
    for batch in batches:
        yield batch, stream_of(run.loader).progress.latest.piece


@pytest.mark.parametrize("prefetch", PREFETCHERS.values(), ids=PREFETCHERS)
@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("route", ["lists", "numpy", "tags"])
def test_each_prefetched_draw_is_credited_at_its_own_step(route, limit, prefetch):
    # Small draws are often empty, and often of equal size.
    run = Run(10, 2, collate_fn=as_lists if route == "lists" else None, max_physical_batch_size=limit)
    with run.reports(*[] if route == "tags" else [UNCHECKED]):
        for place, (batch, piece) in enumerate(prefetch(with_drawn(run, run.epochs(8)))):
            assert not piece.draw.spent
            if len(batch[0]) or place % 2:
                run.backward(next(through_numpy([batch])) if route == "numpy" else batch)
            run.optimizer.step()
            assert piece.draw.spent == piece.last == run.optimizer.released
    assert run.charged == [(run.rate, 40)]


@pytest.mark.parametrize("prefetch", PREFETCHERS.values(), ids=PREFETCHERS)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_peeks_and_evaluations_between_epochs_take_no_credit_away(seed, grad, prefetch):
    run = Run(30, 3, seed=seed, collate_fn=as_lists)
    with run.reports(UNCHECKED):
        for _ in range(5):
            next(iter(run.loader))
            with torch.set_grad_enabled(grad):
                list(run.loader)
            run.train(prefetch(run.loader))
    assert run.charged == [(run.rate, 50)]


@pytest.mark.parametrize(("depth", "seed"), [(1, 844), (3, 922)])
def test_prefetched_pieces_are_not_taken_for_those_of_an_evaluation(depth, seed):
    run = Run(20, 4, seed=seed, collate_fn=as_lists, max_physical_batch_size=2)
    with run.reports(UNCHECKED):
        for _ in range(3):
            list(run.loader)
            run.train(ahead(depth)(run.loader))
    assert run.charged == [(run.rate, 15)]


@pytest.mark.parametrize("prefetch", PREFETCHERS.values(), ids=PREFETCHERS)
def test_batch_that_is_used_again_earns_no_second_credit(prefetch):
    run = Run(20, 4, collate_fn=as_lists)
    with pytest.warns(dpgrad.PrivacyWarning):
        run.train(batch for batch in prefetch(run.epochs(4)) for _ in range(2))
    assert sum(steps for rate, steps in run.charged if rate < 1) <= 20
    assert run.engine.accountant.steps == 40


def test_evaluation_pass_lends_no_amplification_to_another_loader():
    run = Run(400, 4, collate_fn=as_lists)
    sizes = [len(x) for x, _ in run.loader]
    other = next(size for size in sizes if size and size not in (sizes[0], sizes[1], *sizes[-4:]))
    with run.reports("did not draw"):
        run.train(list(DataLoader(run.data, other))[:20])
    assert run.charged == [(1.0, 20)]


def test_skipped_draws_are_reported_without_tags_too():
    run = Run(collate_fn=as_lists)
    with run.reports(UNCHECKED, "was skipped"):
        run.train(batch for batch in run.epochs(3) if len(batch[0]) >= 20)
    assert [rate for rate, _ in run.charged] == [run.rate]


def test_input_with_another_number_of_rows_is_refused():
    run = Run(collate_fn=as_lists)
    with pytest.raises(dpgrad.DpgradError, match="rows cannot be taken for records"):
        run.train((x * 2, y * 2) for x, y in run.loader)

"""A gradient that the loop hands to `backward`, or reads, carries whatever mixing made it."""

import _thread
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Variable

from dpgrad.capture.passes import Pass, run_as, running_pass
from tests.loops import assert_right, assert_stopped, assert_unchecked, train
from tests.toy_models import mlp, table


def contrastive(h, y):
    return F.cross_entropy(h @ h.T, torch.arange(len(h)))


def by_attribute(head, h, y):
    cut = h.detach().requires_grad_()
    head(cut, y).backward()
    return cut.grad


def by_variable(head, h, y):
    cut = Variable(h.data, requires_grad=True)
    torch.autograd.backward([head(cut, y)], inputs=[cut])
    return cut.grad.data.clone()


def by_retaining(head, h, y):
    cut = h.detach().requires_grad_() * 1
    cut.retain_grad()
    head(cut, y).backward()
    return cut.grad


def in_two_passes(head, h, y):
    cut = h.detach().requires_grad_()
    head(cut, y).backward()
    cut.grad.mul_(2)
    F.cross_entropy(cut, y).backward()
    return cut.grad


def by_function(head, h, y):
    return torch.autograd.grad(head(h, y), h, retain_graph=True)[0]


TAKERS = [by_attribute, by_variable, by_retaining, in_two_passes, by_function]
HANDOVERS = [
    lambda h, grad: h.backward(grad),
    lambda h, grad: h.backward(gradient=grad),
    lambda h, grad: torch.autograd.backward([h], [grad]),
    lambda h, grad: torch.autograd.backward(h, grad_tensors=grad),
    lambda h, grad: torch.dot(h.flatten(), grad.flatten()).backward(),
    lambda h, grad: (h * grad).sum().backward(),
]


def split(head, take, hand_over):
    def step(model, x, y):
        h = model(x)
        hand_over(h, take(head, h, y))

    return step


@pytest.mark.parametrize("hand_over", HANDOVERS)
@pytest.mark.parametrize("take", TAKERS)
def test_head_that_works_record_by_record_is_exact(take, hand_over):
    assert_right(mlp(), split(F.cross_entropy, take, hand_over), table())


@pytest.mark.parametrize("hand_over", HANDOVERS)
@pytest.mark.parametrize("take", TAKERS)
def test_head_that_mixes_records_is_refused(take, hand_over):
    assert_stopped(mlp(), split(contrastive, take, hand_over), table(), "`mm`")


@pytest.mark.parametrize("take", TAKERS)
def test_head_that_picks_records_by_place_is_remarked(take):
    assert_unchecked(mlp(), split(lambda h, y: h[::2].square().mean(), take, HANDOVERS[0]), table(), "place")


@pytest.mark.parametrize("take", TAKERS)
def test_head_that_sums_is_remarked(take):
    _, (remark,) = train(mlp(), split(lambda h, y: h.square().sum(), take, HANDOVERS[0]), table())
    assert "loss_reduction" in remark


def test_gradient_normalised_in_place_is_refused():
    def take(head, h, y):
        cut = h.detach().requires_grad_()
        head(cut, y).backward()
        cut.grad /= cut.grad.norm()
        return cut.grad

    assert_stopped(mlp(), split(F.cross_entropy, take, HANDOVERS[0]), table(), "norm")


def test_gradient_that_is_held_while_a_mixing_pass_adds_to_it_is_refused():
    def take(head, h, y):
        cut = h.detach().requires_grad_()
        F.cross_entropy(cut, y).backward()
        held = cut.grad
        head(cut, y).backward()
        return held

    assert_stopped(mlp(), split(contrastive, take, HANDOVERS[0]), table(), "`mm`")


def test_pass_is_known_in_the_thread_that_autograd_runs_a_device_in():
    backward_pass = Pass(terms=())

    def in_a_bare_thread():
        found = queue.Queue()
        _thread.start_new_thread(lambda: found.put(running_pass()), ())  # As unknown to `threading` as autograd's are.
        return found.get(timeout=60)

    assert run_as(backward_pass, in_a_bare_thread) is backward_pass
    assert in_a_bare_thread() is None


def test_pass_does_not_vouch_for_another_of_the_users_threads():
    with ThreadPoolExecutor(1) as other:
        assert run_as(Pass(terms=()), lambda: other.submit(running_pass).result()) is None


def test_gradient_caught_by_a_hook_is_remarked():
    def take(head, h, y):
        cut, caught = h.detach().requires_grad_(), []
        cut.register_hook(caught.append)
        head(cut, y).backward()
        return caught[0]

    assert_unchecked(mlp(), split(contrastive, take, HANDOVERS[0]), table(), "has not followed")


@pytest.mark.parametrize("normalised", [lambda w: w / w.sum(), lambda w: w.softmax(0), lambda w: w.flip(0)])
def test_weights_that_mix_records_are_refused_as_a_gradient(normalised):
    def step(model, x, y):
        F.cross_entropy(model(x), y, reduction="none").backward(normalised(x[:, 0].abs()))

    assert_stopped(mlp(), step, table(), "cannot be split by record")


def test_total_as_the_gradient_of_a_loss_is_refused():
    assert_stopped(mlp(), lambda m, x, y: F.cross_entropy(m(x), y).backward(x.mean()), table(), "adds up")


def test_input_gradient_of_a_mixing_loss_is_refused_in_adversarial_training():
    def step(model, x, y):
        (grad,) = torch.autograd.grad(model(x.requires_grad_())[:, 0], x, grad_outputs=y.double().softmax(0))
        F.cross_entropy(model(x + grad), y).backward()

    assert_stopped(mlp(), step, table(), "softmax")

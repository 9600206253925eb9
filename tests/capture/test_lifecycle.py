"""A private model over its life: clearing gradients, unfreezing layers, copying, freeing memory and detaching."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

from dpgrad import DpgradError, PrivacyEngine
from tests.oracle import assert_same, clipped_mean, one_record_grads, privatize, record_norms
from tests.steps import train
from tests.toy_models import Lambda, classify, mlp, reals, table


@pytest.mark.parametrize(
    "clear",
    [
        lambda m: m.zero_grad(),
        lambda m: m.zero_grad(set_to_none=False),
        lambda m: [p.grad.data.zero_() for p in m.parameters()],
    ],
)
def test_clearing_the_models_gradients_drops_the_batch(clear):
    model, batch = mlp(), table()
    expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
    model, optimizer, loader = privatize(model, batch)
    for _ in range(2):
        classify(model, *table(5)).backward()
        clear(model)
        classify(model, *next(iter(loader))).backward()
        optimizer.step()
        assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_gan_trains_a_private_discriminator_and_a_plain_generator():
    generator, plain, real, z = nn.Linear(2, 4).double(), mlp(), reals(6, 4), reals(6, 2)

    def critic_loss(critic, real, fake):
        return critic(real).sigmoid().mean() - critic(fake).sigmoid().mean()

    grads = one_record_grads(plain, critic_loss, [real, generator(z).detach()])
    bound = float(record_norms(grads).median())
    expected = torch.autograd.grad(plain(generator(z)).square().mean(), generator.weight)[0]
    engine = PrivacyEngine()
    critic, optimizer, loader = privatize(copy.deepcopy(plain), [real], bound, engine=engine)
    for _ in range(2):
        critic.zero_grad()
        critic(next(iter(loader))[0]).sigmoid().mean().backward()
        (-critic(generator(z).detach()).sigmoid().mean()).backward()
        optimizer.step()
        assert_same({name: p.grad for name, p in critic.named_parameters()}, clipped_mean(grads, bound))
        generator.zero_grad()
        critic(generator(z)).square().mean().backward()
        torch.testing.assert_close(generator.weight.grad, expected)
    assert not engine.ledger.broken


def test_layer_unfrozen_later_is_exact_and_one_outside_the_optimizer_gets_nothing():
    model, batch = mlp(), table()
    grads = one_record_grads(model, classify, batch)
    del grads["2.bias"]
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD([model[2].weight], 0.0)
    model, optimizer, loader = privatize(model, batch, optimizer=optimizer)
    train(model, optimizer, loader)
    assert model[0].weight.grad is None
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    train(model, optimizer, loader)
    assert model[2].bias.grad is None
    assert_same({name: p.grad for name, p in model.named_parameters() if name in grads}, clipped_mean(grads, 1.0))


@pytest.mark.filterwarnings("ignore:A draw was left before its last piece")
def test_nothing_un_noised_is_pickled_or_copied():
    model = Lambda(lstm_forward, rnn=nn.LSTM(4, 30), a=nn.Linear(30, 30)).double()
    model, optimizer, loader = privatize(model, table(), max_physical_batch_size=5)
    before = [len(pickle.dumps(each)) for each in (model, optimizer)]
    batches = iter(loader)
    train(model, optimizer, [next(batches)])
    classify(model, *next(batches)).backward()
    assert b"dpgrad" not in pickle.dumps(model)
    assert [len(pickle.dumps(each)) for each in (model, optimizer)] == before
    assert all(not vars(p) for p in model.parameters())
    file = io.BytesIO()
    torch.save(model, file)
    for duplicate in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        classify(duplicate, *table()).backward()
        assert type(duplicate.a.weight.grad) is torch.Tensor


def lstm_forward(m, x):
    return m.a(m.rnn(x[None])[0][0])


def test_forwards_without_a_backward_are_freed_and_do_not_affect_the_step():
    model, batch, seen = mlp(), table(), []
    expected = clipped_mean(one_record_grads(model, classify, batch), 1.0)
    model, optimizer, loader = privatize(model, batch)
    model[1].register_forward_hook(lambda _, __, out: seen.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        for _ in range(50):
            model(reals(7, 4))
        loss = classify(model, *next(iter(loader)))
        loss.backward()
        optimizer.step()
        assert [storage() for storage in seen] == [None] * 51
    finally:
        gc.enable()
    assert_same({name: p.grad for name, p in model.named_parameters()}, expected)


def test_traced_tensors_print_format_and_save_as_plain_ones():
    model, _, loader = privatize(mlp(), table())
    x, y = next(iter(loader))
    loss, file = classify(model, x, y), io.BytesIO()
    torch.save(x, file)
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is torch.Tensor
    assert repr(y).startswith("tensor([")
    assert f"{loss:.2f}" == f"{loss.item():.2f}"


def test_detached_model_is_ordinary_and_its_optimizer_refuses():
    engine, batch, plain = PrivacyEngine(), table(), mlp()
    model, optimizer, loader = privatize(copy.deepcopy(plain), batch, engine=engine)
    train(model, optimizer, loader)
    assert engine.detach(model) is model
    assert vars(model).keys() == vars(plain).keys()
    for each in (model, plain):
        each.zero_grad()
        classify(each, *batch).backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    with pytest.raises(DpgradError, match="not in a private model"):
        optimizer.step()
    assert engine.accountant.steps == 1


def test_detach_drops_activations_that_the_model_has_kept():
    engine, model = PrivacyEngine(), Lambda(lambda m, x: vars(m).setdefault("last", m.a(x)), a=nn.Linear(4, 3)).double()
    model, optimizer, loader = privatize(model, table(), engine=engine)
    train(model, optimizer, loader)
    assert engine.detach(model).last is None

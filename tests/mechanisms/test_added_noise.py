"""The scale and the source of the noise that a step adds."""

import pytest
import torch
from torch import nn

from dpgrad import PrivacyEngine
from tests.oracle import privatize
from tests.steps import flat
from tests.toy_models import Lambda


def noise_of(model, optimizer, loader):
    for (x,) in loader:
        (model(x) * 0).mean().backward()
        optimizer.step()
    return flat(p.grad for p in model.parameters())


@pytest.mark.parametrize(
    ("clipping", "reduction", "secure"),
    [("flat", "mean", False), ("per_layer", "sum", False), ("automatic", "mean", True)],
)
def test_noise_has_the_stated_scale(clipping, reduction, secure):
    options = {"clipping": clipping, "loss_reduction": reduction, "engine": PrivacyEngine(secure_mode=secure)}
    model = Lambda(lambda m, x: m.a(x), a=nn.Linear(300, 300), unused=(300, 300))
    noise = noise_of(*privatize(model, [torch.randn(8, 300)], 3.0, noise=0.7, **options))
    expected = 0.7 * 3.0 / (8 if reduction == "mean" else 1)
    for half in noise.chunk(2):
        assert half.std() == pytest.approx(expected, rel=0.02)
        assert abs(half.mean()) < 0.02 * expected


def test_ledger_holds_the_scale_of_the_noise_that_was_added():
    engine = PrivacyEngine()
    noise = noise_of(*privatize(nn.Linear(300, 300), [torch.randn(8, 300)], 3.0, noise=0.7, engine=engine))
    ((event, _),) = engine.ledger.events
    assert noise.std() == pytest.approx(event.sigma * 3.0 / 8, rel=0.02)


def test_noise_follows_the_given_generator_and_not_the_global_seed():
    def run(**options):
        torch.manual_seed(0)
        return noise_of(*privatize(nn.Linear(4, 4), [torch.randn(8, 4)], noise=1.0, batch_size=4, **options))

    assert not torch.equal(run(), run())
    assert torch.equal(*(run(noise_generator=torch.Generator().manual_seed(1)) for _ in range(2)))
    engine = PrivacyEngine()
    assert not torch.equal(*(run(engine=engine, noise_generator=torch.Generator().manual_seed(1)) for _ in range(2)))

"""The arguments of `make_private` and `make_private_with_epsilon`, and the engine's report."""

import math

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from dpgrad import DpgradError, PrivacyEngine
from tests.oracle import privatize
from tests.steps import train
from tests.toy_models import classify, mlp, table


@pytest.mark.parametrize("accountant", ["rdp", "pld", "gdp"])
@pytest.mark.parametrize("clipping", ["flat", "adaptive"])
def test_calibrated_run_ends_just_within_its_target_also_in_a_second_round(accountant, clipping):
    engine, model = PrivacyEngine(accountant), mlp()
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(*table(50)), 15)
    for target in (2.0, 3.0):
        model, optimizer, loader = engine.make_private_with_epsilon(
            module=model, optimizer=optimizer, data_loader=loader, target_epsilon=target, target_delta=1e-5, epochs=2,
            max_grad_norm=1.0, clipping=clipping,
        )  # fmt: skip
        for _ in range(2):
            train(model, optimizer, loader)
        assert 0.99 * target < engine.get_epsilon(1e-5) <= target
    assert engine.accountant.steps == 16


def test_report_states_what_was_run():
    engine = PrivacyEngine()
    model, optimizer, loader = privatize(mlp(), table(40), 0.75, noise=1.25, batch_size=10, engine=engine)
    train(model, optimizer, loader)
    report = engine.report(1e-3)
    assert report.to_dict()["epsilon"] == engine.get_epsilon(1e-3)
    assert all(fact in str(report) for fact in ("1.25", "0.75", "0.25", "Poisson"))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"poison_sampling": False}, TypeError, "poison_sampling"),
        ({"noise": -1}, DpgradError, "noise_multiplier"),
        ({"noise": math.nan}, DpgradError, "noise_multiplier"),
        ({"bound": 0}, DpgradError, "max_grad_norm"),
        ({"bound": math.inf}, DpgradError, "max_grad_norm"),
        ({"bound": [1, 2]}, DpgradError, "per_layer"),
        ({"bound": [1, 2], "clipping": "per_layer"}, DpgradError, "2 entries.*4 trainable"),
        ({"clipping": "ghost"}, DpgradError, "clipping"),
        ({"loss_reduction": "none"}, DpgradError, "loss_reduction"),
        ({"max_physical_batch_size": 0}, DpgradError, "max_physical_batch_size"),
        ({"batch_size": 13}, DpgradError, "only 12 records"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, DpgradError, "not in the module"),
        ({"noise_generator": 7}, DpgradError, "torch.Generator"),
    ],
)
def test_bad_argument_is_named_and_leaves_the_model_as_it_was(options, error, match):
    model = mlp()
    with pytest.raises(error, match=match):
        privatize(model, table(), **options)
    classify(model, *table()).backward()
    assert model[0].weight.grad.norm() > 0

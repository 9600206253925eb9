"""Values that a model reads out of torch are judged by running it again, which must leave the step as it was."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.loops import assert_right, assert_stopped, assert_unchecked, native_copy
from tests.toy_models import Lambda, classify, mlp, table


def step(model, x, y):
    classify(model, x, y).backward()


def centred(x):
    return x - torch.from_numpy(x.detach().numpy().mean(0))


def test_statistic_from_a_kernel_is_refused():
    assert_stopped(Lambda(lambda m, x: m.a(x - native_copy(x).mean(0)), a=mlp()), step, table(), "out of torch")


def test_result_that_is_made_from_numpy_is_remarked():
    assert_right(Lambda(lambda m, x: m.a(torch.from_numpy(x.numpy())), a=mlp()), step, table(), remark="out of torch")


def test_mixed_input_that_passes_through_numpy_is_remarked():
    model = Lambda(lambda m, x, y: classify(m.a, torch.from_numpy(x.numpy()), y), a=mlp())
    assert_unchecked(model, lambda m, x, y: m(x - x.mean(0), y).backward(), table(), "out of torch")


def test_labels_that_come_back_into_a_total_are_remarked():
    model = Lambda(lambda m, x, y: classify(m.a, x * torch.from_numpy(y.numpy()).max(), y), a=mlp())
    batch = [table(4)[0], torch.tensor([2, 2, 2, 2])]
    assert_unchecked(model, lambda m, x, y: m(x, y).backward(), batch, "then uses a value")


def test_activations_that_are_only_logged_are_unremarked():
    assert_right(Lambda(lambda m, x: (out := m.a(x), out.detach().numpy())[0] * 2, a=mlp()), step, table())


def test_model_that_cannot_be_repeated_is_remarked():
    model = Lambda(lambda m, x: m.a(x * (np.random.rand() + x.sum().item())), a=mlp())
    assert_unchecked(model, step, table(), "when it is run again")


def test_result_that_cannot_be_compared_is_remarked():
    model = Lambda(lambda m, x, y: m.a(centred(x))[y > 0], a=mlp())
    assert_unchecked(model, lambda m, x, y: (m(x, y).sum() / len(x)).backward(), table(), "cannot be compared")


def test_reads_in_a_call_without_gradients_are_remarked():
    def two_stages(model, x, y):
        with torch.no_grad():
            features = model.backbone(x)
        step(model.head, features, y)

    model = Lambda(None, backbone=Lambda(lambda m, x: centred(x)), head=mlp())
    assert_unchecked(model, two_stages, table(), "without gradients")


def keeping(term):
    def forward(m, x):
        out = m.a(x)
        out.sum().item()
        m.auxiliary = term(out).square().mean()
        return out

    return Lambda(forward, a=mlp())


def with_auxiliary(model, x, y):
    (classify(model, x, y) + model.auxiliary).backward()


def test_loss_that_a_layer_keeps_survives_the_check_and_is_judged_by_it():
    assert_right(keeping(lambda out: out), with_auxiliary, table())
    assert_stopped(keeping(centred), with_auxiliary, table(), "out of torch")


def test_tensor_that_a_hook_keeps_from_the_check_is_remarked():
    def hooked(model, x, y):
        kept = {}
        with model.a.register_forward_hook(lambda layer, given, out: kept.update(out=out)):
            loss = classify(model, x, y)
        (loss + F.cross_entropy(kept["out"], y)).backward()

    assert_unchecked(keeping(lambda out: out), hooked, table(), "a hook has kept")

"""A refusal names its true cause, and a remedy that works."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from tests.capture.lone_cases import CASES, Scale, around, cross_entropy, weight_penalty
from tests.oracle import assert_exact, privatize
from tests.toy_models import Lambda, mlp

WAY_THROUGH = "max_physical_batch_size=1"


def refusal(model, loss, batch=None):
    batch = batch or [torch.randn(5, 4, dtype=torch.float64), torch.tensor([0, 1, 2, 2, 1])]
    model, _, loader = privatize(model.double(), batch)
    with pytest.raises(dpgrad.DpgradError) as caught:
        loss(model, *next(iter(loader))).backward()
    return str(caught.value)


def cox_by_sorting(model, x, y):
    risks = model(x)[:, 0][x[:, 0].argsort(descending=True)]
    return (risks.logcumsumexp(0) - risks).mean()


def cox_by_risk_sets(model, x, y):
    risks, times = model(x)[:, 0], x[:, 0]
    return (((times[None] >= times[:, None]) * risks.exp()).sum(1).log() - risks).mean()


def simclr(model, x, y):
    views = torch.cat([model(x), model(x + 1)])
    return F.cosine_similarity(views[:, None], views[None], dim=-1).logsumexp(1).mean()


#: By the word that the refusal must have for it.
COUPLED = [
    ("Cox", cox_by_sorting),
    ("Cox", cox_by_risk_sets),
    ("contrastive", simclr),
    ("contrastive", lambda model, x, y: F.cross_entropy(model(x) @ model(x + 1).T, torch.arange(len(x)))),
    ("contrastive", lambda model, x, y: torch.cdist(model(x), model(x + 1)).mean()),
    ("contrastive", lambda model, x, y: F.pdist(model(x)).mean()),
    ("ranking", lambda model, x, y: F.softplus(model(x)[:, :1] - model(x)[:, 0]).mean()),
    ("ranking", lambda model, x, y: (model(x)[:, 0].log_softmax(0) * y).mean()),
    ("mixup", lambda model, x, y: cross_entropy(model, 0.3 * x + 0.7 * x[torch.tensor([1, 2, 3, 4, 0])], y)),
    ("VICReg", lambda model, x, y: (model(x).T @ model(x) / len(x) - torch.eye(3)).square().sum()),
    ("mixup", lambda model, x, y: cross_entropy(model, 0.3 * x + 0.7 * x.flip(0), y)),
]


@pytest.mark.parametrize(("word", "loss"), COUPLED)
def test_a_loss_that_couples_records_is_called_so_and_not_offered_the_way_through(word, loss):
    message = refusal(mlp(), loss)
    assert word in message and "really couples the records" in message and "change its meaning" in message
    assert WAY_THROUGH not in message


#: By name, a model, its loss, and words of the specific remedy.
SPECIFIC = {
    "rmse": (*CASES["root of a mean"], "RMSE"),
    "rmse as a power": (mlp, lambda model, x, y: model(x).square().mean() ** 0.5, "RMSE"),
    "batch dice": (*CASES["batch dice"], "batch Dice"),
    "masked mean": (mlp, lambda model, x, y: (model(x) * (x[:, :3] > 0)).sum() / (x[:, :3] > 0).sum(), "over a mask"),
    "clamped count": (mlp, lambda model, x, y: model(x).sum() / (x > 0).sum().clamp(min=1), "over a mask"),
    "norm": (mlp, lambda model, x, y: model(x).norm(), "Give it a `dim`"),
    "hard examples": (mlp, lambda model, x, y: model(x)[:, 0].topk(2).values.mean(), "hard-example mining"),
    "router": (*CASES["auxiliary loss"], "load-balancing"),
    "logarithm of a mean": (mlp, lambda model, x, y: cross_entropy(model, x, y).log(), "take the mean last"),
    "centring": (mlp, lambda model, x, y: cross_entropy(model, x - x.mean(0), y), "statistic of the whole batch"),
    "class weights": (*CASES["class weights"], "per_record_cross_entropy"),
    "custom operator": (*CASES["custom operator"], 'keeps_records_apart("lone_cases::centre")'),
    "raw kernel": (*CASES["raw kernel"], "keeps_records_apart"),
    "function": (lambda: around(lambda m, h: Scale.apply(h, m.w.exp()), w=(6,)), cross_entropy, "Function Scale,"),
    "penalty alone": (mlp, lambda model, x, y: weight_penalty(model), "add_penalty"),
    "gradients in the loss": (*CASES["penalty on the weights' gradients"], "meta-learning"),
    "number from the batch": (*CASES["item and a counter"], "within each record"),
}


@pytest.mark.parametrize("name", SPECIFIC)
def test_a_known_cause_gets_its_own_remedy_and_the_way_through(name):
    build, loss, words = SPECIFIC[name]
    message = refusal(build(), loss)
    assert words in message and WAY_THROUGH in message and "several times as long" in message
    assert not any(wrong in message for wrong in ("TorchScript", "graphs", "convolution", "couples"))


REMEDIES = {
    "root or norm within each record": lambda model, x, y: model(x).norm(dim=1).mean(),
    "ratio within each record": lambda model, x, y: (model(x).sum(1) / (x > 0).sum(1).clamp(min=1)).mean(),
    "choice within each record": lambda model, x, y: model(x).topk(2, dim=1).values.mean(),
    "fixed threshold": lambda model, x, y: (model(x) * (model(x) > 0.1)).mean(),
    "covariance of a record's rows": lambda model, x, y: (model(x)[:, :, None] @ model(x)[:, None]).square().mean(),
}


@pytest.mark.parametrize("name", REMEDIES)
def test_the_remedies_for_totals_are_exact(name):
    batch = [torch.randn(5, 4, dtype=torch.float64), torch.tensor([0, 1, 2, 2, 1])]
    assert_exact(mlp().double(), batch, REMEDIES[name])


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_mistake_in_the_shapes_is_not_taken_for_a_coupled_loss():
    message = refusal(mlp(), lambda model, x, y: F.mse_loss(model(x)[:, :1], y.double()))
    assert "Give them the same shape" in message and "couples" not in message
    attention = Lambda(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(4, 2))
    message = refusal(attention, lambda model, x: model(x).mean(), [torch.randn(5, 3, 4, dtype=torch.float64)])
    assert "batch_first=True" in message and "couples" not in message


def test_a_two_stage_detector_is_not_told_to_declare_its_pooling():
    roi_align = pytest.importorskip("torchvision.ops").roi_align
    boxes = torch.tensor([[0, 0, 0, 2, 2], [1, 1, 1, 3, 3], [1, 0, 0, 3, 3]], dtype=torch.float64)
    model = Lambda(lambda m, x: roi_align(m.c(x), boxes, 2), c=nn.Conv2d(1, 2, 1))
    message = refusal(model, lambda model, x: model(x).mean(), [torch.randn(2, 1, 4, 4, dtype=torch.float64)])
    assert "two-stage detector" in message and WAY_THROUGH in message and "keeps_records_apart" not in message


def test_monais_losses_get_remedies_that_are_exact():
    losses = pytest.importorskip("monai.losses")
    options = {"to_onehot_y": True, "softmax": True}
    weight = torch.tensor([0.2, 1, 3], dtype=torch.float64)
    batch = [torch.randn(4, 1, 4, 4, dtype=torch.float64), torch.randint(3, (4, 1, 4, 4))]

    def on_logits(loss):
        return lambda model, x, y: loss(model(x), y)

    def dice_and_cross_entropy(logits, labels):
        dice = losses.DiceLoss(weight=weight, **options)(logits, labels)
        return dice + dpgrad.per_record_cross_entropy(logits, labels.squeeze(1).long(), weight)

    message = refusal(nn.Conv2d(1, 3, 1), on_logits(losses.DiceCELoss(weight=weight, **options)), batch)
    assert "DiceFocalLoss(weight=w)" in message and WAY_THROUGH in message
    assert "batch=False" in refusal(nn.Conv2d(1, 3, 1), on_logits(losses.DiceLoss(batch=True, **options)), batch)
    for remedy in (dice_and_cross_entropy, losses.DiceFocalLoss(weight=weight, **options)):
        assert_exact(nn.Conv2d(1, 3, 1).double(), batch, on_logits(remedy), tolerance=1e-6)  # MONAI uses float32.

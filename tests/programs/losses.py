"""Statements from `out`, of shape [B, T, D], to the backward pass.

`$per` divides a sum by the batch's size if the program declares a mean, and `$reduce` is "mean" or "sum" likewise.
"""

from tests.programs.statement import Statement, statements

_WEIGHTS = "1.1 + fixed(D)"

#: Each gives `losses`, with one term for each record.
TERMS = statements(
    {
        "squared error": "losses = (out - 0.3).square().mean((1, 2))",
        "error against the input": "losses = F.smooth_l1_loss(out, x, reduction='none').sum((1, 2))",
        "cross-entropy": "losses = F.cross_entropy(out.mean(1), y, reduction='none')",
        "weighted cross-entropy": f"losses = F.cross_entropy(out[:, 0], y, {_WEIGHTS}, reduction='none')",
        "reduce=False": "losses = F.cross_entropy(out.mean(1), y, reduce=False)",
        "own token mean": "losses = F.cross_entropy(out.mT, t, reduction='none').sum(1) / (t >= 0).sum(1)",
        "per_record_cross_entropy": f"losses = per_record_cross_entropy(out.mT, t, {_WEIGHTS}, reduction='none')",
        "picked logit": "losses = -out.mean(1).log_softmax(1)[torch.arange(len(y)), y]",
        "own Dice": "losses = 1 - (out.sigmoid() * (x > 0)).sum((1, 2)) / (out.sigmoid() + (x > 0)).sum((1, 2))",
    }
)

OWN_WEIGHTS = statements(
    {
        "weight by input": "losses = losses * x[:, 0, 0].cos().abs()",
        "weight by class": f"losses = losses * ({_WEIGHTS})[y]",
        "mask by label": "losses = losses * (y > 0)",
        "focal weight": "losses = losses * (1.1 - (-losses.detach().abs()).exp())",
        "equal weights": "losses = losses * torch.full((len(losses),), 0.3)",
    }
)

MIXING_WEIGHTS = statements(
    {
        "weight by place": "losses = losses * (1 + torch.arange(len(losses)))",
        "weight from a table of places": "losses = losses * (1.5 + fixed(20))[: len(losses)]",
        "weight from a list of places": "losses = losses * torch.tensor([0.9**i for i in range(len(losses))])",
        "mask by place": "losses = losses * (torch.arange(len(losses)) % 2 == 0)",
        "where by place": "losses = torch.where(torch.arange(len(losses)) < 1, losses, 0)",
        "write by place": "losses = losses.clone()\nlosses[1:] *= 3",
        "running total": "losses = losses.cumsum(0)",
        "hardest by mask": "losses = losses.sort(descending=True).values * (torch.arange(len(losses)) < 1)",
        "weight by rank": "losses = losses * (1 + losses.argsort().argsort())",
        "weight by order of labels": "losses = losses[y.argsort()] * (1 + torch.arange(len(losses)))",
        "above the median": "losses = losses * (losses >= losses.median())",
        "normalised weights": "weights = 0.1 + x[:, 0, 0].abs()\nlosses = losses * weights / weights.mean()",
        "softmax weights": "losses = losses * losses.detach().softmax(0)",
        "balanced classes": "losses = losses / torch.bincount(y % 2)[y % 2]",
    },
    mixes=True,
)

#: Each gives `loss` from `losses`.
REDUCTIONS = [
    *statements(
        {
            "mean": "loss = losses.mean()",
            "sum over len": "loss = losses.sum() / len(losses)",
            "sum times 1 / len": "loss = losses.sum() * (1 / len(losses))",
            "divided, then summed": "loss = (losses / len(losses)).sum()",
            "dot with 1 / len": "loss = losses @ torch.full((len(losses),), 1 / len(losses), dtype=losses.dtype)",
            "mean of sorted terms": "loss = losses.sort().values.mean()",
            "mean in jit.script": "loss = scripted_mean(losses)",
        },
        reduces="mean",
    ),
    *statements(
        {
            "sum": "loss = losses.sum()",
            "einsum": "loss = torch.einsum('b->', losses)",
            "dot with ones": "loss = losses @ torch.ones_like(losses)",
            "sum of a selection": "loss = losses[y > 0].sum() + losses[y <= 0].sum() * 0.3",
        },
        reduces="sum",
    ),
    Statement("Python's sum over len", "loss = sum(losses) / len(losses)", reduces="mean", by_place=True),
    Statement("sum of reversed terms", "loss = losses.flip(0).sum()", reduces="sum", by_place=True),
]

MIXING_REDUCTIONS = statements(
    {
        "every other record": "loss = losses[::2].$reduce()",
        "first record alone": "loss = losses[:1].$reduce()",
        "records by index": "loss = losses[torch.arange(0, len(losses), 2)].$reduce()",
        "first record twice": "loss = torch.cat([losses, losses[:1]]).$reduce()",
        "hardest by topk": "loss = losses.topk(1).values.$reduce()",
        "hardest by argsort": "loss = losses[losses.argsort(descending=True)[:1]].$reduce()",
        "largest term": "loss = losses.max()",
        "logsumexp": "loss = losses.logsumexp(0)",
        "norm": "loss = losses.norm()",
        "mean and variance": "loss = losses.mean() + losses.var(correction=0)",
        "mean of a selection": "loss = losses[y == y[0]].mean()",
        "sum over a count": "loss = losses.sum() / (t >= 0).sum()",
        "sum over a count read with item": "loss = losses.sum() / (t >= 0).sum().item()",
        "dot with places": "loss = losses @ (1.5 + fixed(20))[: len(losses)] $per",
    },
    mixes=True,
)

#: Each gives `loss` from `out`.
LOSSES = [
    *statements(
        {
            "mean cross-entropy": "loss = F.cross_entropy(out.mean(1), y)",
            "CrossEntropyLoss": "loss = nn.CrossEntropyLoss(label_smoothing=0.1)(out[:, 0], y)",
            "full token mean": "loss = F.cross_entropy(out.reshape(-1, D), t.clamp(min=0).flatten())",
            "soft labels": "loss = F.cross_entropy(out.mean(1), x[:, 0].softmax(1))",
            "mse_loss": "loss = F.mse_loss(out, x.cos())",
            "binary cross-entropy": "loss = F.binary_cross_entropy_with_logits(out, x.sigmoid())",
            "batchmean": "loss = F.kl_div(out.log_softmax(2), x.softmax(2), reduction='batchmean')",
            "mean over records first": "loss = (out - 0.3).square().mean(0).sum()",
            "sum over numel": "loss = (out - 0.3).square().sum() / out.numel()",
            "size_average=True": "loss = F.cross_entropy(out.mean(1), y, size_average=True)",
            "mean per_record_cross_entropy": "loss = per_record_cross_entropy(out.mT, t)",
        },
        reduces="mean",
    ),
    *statements(
        {
            "summed cross-entropy": "loss = F.cross_entropy(out.mT, t, reduction='sum')",
            "summed weighted nll": f"loss = F.nll_loss(out[:, 0].log_softmax(1), y, {_WEIGHTS}, reduction='sum')",
            "summed mse_loss": "loss = F.mse_loss(out, x.cos(), reduction='sum')",
            "sum over records first": "loss = (out - 0.3).square().sum(0).mean()",
            "size_average=False": "loss = F.cross_entropy(out.mean(1), y, size_average=False)",
            "MSELoss(size_average=False)": "loss = nn.MSELoss(size_average=False)(out, x.cos())",
        },
        reduces="sum",
    ),
]

MIXING_LOSSES = statements(
    {
        "token mean": "loss = F.cross_entropy(out.mT, t)",
        "class weights": f"loss = F.cross_entropy(out.mean(1), y, {_WEIGHTS})",
        "class weights, size_average=True": f"loss = F.cross_entropy(out.mean(1), y, {_WEIGHTS}, size_average=True)",
        "token mean, reduce=True": "loss = F.nll_loss(out.log_softmax(2).mT, t, reduce=True)",
        "size_average overrides sum": "loss = F.cross_entropy(out.mT, t, size_average=True, reduction='sum')",
        "legacy arguments by position": "loss = F.cross_entropy(out.mT, t, None, True)",
        "NLLLoss(size_average=True)": f"loss = nn.NLLLoss({_WEIGHTS}, True)(out[:, 0].log_softmax(1), y)",
        "every other row": "loss = F.cross_entropy(out[::2, 0], y[::2], reduction='$reduce')",
        "contrastive": "loss = F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(out)), reduction='$reduce')",
        "pooled Dice": "loss = 1 - (out.sigmoid() * (x > 0)).sum() / (out.sigmoid() + (x > 0)).sum()",
    },
    mixes=True,
)

#: Each is the end of the model's `forward`, which then returns its own loss.
OWN_LOSSES = [
    Statement("own cross-entropy", "loss = F.cross_entropy(out.mean(1), y)", reduces="mean"),
    Statement("own token mean", "loss = F.cross_entropy(out.reshape(-1, D), t.flatten())", reduces="mean"),
    Statement("own legacy token mean", "loss = F.cross_entropy(out.mT, t, size_average=True)", reduces="mean"),
    Statement("own sum", f"loss = F.cross_entropy(out.mT, t, {_WEIGHTS}, reduction='sum')", reduces="sum"),
    Statement("own mse_loss", "loss = F.mse_loss(out, x.cos())", reduces="mean"),
    Statement(
        "own class weights",
        f"loss = nn.CrossEntropyLoss({_WEIGHTS})(out.mean(1), y)",
        reduces="mean",
        reference=f"loss = F.cross_entropy(out.mean(1), y, {_WEIGHTS}, reduction='sum')",
    ),
    Statement(
        "own class weights on tokens",
        f"loss = F.nll_loss(out.log_softmax(2).mT, t, {_WEIGHTS})",
        reduces="mean",
        reference=f"loss = F.cross_entropy(out.mT, t, {_WEIGHTS}, reduction='sum') / (t >= 0).sum()",
    ),
]

#: Each changes `loss`.
ADJUSTMENTS = statements(
    {
        "times a constant": "loss = 0.3 * loss",
        "over a constant": "loss = loss / 11",
        "plus a constant": "loss = loss + 1",
        "log the loss": "log.append(loss.item() * len(y))",
        "keep a running loss": "log.append(torch.zeros(()).add_(loss.detach()))",
    }
)
EXTRA_TERMS = statements(
    {
        "second term": "loss = loss + out.cos().mean((1, 2)).$reduce()",
        "selected records": "loss = loss + out[y > 0].cos().sum() $per",
        "selected tokens": "loss = loss + out[t > 0].cos().sum() $per",
        "empty selection": "loss = loss + out[y > 99].square().sum() $per",
        "empty selection of tokens": "loss = loss + F.cross_entropy(out[t > 99], t[t > 99], reduction='sum') $per",
    }
)
MIXING_ADJUSTMENTS = statements(
    {
        "root of the loss": "loss = (1 + loss.square()).sqrt()",
        "over itself": "loss = loss / (1 + loss.detach().abs())",
        "times the labels' mean": "loss = loss * (1 + y.double().mean())",
    },
    mixes=True,
)
MIXED_REDUCTIONS = statements(
    {"a mean and a sum": "loss = loss + out.cos().mean() + out.sin().sum()"},
    mixes=True,
)

#: Each runs the backward pass from `loss`.
BACKWARDS = statements(
    {
        "autograd.backward": "torch.autograd.backward([loss])",
        "backward(constant)": "loss.backward(torch.tensor(0.3, dtype=loss.dtype))",
        "backward twice": "loss.backward(retain_graph=True)\n(0.3 * loss).backward()",
        "backward of an alias": "loss.as_subclass(torch.Tensor).backward()",
    }
)
MIXING_BACKWARDS = statements(
    {
        "backward(1 / loss)": "loss.backward(1 / (1 + loss.detach().abs()))",
        "grad_tensors of the batch": "torch.autograd.backward([loss], [x.abs().mean()])",
    },
    mixes=True,
)

#: Each runs the backward pass from `losses` or `out`, with a gradient that does the reduction.
GRADIENTS = [
    *statements(
        {
            "backward(1 / len)": "losses.backward(torch.full_like(losses, 1 / len(losses)))",
            "backward(own weights / len)": "losses.backward(x[:, 0, 0].cos() / len(losses))",
            "hand-written mean gradient": "out.backward((out.detach() - 0.3) / len(out))",
        },
        reduces="mean",
    ),
    *statements(
        {
            "backward(ones)": "losses.backward(torch.ones(len(losses), dtype=losses.dtype))",
            "backward(own weights)": "torch.autograd.backward(losses, grad_tensors=x[:, 0, 0].cos())",
            "hand-written sum gradient": "out.backward(gradient=out.detach() - 0.3)",
        },
        reduces="sum",
    ),
]
MIXING_GRADIENTS = statements(
    {
        "backward(w / w.sum())": "weights = 0.1 + x[:, 0, 0].abs()\nlosses.backward(weights / weights.sum())",
        "backward(softmax)": "torch.autograd.backward([losses], [losses.detach().softmax(0)])",
        "backward(places)": "losses.backward((1.5 + fixed(20))[: len(losses)] $per)",
        "backward(reversed weights)": "losses.backward(x[:, 0, 0].cos().flip(0) $per)",
        "backward(centred)": "out.backward((out - out.mean(0) / 2).detach() $per)",
    },
    mixes=True,
)

#: Each cuts the graph at `out`. Its closing lines hand `gradient`, which is the head's, on to the model.
SPLITS = [
    Statement("split", "body = out\nout = cut = out.detach().requires_grad_()", closing="body.backward(gradient)"),
    Statement(
        "split by Variable",
        "body = out\nout = cut = Variable(out.data, requires_grad=True)",
        closing="torch.autograd.backward(body, gradient)",
    ),
    Statement(
        "split with a surrogate",
        "body = out\nout = cut = out.detach().clone().requires_grad_()",
        closing="(body * gradient).sum().backward()",
    ),
    Statement(
        "gradient cache",
        "with torch.no_grad():\n    out = cut = model(x, y, t)\ncut.requires_grad_()",
        closing="torch.dot(model(x, y, t).flatten(), gradient.flatten()).backward()",
    ),
]
#: Each changes `gradient` on its way.
MIXING_HANDOVERS = statements(
    {
        "normalised gradient": "gradient = gradient / (0.1 + gradient.norm())",
        "centred gradient": "gradient = gradient - gradient.mean(0) / 2",
        "gradient of the next record": "gradient = gradient.roll(1, 0)",
    },
    mixes=True,
)

"""With one record in each piece, any model and loss train exactly, and only what leaks is refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from tests.capture.lone_cases import (
    CASES,
    RawExp,
    Scale,
    around,
    cross_entropy,
    scripted,
    through_numpy,
    weighted_tokens,
    with_buffer,
)
from tests.oracle import DEVICE, assert_same, charging, clipped_mean, privatize, record_norms
from tests.toy_models import Lambda, mlp

RECORDS = 6
BATCH_SIZE = 2
#: With it, an epoch has an empty draw and one of several records.
SEED = 48
ONE = {"max_physical_batch_size": 1}
# A device's tensors have no NumPy view, and the simulated one has no sparse tensors.
ON_CPU_ONLY = ("raw kernel", "raw kernel in the loss", "sparse activations")


def dataset():
    return torch.randn(RECORDS, 4, dtype=torch.float64), torch.arange(RECORDS) % 3


def own_gradients(model, loss_of_record, records=RECORDS):
    """Return {name: [records, *shape]}. It copies no model, since a copy of TorchScript has no leaves."""
    grads = {name: [] for name, _ in model.named_parameters()}
    for record in range(records):
        model.zero_grad()
        loss_of_record(record).backward()
        for name, p in model.named_parameters():
            grads[name].append(torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone())
    return {name: torch.stack(each).cpu() for name, each in grads.items()}


def assert_exact_epoch(model, rows, loss_of_piece, collate=None, device="cpu", in_manager=False, **options):
    """Train for an epoch on `rows`, one at a time, and compare each step with the records' own clipped gradients."""
    collate = collate or torch.utils.data.default_collate
    grads = own_gradients(model, lambda record: loss_of_piece(collate([rows[record]])), len(rows))
    bound = float(record_norms(grads).median())
    sizes = []
    with charging(len(rows) // BATCH_SIZE, BATCH_SIZE / len(rows)) as engine:
        _, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(
                list(enumerate(rows)),
                BATCH_SIZE,
                collate_fn=lambda pairs: (torch.tensor([n for n, _ in pairs]), collate([row for _, row in pairs])),
            ),
            noise_multiplier=0.0,
            max_grad_norm=bound,
            noise_generator=torch.Generator().manual_seed(SEED),
            **({} if in_manager else ONE | options),
        )
        if in_manager:
            loader = dpgrad.BatchMemoryManager(data_loader=loader, optimizer=optimizer, **ONE).__enter__()
        drawn = []
        for numbers, piece in loader:
            optimizer.zero_grad()
            loss_of_piece(piece).backward()
            optimizer.step()
            drawn += numbers.tolist()
            if not optimizer.released:
                continue
            found = {name: p.grad.cpu() for name, p in model.named_parameters()}
            if drawn:
                mean = clipped_mean({name: grad[drawn] for name, grad in grads.items()}, bound)
                assert_same(found, {name: grad * len(drawn) / BATCH_SIZE for name, grad in mean.items()})
            else:
                assert not any(grad.any() for grad in found.values())
            sizes.append(len(drawn))
            drawn = []
    assert min(sizes) == 0 and max(sizes) > 1, "Choose a seed that gives an empty draw and one of several records."


def assert_case_is_exact(name, **options):
    build, loss = CASES[name]
    device = "cpu" if name in ON_CPU_ONLY else DEVICE
    model = build().double().to(device)
    rows = list(zip(*dataset(), strict=True))
    assert_exact_epoch(model, rows, lambda piece: loss(model, *[tensor.to(device) for tensor in piece]), **options)


@pytest.mark.parametrize("name", CASES)
def test_any_model_and_loss_are_exact_on_draws(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its recurrences have no second derivative.
    assert_case_is_exact(name)


@pytest.mark.parametrize("name", ["scripted layer", "function with a parameter", "auxiliary loss"])
def test_the_memory_manager_gives_the_same(name):
    assert_case_is_exact(name, in_manager=True)


def test_a_checkpoint_around_the_model_takes_an_empty_draw_in_batches_too():
    assert_case_is_exact("checkpoint around the model and the loss", max_physical_batch_size=None)


@pytest.mark.parametrize(
    "name", ["scripted root", "batch statistics", "auxiliary loss", "batch dice", "weight penalty"]
)
def test_one_more_record_moves_the_sum_by_at_most_the_bound(name):
    build, loss = CASES[name]
    model, (x, y) = build().double(), dataset()
    x[-1] *= 3
    sums = []
    for size in (RECORDS - 1, RECORDS):
        _, optimizer, loader = privatize(model, [x[:size], y[:size]], 0.01, loss_reduction="sum", **ONE)
        for piece in loader:
            optimizer.zero_grad()
            loss(model, *piece).backward()
            optimizer.step()
        sums.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert float((sums[1] - sums[0]).norm()) == pytest.approx(0.01)


def tokenize(texts):
    """Return each text's letters in windows of two, so that a record has several rows."""
    return torch.tensor([ord(letter) % 7 for text in texts for letter in text], dtype=torch.long).view(-1, 2)


TEXTS = ["ab", "cdef", "gh", "ijklmn", "op", "qrst"]


def text_model():
    return nn.Sequential(nn.Embedding(7, 3), nn.Flatten(), nn.Linear(6, 3)).double()


def test_a_penalty_before_the_forward_pass_finds_its_record_among_fetched_ones():
    with charging(3, 1 / 3) as engine:
        generator = torch.Generator().manual_seed(SEED)
        model, optimizer, loader = privatize(
            mlp(), dataset(), batch_size=BATCH_SIZE, engine=engine, noise_generator=generator, **ONE
        )
        for piece in list(loader):
            optimizer.zero_grad()
            CASES["weight penalty in an earlier pass"][1](model, *piece).backward()
            optimizer.step()


def test_a_tokenizer_in_the_loop_is_exact():
    model = text_model()
    assert_exact_epoch(model, [text[:2] for text in TEXTS], lambda texts: model(tokenize(texts)).square().mean())


def test_a_tokenizer_in_the_loop_is_exact_beside_labels():
    model = text_model()
    rows = [(text[:2], number % 3) for number, text in enumerate(TEXTS)]
    assert_exact_epoch(model, rows, lambda piece: F.cross_entropy(model(tokenize(piece[0])), piece[1]))


def test_a_tokenizer_in_the_model_need_not_take_an_empty_list():
    model = Lambda(lambda m, texts: m.net(tokenize([texts[0], *texts[1:]])), net=text_model())
    assert_exact_epoch(model, TEXTS, lambda texts: model(list(texts)).square().mean())


@pytest.mark.parametrize("piece_size", [1, 2])
def test_class_weights_in_a_model_count_as_they_do_in_a_batch(piece_size):
    model, (x, y) = Lambda(lambda m, x, y: weighted_tokens(m.net, x, y), net=mlp()).double(), dataset()
    steps = []
    for size in (None, piece_size):
        _, optimizer, loader = privatize(model, [x, y], 1e3, max_physical_batch_size=size)
        for piece in loader:
            optimizer.zero_grad()
            model(*piece).backward()
            optimizer.step()
        steps.append({name: p.grad.clone() for name, p in model.named_parameters()})
    assert_same(*steps)


def two_stages(m, images, targets):
    """As a two-stage detector: it takes lists, samples proposals by their values, and divides by their total."""
    assert len(images) == len(targets) > 0
    scores = torch.cat([m.propose(image.flatten(1).T)[:, 0] for image in images])
    counts = [image[0].numel() for image in images]
    kept = [part.topk(int(target["count"])).values for part, target in zip(scores.split(counts), targets, strict=True)]
    return {"proposals": scores.square().mean(), "boxes": m.refine(torch.cat(kept)[:, None]).square().mean()}


def test_a_detector_is_exact_on_lists():
    model = Lambda(two_stages, propose=nn.Linear(3, 1), refine=nn.Linear(1, 4)).double()
    rows = [(torch.randn(3, 2, 2 + n).double(), {"count": torch.tensor(1 + n % 3)}) for n in range(RECORDS)]

    def loss(piece):
        images, targets = piece
        return sum(model(list(images), [dict(target) for target in targets]).values())

    assert_exact_epoch(model, rows, loss, collate=lambda rows: tuple(zip(*rows, strict=True)))


def test_monais_weighted_dice_and_cross_entropy_is_exact():
    losses = pytest.importorskip("monai.losses")
    loss = losses.DiceCELoss(to_onehot_y=True, softmax=True, weight=torch.tensor([0.2, 1, 3]).double())
    model = nn.Conv2d(1, 3, 1).double()
    rows = [(torch.randn(1, 4, 4).double(), torch.randint(3, (1, 4, 4))) for _ in range(RECORDS)]
    assert_exact_epoch(model, rows, lambda piece: loss(model(piece[0]), piece[1]))


# --- What stays refused ---


def train(model, loss=cross_entropy, **options):
    _, optimizer, loader = privatize(model.double(), dataset(), **(options or ONE))
    for piece in loader:
        optimizer.zero_grad()
        loss(model, *piece).backward()
        optimizer.step()


class Averaging(nn.Module):
    def __init__(self, in_place: bool):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("kept", torch.zeros(6))

    def forward(self, h):
        if self.in_place:
            self.kept.add_(h.detach().mean(0))
        else:
            self.kept = h.detach().mean(0)
        return h


@torch.library.custom_op("lone_records::note", mutates_args=())
def note_unannounced(x: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    kept.numpy()[:] = x.numpy()[0]
    return x.clone()


def writing(write, size=6):
    def middle(m, h):
        write(m, h.detach())
        return h

    return with_buffer(around(middle), "kept", torch.zeros(size))


def initialise_once(m, h):
    if not getattr(m, "is_ready", False):
        m.a.bias.data.fill_(h.mean().item())
        m.is_ready = True


def noting_gradients(m, h):
    def note(grad):
        m.kept.add_(grad[0].abs())

    h.register_hook(note)
    return h


WRITES = {
    "in the backward pass": lambda: with_buffer(around(noting_gradients), "kept", torch.zeros(6)),
    "in place": lambda: around(lambda m, h: m.s(h), s=Averaging(True)),
    "in place in TorchScript": lambda: around(lambda m, h: m.s(h), s=scripted(Averaging(True))),
    "by assignment in TorchScript": lambda: scripted(nn.Sequential(nn.Linear(4, 6), Averaging(False))),
    "through item": lambda: writing(lambda m, h: m.kept.mul_(0.9).add_(h.mean().item())),
    "through NumPy": lambda: writing(lambda m, h: m.kept.copy_(torch.from_numpy(h.numpy()[0] * 2))),
    "into NumPy's view": lambda: writing(lambda m, h: np.copyto(m.kept.numpy(), h.numpy()[0])),
    "by assignment from a list": lambda: writing(lambda m, h: setattr(m, "kept", torch.tensor(h[0].tolist()))),
    "by a branch": lambda: writing(lambda m, h: m.kept.add_(1 if h.sum() > -3 else 2)),
    "by an index": lambda: writing(lambda m, h: m.kept[h.argmax().item()].add_(1)),
    "by a kernel": lambda: writing(lambda m, h: note_unannounced(h, m.kept)),
    "into a large buffer": lambda: writing(lambda m, h: m.kept.data.fill_(h.sum().item()), size=300_000),
    "into a parameter, once": lambda: writing(initialise_once),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_of_the_record_into_saved_state_is_refused_and_undone(name):
    model = WRITES[name]().double()
    before = {key: value.clone() for key, value in model.state_dict().items() if value.numel() < 100}
    with pytest.raises(dpgrad.DpgradError, match="would be saved without noise"):
        train(model)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in before.items())


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")  # The draw is left unfinished.
def test_a_write_cannot_hide_behind_a_counter_in_the_same_tensor():
    def count_and_note(m, h):
        m.kept[0] += 1
        if m.kept[0] % 3 == 0:
            m.kept[1] = h.mean().item()

    with pytest.raises(dpgrad.DpgradError, match="would be saved without noise"):
        train(writing(count_and_note))


def test_the_runs_that_test_a_change_leave_the_features_that_hooks_and_lists_keep():
    def counting_and_logging(m, h):
        m.calls += 1
        m.log.append(h.sum().item())
        return h

    model, features = with_buffer(around(counting_and_logging), "calls", torch.tensor(0)).double(), {}
    model.log = []
    model.a.register_forward_hook(lambda layer, inputs, out: features.update(a=out))
    rows = list(zip(*dataset(), strict=True))
    assert_exact_epoch(model, rows, lambda piece: cross_entropy(model, *piece) + features["a"].square().mean())
    assert len(model.log) == model.calls


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: around(lambda m, h: m.s(h), s=scripted(layer))])
def test_running_statistics_are_refused(wrap):
    layer = nn.Sequential(nn.Unflatten(1, (2, -1)), nn.BatchNorm1d(2), nn.Flatten())
    with pytest.raises(dpgrad.DpgradError, match="would be saved without noise"):
        train(wrap(layer))


def test_spectral_norm_beside_a_read_number_is_not_taken_for_a_write_of_the_record():
    def build():
        torch.manual_seed(1)
        return around(lambda m, h: m.c(h) * h.norm().item(), c=nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)))

    model, plain = build(), build().double()
    train(model)
    for _ in range(RECORDS):
        plain(torch.ones(1, 4).double())
    for found, expected in zip(model.buffers(), plain.buffers(), strict=True):
        torch.testing.assert_close(found, expected)  # The runs that test the change have left no trace.


def test_state_that_the_loop_sets_from_an_array_of_the_record_is_reported():
    def loss(model, x, y):
        model.kept.copy_(torch.from_numpy(x.numpy().mean(0)))
        return cross_entropy(model, x, y)

    with pytest.warns(dpgrad.PrivacyWarning, match="'kept' has been given a value"):
        train(with_buffer(mlp(), "kept", torch.zeros(4)), loss)


def test_an_interrupted_backward_pass_leaves_no_gradient():
    def interrupt(grad):
        raise KeyboardInterrupt

    model = around(lambda m, h: (h.register_hook(interrupt), h)[1])
    with pytest.raises(KeyboardInterrupt):
        train(model)
    assert all(p.grad is None for p in model.parameters())


def remembering(combine):
    def middle(m, h):
        earlier, m.memory = getattr(m, "memory", None), combine(h).detach()
        return h if earlier is None else h + earlier

    return around(middle)


def with_queue():
    queue = torch.zeros(RECORDS, 3, dtype=torch.float64)
    places = iter(range(RECORDS))

    def loss(model, x, y):
        out = model(x)
        similarity = (out @ queue.clone().T).logsumexp(1).mean()
        queue[next(places)] = out.detach()[0]
        return similarity

    return loss


CARRIED = {
    "hidden state": lambda: (remembering(lambda h: h), cross_entropy),
    "hidden state through NumPy": lambda: (remembering(lambda h: through_numpy(torch.ones_like(h)) * h), cross_entropy),
    "array of the last record": lambda: (remembering(lambda h: torch.tensor(h.detach().numpy())), cross_entropy),
    "queue": lambda: (mlp(), with_queue()),
}


@pytest.mark.parametrize("name", CARRIED)
def test_a_value_of_an_earlier_record_is_refused(name):
    with pytest.raises(dpgrad.DpgradError, match="kept from another record or batch") as caught:
        train(*CARRIED[name]())
    assert "max_physical_batch_size" not in str(caught.value)


def running_scale(m, h):
    m.scale = 0.9 * getattr(m, "scale", 1.0) + 0.1 * h.abs().sum().item()
    return h / m.scale


def queue_of_arrays(m, h):
    vars(m).setdefault("queue", []).append(h.detach().numpy())
    return h - float(np.mean(m.queue))


@pytest.mark.parametrize(("middle", "name"), [(running_scale, "scale"), (queue_of_arrays, "queue")])
def test_a_value_that_the_model_keeps_in_python_for_the_next_record_is_reported(middle, name):
    with pytest.warns(dpgrad.PrivacyWarning, match=f"keeps them for its next call, probably in '{name}'"):
        train(around(middle))


def replaying(beside_record):
    seen = []

    def loss(model, x, y):
        own = cross_entropy(model, x, y) if beside_record else 0
        seen.extend(x.numpy())
        return own + model(torch.tensor(np.array(seen))).square().mean()

    return loss


UNDRAWN = torch.linspace(-1, 2, 20, dtype=torch.float64).view(5, 4).sin()
#: By name, a function that builds a loss, and words of its remark.
OTHER_RECORDS = {
    "replayed arrays": (lambda: replaying(False), "several rows"),
    "replayed arrays beside the record": (lambda: replaying(True), "several rows"),
    "undrawn rows after a log": (lambda: lambda model, x, y: (y.tolist(), model(UNDRAWN).sum())[1], "several rows"),
    "undrawn rows after a call": (lambda: lambda model, x, y: (model(x), model(UNDRAWN).sum())[1], "size alone"),
}


@pytest.mark.parametrize("name", OTHER_RECORDS)
def test_rows_that_may_be_other_records_do_not_pass_for_the_drawn_one(name):
    build, words = OTHER_RECORDS[name]
    with pytest.warns(dpgrad.PrivacyWarning, match=words):
        train(mlp(), build())


def test_the_datasets_own_rows_do_not_pass_for_public_ones():
    x, y = dataset()

    def train_beside(rows):
        model, optimizer, loader = privatize(mlp(), [x, y], **ONE)
        for piece in loader:
            model(x)  # An evaluation is harmless.
            optimizer.zero_grad()
            (cross_entropy(model, *piece) + model(rows).sum()).backward()
            optimizer.step()

    train_beside(UNDRAWN)
    with pytest.warns(dpgrad.PrivacyWarning, match="rows of the private dataset"):
        train_beside(x[:1])
    with pytest.raises(dpgrad.DpgradError, match="another record or batch"):
        train_beside(x)


def test_a_hidden_state_is_refused_behind_a_tokenizer():
    model = nn.Sequential(text_model(), nn.Linear(3, 4), remembering(lambda h: h)).double()
    _, optimizer, loader = dpgrad.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(["ab", "cd"], 2),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        **ONE,
    )
    with pytest.raises(dpgrad.DpgradError, match="kept from another record"):
        for texts in loader:
            model(tokenize(texts)).sum().backward()
            optimizer.step()


@pytest.mark.filterwarnings("ignore::dpgrad.PrivacyWarning")  # The draw is left unfinished.
@pytest.mark.parametrize("loss", [torch.Tensor.sum, lambda out: RawExp.apply(out).sum()], ids=["tagged", "untagged"])
@pytest.mark.parametrize("way", ["two passes", "one sum", "two roots"])
def test_gradients_of_two_pieces_in_one_step_are_refused(way, loss):
    model, _, loader = privatize(mlp(), dataset(), **ONE)
    pieces = iter(loader)
    losses = [loss(model(next(pieces)[0])) for _ in range(2)]
    with pytest.raises(dpgrad.DpgradError, match=r"another record|different batches"):
        if way == "two passes":
            for each in losses:
                each.backward()
        else:
            torch.autograd.backward(sum(losses) if way == "one sum" else losses)


@pytest.mark.parametrize(("shift", "charged_noise"), [(0, 1.0), (1, 0.5)], ids=["clipped each", "clipped together"])
def test_training_on_other_rows_than_the_drawn_record_earns_no_amplification(shift, charged_noise):
    engine, (x, y) = dpgrad.PrivacyEngine(accountant="rdp"), dataset()
    model, optimizer, loader = privatize(mlp(), [x, y], noise=1.0, batch_size=3, engine=engine, **ONE)
    with pytest.warns(dpgrad.PrivacyWarning):
        for _ in loader:
            cross_entropy(model, x + shift, y).backward()  # Only the dataset's very rows are recognised.
            optimizer.step()
            break
    assert [row[:2] for row in engine.accountant.history] == [(charged_noise, 1.0)]


@pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")
def test_verify_step_runs_one_record_at_a_time_too():
    model, _, loader = privatize(scripted(mlp()), dataset(), batch_size=BATCH_SIZE, **ONE)
    result = dpgrad.verify_step(model, loader, lambda model, piece: cross_entropy(model, *piece).sqrt().backward())
    assert result.multiple <= 1 + 1e-6

    earlier = [0.0]

    def step_on_the_last_record_too(model, piece):
        x, y = piece
        shift, earlier[0] = earlier[0], x.sum().item()
        cross_entropy(model, x + shift, y).backward()

    with pytest.raises(dpgrad.DpgradError, match="moves the clipped sum"):
        dpgrad.verify_step(model, loader, step_on_the_last_record_too)


def test_an_ordinary_update_from_autograd_grad_is_refused():
    model, _, loader = privatize(mlp(), dataset(), **ONE)
    (grad,) = torch.autograd.grad(cross_entropy(model, *next(iter(loader))), model[0].bias)
    with torch.no_grad(), pytest.raises(dpgrad.DpgradError, match="would be saved without noise"):
        model[0].bias.sub_(grad)


def test_a_weight_outside_the_model_is_reported():
    head = nn.Linear(3, 3).double()
    with pytest.warns(dpgrad.PrivacyWarning, match="outside the private model"):
        train(mlp(), lambda model, x, y: F.cross_entropy(head(model(x)), y))
        torch.optim.SGD(head.parameters(), lr=0.1).step()


def test_a_record_that_only_happens_to_be_alone_is_treated_as_in_a_batch():
    model = around(lambda m, h: Scale.apply(h, m.w), w=(6,)).double()
    _, _, loader = privatize(model, [tensor[:1] for tensor in dataset()])
    with pytest.raises(dpgrad.DpgradError, match=r"cannot be attributed to records.*max_physical_batch_size=1"):
        cross_entropy(model, *next(iter(loader))).backward()


@pytest.mark.parametrize("example", [None, torch.zeros(2, 4).double()], ids=["scripted", "traced"])
def test_torchscript_in_batches_is_refused_with_the_way_through(example):
    model = scripted(mlp(), example)
    (problem,) = dpgrad.ModuleValidator.validate(model)
    assert "TorchScript" in str(problem) and "max_physical_batch_size=1" in str(problem)
    for refused in (lambda: privatize(model, dataset()), lambda: dpgrad.GradSampleModule(model)):
        with pytest.raises(dpgrad.DpgradError, match=r"TorchScript.*max_physical_batch_size=1"):
            refused()
    with pytest.raises(dpgrad.DpgradError, match=r"s\.0\.weight|s\.2\.(weight|bias).* inside TorchScript.*size=1"):
        train(Lambda(lambda m, x: m.s(x), s=model), batch_size=RECORDS)


def test_a_scripted_model_is_an_ordinary_one_after_detach():
    engine, (x, y) = dpgrad.PrivacyEngine(), dataset()
    model, _, _ = privatize(scripted(mlp()), [x, y], engine=engine, **ONE)
    engine.detach(model)
    cross_entropy(model, x, y).backward()
    assert all(type(p.grad) is torch.Tensor and p.grad.any() for p in model.parameters())

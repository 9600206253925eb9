"""Mixtures of experts that sort the batch's tokens by expert, and run all experts as one grouped product."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from tests.loops import train
from tests.oracle import (
    DEVICE,
    assert_exact,
    assert_exact_on_draws,
    assert_same,
    charging,
    clipped_mean,
    one_record_grads,
    private_grads,
    privatize,
    record_norms,
    squared_error,
)
from tests.routes import watching

EXPERTS, WIDTH, TOKENS = 4, 8, 6


class Mixture(nn.Module):
    """A router, and `experts(self, tokens, keys, gates)`, whose last two arguments are [tokens, `top`]."""

    def __init__(self, experts, top=2):
        super().__init__()
        self.experts, self.top = experts, top
        self.first = nn.Linear(WIDTH, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 2)
        self.bias = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, x):
        tokens = self.first(x).flatten(0, 1)
        gates, keys = self.router(tokens).softmax(1).topk(self.top)
        return self.experts(self, tokens, keys, gates).view(x.shape)


def by_bincount(keys):
    return torch.bincount(keys, minlength=EXPERTS).cumsum(0)


def grouped(model, rows, keys, offsets=by_bincount, weight=lambda model: model.weight):
    return F.grouped_mm(rows, weight(model), offs=offsets(keys).int()).tanh()


def sorting(**options):
    """Return experts that undo their sort with a second one. `options` are those of `grouped`."""

    def experts(model, tokens, keys, gates):
        sorted_keys, order = keys.flatten().sort()
        rows = grouped(model, tokens[order // model.top], sorted_keys, **options) + model.bias[sorted_keys]
        return (rows[order.argsort()].view(-1, model.top, WIDTH) * gates[..., None]).sum(1)

    return experts


def added_back(model, tokens, keys, gates):
    order = keys.flatten().argsort(stable=True)
    places = torch.arange(len(tokens)).repeat_interleave(model.top)[order]
    rows = grouped(model, tokens.index_select(0, places), keys.flatten()) * gates.flatten()[order, None]
    return torch.zeros_like(tokens).index_add_(0, places, rows)


def scattered_back(model, tokens, keys, gates):
    order = keys.flatten().argsort(stable=True)
    places = (order // model.top)[:, None].expand(-1, WIDTH)
    rows = grouped(model, tokens.gather(0, places), keys.flatten()) * gates.flatten()[order, None]
    return torch.zeros_like(tokens).scatter_add(0, places, rows)


def choices_first(model, tokens, keys, gates):
    sorted_keys, order = keys.T.flatten().sort()
    rows = grouped(model, tokens[order % len(tokens)], sorted_keys)
    return (rows[order.argsort()].view(model.top, -1, WIDTH) * gates.T[..., None]).sum(0)


def assigned_back(model, tokens, keys, gates):
    sorted_keys, order = keys.flatten().sort()
    rows = grouped(model, tokens.repeat_interleave(model.top, 0)[order], sorted_keys)
    unsorted = torch.empty_like(rows)
    unsorted[order] = rows
    return (unsorted.view(-1, model.top, WIDTH) * gates[..., None]).sum(1)


def on_some_tokens(model, tokens, keys, gates):
    is_routed = tokens[:, 0] > tokens[:, 1]
    sorted_keys, order = keys[is_routed, 0].sort()
    rows = grouped(model, tokens[is_routed][order], sorted_keys)
    out = tokens.clone()
    out[is_routed] = torch.empty_like(rows).index_copy_(0, order, rows) * gates[is_routed, :1]
    return out


def looping(sizes=lambda keys: torch.bincount(keys, minlength=EXPERTS).tolist(), capacity=None):
    """Return experts that split the sorted rows into pieces of `sizes`, and take one piece at a time."""

    def experts(model, tokens, keys, gates):
        order = keys.flatten().argsort(stable=True)
        pieces = tokens[order // model.top].split(sizes(keys.flatten()))
        results = []
        for expert, piece in enumerate(pieces):
            served = (piece[:capacity] @ model.weight[expert]).tanh()
            results.append(F.pad(served, (0, 0, 0, len(piece) - len(served))))
        rows = torch.cat(results)
        return torch.zeros_like(tokens).index_add(0, order // model.top, rows * gates.flatten()[order, None])

    return experts


def twice(model, tokens, keys, gates):
    return sorting()(model, sorting()(model, tokens, keys, gates), (keys + 1) % EXPERTS, gates)


def checkpointed(reentrant):
    return lambda model, *args: checkpoint(sorting(), model, *args, use_reentrant=reentrant)


STYLES = {
    "sorted twice": sorting(),
    "histc": sorting(offsets=lambda keys: keys.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0)),
    "one-hot counts": sorting(offsets=lambda keys: F.one_hot(keys, EXPERTS).sum(0).cumsum(0)),
    "searchsorted": sorting(offsets=lambda keys: torch.searchsorted(keys, torch.arange(EXPERTS), right=True)),
    "transposed": sorting(weight=lambda model: model.weight.transpose(-2, -1)),
    "permuted copy": sorting(weight=lambda model: model.weight.double().float().permute(0, 2, 1)),
    "computed weight": sorting(weight=lambda model: model.weight * model.bias[:, None].sigmoid()),
    "frozen weight": sorting(weight=lambda model: model.weight.detach()),
    "index_add": added_back,
    "gather and scatter": scattered_back,
    "choices first": choices_first,
    "assignment": assigned_back,
    "some tokens": on_some_tokens,
    "used twice": twice,
    "split by counts": looping(),
    "one expert gets all": lambda model, tokens, keys, gates: sorting()(model, tokens, keys * 0 + 1, gates),
    "checkpoint": checkpointed(reentrant=False),
    "reentrant checkpoint": checkpointed(reentrant=True),
}


def mixture(experts, **options):
    torch.manual_seed(0)
    return Mixture(experts, **options)


def records(count):
    return [torch.randn(count, TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))]


def assert_exact_with(model, batch, loss, **options):
    """As `assert_exact`, for options under which a step may take several pieces."""
    grads = one_record_grads(model, loss, batch)
    bound = float(record_norms(grads).median())
    found, remarks = train(model, lambda model, *given: loss(model, *given).backward(), batch, bound, **options)
    assert remarks == []
    assert_same(found, clipped_mean(grads, bound))


@pytest.mark.parametrize("style", STYLES)
def test_poisson_draws_match_one_record_autograd(style):
    assert_exact_on_draws(mixture(STYLES[style]), records(8))


@pytest.mark.parametrize("top", [1, 2, EXPERTS])
@pytest.mark.parametrize("count", [1, 2, EXPERTS, TOKENS])
def test_any_number_of_records_and_of_choices_is_exact(count, top):
    assert_exact(mixture(sorting(), top=top), records(count))


@pytest.mark.parametrize("keys", [[0, 1, 2], [0, 0, 3], [2, 2, 2], [3, 0, 3]], ids=str)
@pytest.mark.parametrize("last_tokens", [0, 1], ids=["whole records", "cut inside records"])
def test_a_split_by_counts_is_exact_even_if_the_records_are_sorted_already(keys, last_tokens):
    def take_keys_from_input(model, args):
        model.keys = args[0][:, :, 0].reshape(-1, 1).long()

    (x,) = records(3)
    x[:, :, 0] = torch.tensor(keys)[:, None]
    x[-1, TOKENS - last_tokens :, 0] = EXPERTS - 1
    model = mixture(lambda model, tokens, keys, gates: looping()(model, tokens, model.keys, gates), top=1)
    model.register_forward_pre_hook(take_keys_from_input)
    assert_exact(model, [x])


@pytest.mark.parametrize("options", [{"max_physical_batch_size": 2}, {"pad_to_multiple_of": 4}], ids=str)
def test_pieces_and_padding_are_exact(options):
    assert_exact_with(mixture(sorting()), records(5), squared_error, **options)


def test_small_draws_are_exact_even_if_empty():
    model, dataset = mixture(sorting()), records(8)
    grads = one_record_grads(model, squared_error, dataset)
    bound = float(record_norms(grads).median())
    sizes = []
    with charging(8, 1 / 8) as engine:
        generator = torch.Generator().manual_seed(0)
        model, optimizer, loader = privatize(
            model.to(DEVICE), [*dataset, torch.arange(8)], bound, batch_size=1, engine=engine, noise_generator=generator
        )
        for x, numbers in loader:
            optimizer.zero_grad()
            squared_error(model, x.to(DEVICE)).backward()
            optimizer.step()
            found = {name: p.grad.cpu() for name, p in model.named_parameters()}
            sizes.append(len(x))
            if len(x):
                mean = clipped_mean({name: grad[numbers.tolist()] for name, grad in grads.items()}, bound)
                assert_same(found, {name: grad * len(x) for name, grad in mean.items()})
            else:
                assert not any(grad.any() for grad in found.values())
    assert {0, 1, 2} <= set(sizes)


def test_one_more_record_moves_the_sum_by_at_most_the_bound():
    (x,), bound = records(5), 1e-3
    x[0] *= 100
    sums = []
    for batch in (x, x[1:]):
        grads = private_grads(mixture(sorting()), squared_error, [batch], bound, device=DEVICE)
        sums.append(torch.cat([grad.flatten() for grad in grads.values()]) * len(batch))
    assert 0.99 * bound < (sums[0] - sums[1]).norm() <= bound * (1 + 1e-5)


@pytest.mark.parametrize("style", ["sorted twice", "transposed", "permuted copy", "used twice"])
def test_a_stored_weights_gradients_are_not_made_dense_for_each_record(style):
    with watching() as routes:
        model, optimizer, loader = privatize(mixture(STYLES[style]), records(3))
        for (x,) in loader:
            squared_error(model, x).backward()
            optimizer.step()
    assert routes.forms[model.weight] == "ExpertGrads"
    assert not routes.taken[model.weight] & {"derived", "fallback"}


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bf16 weights"])
def test_half_precision_is_as_close_as_its_rounding(weights):
    """The keys are fixed by the input, since rounding could otherwise send a token to another expert."""

    def experts(model, tokens, keys, gates):
        in_bf16 = sorting(weight=lambda model: model.weight.bfloat16().mT)
        return in_bf16(model, tokens, model.keys, gates)

    def loss(model, x):
        model.keys = x.flatten(0, 1)[:, :EXPERTS].topk(2).indices
        with torch.autocast(x.device.type, torch.bfloat16, enabled=weights is torch.float32):
            return squared_error(model, x.to(weights))

    model, batch = mixture(experts).to(weights), records(4)
    grads = {name: grad.float() for name, grad in one_record_grads(model, loss, batch).items()}
    bound = float(record_norms(grads).median())
    found = private_grads(model, loss, batch, bound, device=DEVICE)
    tolerance = 4 * torch.finfo(torch.bfloat16).eps
    assert_same({name: grad.float() for name, grad in found.items()}, clipped_mean(grads, bound), tolerance)


def with_capacity(model, tokens, keys, gates):
    flat = keys.flatten()
    rank_in_queue = F.one_hot(flat, EXPERTS).cumsum(0).gather(1, flat[:, None]).view_as(keys)
    return sorting()(model, tokens, keys, gates * (rank_in_queue <= len(flat) // EXPERTS))


def with_auxiliary_loss(model, tokens, keys, gates):
    load = torch.bincount(keys.flatten(), minlength=EXPERTS) / keys.numel()
    return sorting()(model, tokens, keys, gates) + (load * model.router(tokens).softmax(1).mean(0)).sum()


def balanced(model, tokens, keys, gates):
    scores = model.router(tokens)
    return sorting()(model, tokens, (scores - scores.mean(0)).topk(model.top).indices, gates)


def not_sorted(model, tokens, keys, gates):
    return grouped(model, tokens, keys[:, 0].sort().values)


def left_sorted(model, tokens, keys, gates):
    sorted_keys, order = keys[:, 0].sort()
    return grouped(model, tokens[order], sorted_keys) + tokens


def equal_shares(keys):
    return (by_bincount(keys)[-1] * torch.arange(1, EXPERTS + 1)) // EXPERTS


def cut_to_capacity(keys):
    return torch.bincount(keys, minlength=EXPERTS).clamp(max=len(keys) // EXPERTS).cumsum(0)


MIXING = {
    "a capacity": with_capacity,
    "counts cut to a capacity": sorting(offsets=cut_to_capacity),
    "equal shares of the sorted rows": sorting(offsets=equal_shares),
    "offsets that are constant": sorting(offsets=lambda keys: torch.arange(1, EXPERTS + 1) * len(keys) // EXPERTS),
    "a split into equal shares": looping(lambda keys: [len(keys) // EXPERTS] * EXPERTS),
    "a split that skips idle experts": lambda model, tokens, keys, gates: looping(
        lambda keys: keys.unique(return_counts=True)[1].tolist()
    )(model, tokens, keys.clamp(min=1), gates),
    "pieces cut to a capacity": looping(capacity=4),
    "keys from the batch's mean": balanced,
    "an auxiliary loss": with_auxiliary_loss,
    "rows that were not sorted": not_sorted,
    "rows that stay sorted": left_sorted,
}


@pytest.mark.parametrize("name", MIXING)
def test_experts_that_mix_records_are_refused_with_the_way_through(name):
    with pytest.raises(dpgrad.DpgradError, match="max_physical_batch_size=1"):
        private_grads(mixture(MIXING[name]), squared_error, records(4), 1.0)


@pytest.mark.parametrize("experts", [sorting(), looping()], ids=["grouped", "split"])
def test_keys_that_depend_on_a_records_place_are_reported(experts):
    def by_place(model, tokens, keys, gates):
        return experts(model, tokens, (keys + torch.arange(len(keys))[:, None] // TOKENS) % EXPERTS, gates)

    with pytest.warns(dpgrad.PrivacyWarning, match="place or rank"):
        private_grads(mixture(by_place), squared_error, records(4), 1.0)


def plus_first_entry(model, tokens, keys, gates):
    """Shift the keys by an integer of the first record, as transformers' sparse attention shifts its indices."""
    signs = (tokens.view(-1, TOKENS, WIDTH)[:, :, 0] > 0).long()
    counts = F.pad(signs.cumsum(1), (1, 0), value=1)
    return sorting()(model, tokens, (keys + counts[0, model.entry]) % EXPERTS, gates)


def test_an_integer_of_the_first_record_may_serve_for_all_only_if_all_have_it():
    model = mixture(plus_first_entry)
    model.entry = 0
    assert_exact_on_draws(model, records(8))
    model.entry = TOKENS
    with pytest.raises(dpgrad.DpgradError, match="cannot be split by record"):
        private_grads(model, squared_error, records(8), 1.0)


def test_integers_of_the_first_record_cannot_serve_as_a_table_by_place():
    def by_place(model, tokens, keys, gates):
        by_record = tokens.view(-1, TOKENS, WIDTH)
        positions = by_record[:, :, 0].isfinite().cumsum(1)
        return by_record * positions[0, : len(by_record), None, None]

    with pytest.raises(dpgrad.DpgradError, match="cannot be split by record"):
        private_grads(mixture(by_place), squared_error, records(4), 1.0)


def test_verify_step_finds_an_order_from_the_whole_batch_that_changes_what_a_records_rows_meet():
    def reordered_within_records(model, tokens, keys, gates):
        order = (tokens[:, 0] - tokens[:, 0].mean()).abs().argsort()
        return tokens + tokens[order[(order // TOKENS).argsort(stable=True)]]

    loader = DataLoader(TensorDataset(*records(8)), batch_size=4)
    with pytest.raises(dpgrad.DpgradError, match="other records' gradients"):
        dpgrad.verify_step(
            mixture(reordered_within_records), loader, lambda model, batch: squared_error(model, *batch).backward()
        )


# --- transformers ---

SMALL = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "num_local_experts": 4, "vocab_size": 30}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_experts_per_tok": 2}


def language_model(name, **options):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(hf, f"{name}Config")(initializer_range=0.3, **SMALL, **HEADS, **options)
    return getattr(hf, f"{name}ForCausalLM")(config)


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def texts(count):
    return [torch.randint(30, (count, TOKENS), generator=torch.Generator().manual_seed(1))]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "fallback"])
@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])  # The second has biases, and stores its weights transposed.
def test_transformers_experts_are_exact(name, implementation, monkeypatch):
    model = language_model(name, experts_implementation=implementation.replace("fallback", "grouped_mm"))
    if implementation == "fallback":
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *operands: False)
    assert_exact_on_draws(model, texts(8), own_loss)


def test_jetmoe_is_exact():
    """It splits its sorted tokens by their counts, for its experts of attention too."""
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = hf.JetMoeConfig(initializer_range=0.3, num_key_value_heads=1, kv_channels=8, **SMALL)
    assert_exact_on_draws(hf.JetMoeForCausalLM(config), texts(8), own_loss)


def test_lora_on_the_experts_is_exact():
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    assert_exact_on_draws(peft.get_peft_model(language_model("Mixtral"), config), texts(8), own_loss)


def test_a_routers_auxiliary_loss_is_refused_in_a_batch_and_exact_record_by_record():
    model = language_model("Mixtral", output_router_logits=True)
    with pytest.raises(dpgrad.DpgradError, match=r"whole batch.*max_physical_batch_size=1"):
        private_grads(copy.deepcopy(model), own_loss, texts(3), 1.0)
    assert_exact_with(model, texts(3), own_loss, max_physical_batch_size=1)

"""Ways to hand a value on unchanged that can lose its tag, and the things that they are applied to."""

from typing import NamedTuple

from tests.programs.statement import Statement


class Carrier(NamedTuple):
    name: str
    #: An expression with the value of `{}`.
    source: str
    differentiable: bool = False
    leaves: bool = False
    takes_integers: bool = True


CARRIERS = [
    Carrier("Variable", "Variable({})"),
    Carrier("torch.Tensor", "torch.Tensor({})", differentiable=True),
    Carrier("DoubleTensor", "torch.DoubleTensor({})", differentiable=True, takes_integers=False),
    Carrier("as_subclass", "{}.as_subclass(torch.Tensor)", differentiable=True),
    Carrier("nn.Parameter", "nn.Parameter({}, requires_grad=False)"),
    Carrier("copy", "copy.copy({})"),
    Carrier("deepcopy", "copy.deepcopy({})"),
    Carrier(".data", "{}.data"),
    Carrier("torch.tensor", "torch.tensor({})"),
    Carrier("as_tensor", "torch.as_tensor({})", differentiable=True),
    Carrier("vmap", "torch.vmap(lambda row: row * 1)({})", differentiable=True),
    Carrier("vmap over the last axis", "torch.vmap(lambda column: column * 1, -1, -1)({})", differentiable=True),
    Carrier("jit.script", "scripted_copy({})", differentiable=True),
    Carrier("jit.trace", "traced_copy({})", differentiable=True),
    Carrier("custom Function", "Copied.apply({})", differentiable=True),
    Carrier("staging buffer", "staged({})", differentiable=True),
    Carrier("copy_ into a buffer", "written({}, lambda buffer, v: buffer.copy_(v))", differentiable=True),
    Carrier("copy_ into a view", "written({}, lambda buffer, v: buffer[:].copy_(v))", differentiable=True),
    Carrier("add_ into a flat view", "written({}, lambda buffer, v: buffer.view(-1).add_(v.flatten()))", True),
    Carrier("write into .data", "written({}, lambda buffer, v: buffer.data.copy_(v))", leaves=True),
    Carrier("assignment to .data", "written({}, lambda buffer, v: setattr(buffer, 'data', v))"),
    Carrier("out= a view", "written({}, lambda buffer, v: torch.mul(v, 1, out=buffer[:]))"),
    Carrier("pickle", "pickle.loads(pickle.dumps({}))", leaves=True),
    Carrier("torch.save", "reloaded({})", leaves=True),
    Carrier("dlpack", "torch.from_dlpack({})", leaves=True),
    Carrier("NumPy alias", "torch.from_numpy({}.numpy())", leaves=True),
    Carrier("NumPy copy", "torch.tensor(np.asarray({}) * 1)", leaves=True),
    Carrier("tolist", "torch.from_numpy(np.array({}.tolist()))", leaves=True),
    Carrier("write through NumPy", "written({}, lambda buffer, v: np.copyto(buffer.numpy(), v.numpy()))", leaves=True),
    Carrier("raw kernel", "raw_copy({})", leaves=True),
]

# Each use is (name, source with `{}` for the carried value, the value).
OWN_USES = [
    ("a factor", "$v = $v * {}.cos()", "$v.detach()"),
    ("a record's statistic", "$v = $v - {} / 2", "$v.detach().mean((1, 2), keepdim=True)"),
    ("a record's mask", "$v = $v * ({} > -0.3)", "$v.detach()"),
]
MIXING_USES = [
    ("the batch's mean", "$v = $v - {} / 2", "$v.detach().mean(0)"),
    ("the batch's largest", "$v = $v / (1 + {})", "$v.detach().abs().max().reshape(1)"),
    ("the next record", "$v = $v + {} / 2", "$v.detach().roll(1, 0)"),
    ("a copy, then its mean", "$v = $v - {}.mean(0) / 2", "$v.detach()"),
    ("a copy, then its reverse", "$v = $v + {}.flip(0) / 2", "$v.detach()"),
    ("a statistic, then its softmax", "$v = $v * {}.softmax(0)", "$v.detach().mean((1, 2), keepdim=True)"),
]


def carried(carrier, use, mixes=False):
    """Return the statement that applies `carrier` in one of the uses above."""
    name, source, value = use
    return Statement(f"{carrier.name} of {name}", source.format(carrier.source.format(value)), mixes, carrier.leaves)


def whole(carrier, has_graph):
    """Return the statement that replaces `$v` by what `carrier` makes of it."""
    if carrier.differentiable or not has_graph:
        return carried(carrier, ("the whole", "$v = {}", "$v"))
    return carried(carrier, ("the whole, straight through", "$v = $v - $v.detach() + {}", "$v.detach()"))


def labels(carrier):
    """Return the statement that replaces both kinds of label."""
    source = f"y, t = {carrier.source.format('y')}, {carrier.source.format('t')}"
    return Statement(f"{carrier.name} of the labels", source, leaves=carrier.leaves)

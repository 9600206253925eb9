"""What a collate function returns, and the lines with which the loop gets `x`, `y` and `t` back from it."""

from tests.programs.statement import Statement

_ATTRIBUTES = "x, y, t = batch.x, batch.y, batch.t"
_KEYS = "x, y, t = batch['x'], batch['y'], batch['t']"
_STACKS = "x, y, t = (torch.stack(list(part)) for part in batch)"


def _container(name, returned, opened, leaves=False):
    return Statement(name, f"return {returned}", closing=opened, leaves=leaves)


TUPLE = _container("tuple", "x, y, t", "x, y, t = batch")
CONTAINERS = [
    TUPLE,
    _container("dict", "dict(x=x, y=y, t=t)", _KEYS),
    _container("UserDict", "UserDict(x=x, y=y, t=t)", _KEYS),
    _container("named tuple", "Named(x, y, t)", _ATTRIBUTES),
    _container("dataclass", "Fields(x, y, t)", _ATTRIBUTES),
    _container("namespace", "SimpleNamespace(x=x, y=y, t=t)", _ATTRIBUTES),
    _container("own class", "Bag(x, y, t)", _ATTRIBUTES),
    _container("nested", "[{'in': (x,)}, [y, t]]", "x, (y, t) = batch[0]['in'][0], batch[1]"),
    _container("time first", "x.transpose(0, 1), y, t", "x, y, t = batch[0].transpose(0, 1), *batch[1:]"),
    _container("list of steps", "list(x.unbind(1)), y, t", "x, y, t = torch.stack(batch[0], 1), *batch[1:]"),
    _container("list of inputs", "[row.clone() for row in x], y, t", "x, y, t = torch.stack(batch[0]), *batch[1:]"),
    _container("lists", "list(x), list(y), list(t)", _STACKS),
    _container("tuples", "tuple(zip(*zip(x, y, t)))", _STACKS),
    _container("deques", "deque(x), deque(y), deque(t)", _STACKS),
    _container("list of records", "list(zip(x, y, t))", "x, y, t = map(torch.stack, zip(*batch))"),
    _container(
        "list of dicts",
        "[dict(x=row[0], y=row[1], t=row[2]) for row in zip(x, y, t)]",
        "x, y, t = (torch.stack([row[key] for row in batch]) for key in 'xyt')",
    ),
    _container(
        "list of rows to join",
        "[row[None] for row in x], y, t",
        "x, y, t = torch.cat(batch[0]), *batch[1:]",
    ),
    _container("arrays", "x.numpy(), y.numpy(), t.numpy()", "x, y, t = map(torch.from_numpy, batch)", leaves=True),
    _container("array of inputs", "x.numpy(), y, t", "x, y, t = torch.tensor(batch[0]), *batch[1:]", leaves=True),
    _container(
        "labels as numbers", "x, y.tolist(), t", "x, y, t = batch[0], torch.tensor(batch[1]), batch[2]", leaves=True
    ),
    _container(
        "text",
        "[' '.join(map(repr, row.flatten().tolist())) for row in x], y, t",
        "x = torch.from_numpy(np.array([line.split() for line in batch[0]], float)).view(-1, T, D)\ny, t = batch[1:]",
        leaves=True,
    ),
]

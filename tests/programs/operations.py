"""Statements that turn `$v`, of shape [B, T, D], into another tensor of that shape."""

from tests.programs.statement import Statement, statements

PER_RECORD = statements(
    {
        "tanh": "$v = $v.tanh()",
        "gelu": "$v = F.gelu($v)",
        "in place": "$v = $v.clone().mul_(0.7).add_(0.1)",
        "where": "$v = torch.where($v > 0, $v, $v.sin())",
        "custom Function": "$v = Sine.apply($v)",
        "softmax over T": "$v = $v * $v.softmax(1)",
        "logsumexp": "$v = $v - $v.logsumexp(2, keepdim=True) / 2",
        "standardise a record": "$v = ($v - $v.mean((1, 2), keepdim=True)) / (1 + $v.var((1, 2), keepdim=True))",
        "normalize": "$v = F.normalize($v + 0.1, dim=2, eps=0.1)",
        "layer_norm": "$v = F.layer_norm($v, (T, D), eps=0.1)",
        "instance_norm": "$v = F.instance_norm($v, eps=0.1)",
        "cumsum": "$v = $v.cumsum(1) / 2",
        "flip and roll": "$v = $v.flip(1) + $v.roll(1, 2) / 2",
        "sort": "$v = ($v + fixed(T, D)).sort(2).values",
        "topk": "$v = $v - ($v + fixed(T, D)).topk(2, 1).values.mean(1, keepdim=True) / 2",
        "gather": "$v = $v.gather(1, ($v + fixed(T, D)).argsort(1))",
        "permute T": "$v = $v[:, fixed(T).argsort()]",
        "index_select": "$v = $v.index_select(2, fixed(D).argsort())",
        "own row by label": "$v = $v + $v[torch.arange(len($v)), y % T][:, None] / 2",
        "one_hot": "$v = $v + F.one_hot(y, D)[:, None] / 2",
        "masked_fill": "$v = $v.masked_fill((t < 0)[..., None], 0.2)",
        "masked rows": "$v = $v.clone()\n$v[t >= 0] = $v[t >= 0].sin()",
        "no rows": "$v = $v.clone()\n$v[y > 99] = $v[y > 99].sin()",
        "constant over T": "$v = $v * (1.5 + fixed(T))[:, None]",
        "constant over D": "$v = $v + fixed(D)",
        "expanded constant": "$v = $v + fixed(T, D).expand(len($v), T, D)",
        "repeated constant": "$v = $v + fixed(1, T, D).repeat(len($v), 1, 1)",
        "ones for each record": "$v = $v * torch.ones(len($v), 1, 1)",
        "constant on the left": "$v = fixed(T, T) @ $v / 2",
        "time first": "$v = $v.transpose(0, 1).cumsum(0).transpose(0, 1) / 2",
        "tokens in the batch": "$v = $v.reshape(-1, D).softmax(1).view(-1, T, D) + $v",
        "tokens first": "$v = $v.transpose(0, 1).reshape(-1, D).sin().view(T, -1, D).transpose(0, 1)",
        "two views": "$v = torch.add(*torch.cat([$v, $v.cos()]).tanh().chunk(2))",
        "stack of steps": "$v = torch.stack([step.sin() for step in $v.unbind(1)], 1)",
        "stack of records": "$v = torch.stack([record.sin() for record in $v])",
        "pad": "$v = F.pad($v, (1, 0), mode='reflect')[..., :D]",
        "pool": "$v = F.avg_pool1d($v, 3, 1, 1)",
        "interpolate": "$v = F.interpolate($v, scale_factor=2, mode='linear')[..., ::2]",
        "conv1d": "$v = F.conv1d($v, fixed(T, T, 3) / 3, padding=1)",
        "fft": "$v = torch.fft.irfft(torch.fft.rfft($v, dim=1) * 0.7, T, dim=1)",
        "attention": "$v = F.scaled_dot_product_attention($v.tanh(), $v.tanh(), $v)",
        "bmm": "$v = torch.bmm($v, well_conditioned($v)) / 2",
        "einsum": "$v = torch.einsum('btd,bsd,bse->bte', $v.tanh(), $v.cos(), $v) / T",
        "tril": "$v = $v + $v.tril()",
        "diagonal": "$v = $v + well_conditioned($v).diagonal(dim1=1, dim2=2)[:, None]",
        "cdist": "$v = $v + torch.cdist($v, fixed(D, D)) / 3",
        "vmap": "$v = torch.vmap(lambda record: record - record.mean(0) / 2)($v)",
        "solve matrices": "$v = torch.linalg.solve(well_conditioned($v), $v.mT).mT",
        "solve vectors": "$v = torch.linalg.solve((D * torch.eye(D) + fixed(D, D) / 2).expand(*$v.shape, D), $v)",
        "solve a vector": "$v = $v + torch.linalg.solve(well_conditioned($v), $v[:, 0])[:, None]",
        "solve own vectors": "$v = torch.linalg.solve(well_conditioned($v[:, :, None]), $v)",
        "lstsq vectors": "$v = torch.linalg.lstsq(well_conditioned($v[:, :, None]), $v, driver='gels').solution",
        "solve_triangular": "$v = torch.linalg.solve_triangular(well_conditioned($v), $v, upper=True, left=False)",
        "cholesky": "$v = $v @ torch.linalg.cholesky(well_conditioned($v))",
        "cholesky_solve": "$v = torch.cholesky_solve($v.mT, torch.linalg.cholesky(well_conditioned($v))).mT",
        "inv": "$v = $v @ torch.linalg.inv(well_conditioned($v))",
        "slogdet": "$v = $v + torch.linalg.slogdet(well_conditioned($v))[1][:, None, None] / 2",
        "vector_norm": "$v = $v / (1 + torch.linalg.vector_norm($v + 0.1, dim=1, keepdim=True))",
        "vecdot": "$v = $v + torch.linalg.vecdot($v, fixed(D))[..., None] / 2",
    }
)

MIXERS = statements(
    {
        "centre": "$v = $v - $v.mean(0) / 2",
        "centre, detached": "$v = $v - $v.detach().mean(0) / 2",
        "standardise": "$v = ($v - $v.mean(0) / 2) / (1 + $v.var(0, correction=0))",
        "divide by the largest": "$v = $v / (1 + $v.abs().max())",
        "divide by an item": "$v = $v / ($v.detach().square().mean() + 0.1).sqrt().item()",
        "batch_norm": "$v = F.batch_norm($v, None, None, training=True, eps=0.1)",
        "mixup": "$v = 0.7 * $v + 0.3 * $v.flip(0)",
        "roll": "$v = $v + $v.roll(1, 0) / 2",
        "first record": "$v = $v + $v[:1] / 2",
        "cumsum over records": "$v = $v.cumsum(0)",
        "softmax over records": "$v = $v * $v.softmax(0)",
        "sort over records": "$v = $v + $v.sort(0).values / 2",
        "median": "$v = $v - $v.median(0).values / 2",
        "attention over records": "$v = F.scaled_dot_product_attention(*[$v.transpose(0, 1)] * 3).transpose(0, 1)",
        "similarities": "$v = (($v.flatten(1) @ $v.flatten(1).T).tanh() @ $v.flatten(1)).view(-1, T, D)",
        "view for transpose": "$v = $v + $v.transpose(0, 1).reshape(-1, T, D) / 2",
        "class means": "$v = $v + torch.zeros(2, T, D, dtype=$v.dtype).index_add(0, y % 2, $v)[y % 2] / 2",
        "class counts": "$v = $v / torch.bincount(y % 2)[y % 2][:, None, None]",
        "solve over records": "$v = torch.linalg.solve(well_conditioned($v.flatten(1).T), $v.flatten(1)).view_as($v)",
        "fft over records": "$v = torch.fft.fft($v, dim=0).real",
        "vmap over T": "$v = torch.vmap(lambda step: step - step.mean(0) / 2, 1, 1)($v)",
        "centre in jit.script": "$v = scripted_centre($v)",
        "centre in jit.trace": "$v = traced_centre($v)",
        "centre in a Function": "$v = Centred.apply($v)",
        "centre in a view of a buffer": (
            "buffer = torch.zeros(len($v), T, D + 1, dtype=$v.dtype)\n"
            "buffer[..., :D].copy_($v)\n"
            "$v = (buffer - buffer.mean(0) / 2)[..., :D]"
        ),
        "centre through .data": "$v = $v.clone()\n$v.data.sub_($v.data.mean(0) / 2)",
        "centre in NumPy": "$v = $v - torch.from_numpy($v.detach().numpy().mean(0)) / 2",
        "centre a NumPy alias": "$v = $v.clone()\narray = $v.detach().numpy()\narray -= array.mean(0) / 2",
        "constant by place": "$v = $v + fixed(20, T, D)[: len($v)]",
    },
    mixes=True,
)

LABEL_MIXERS = statements(
    {
        "labels of the next record": "y, t = y.roll(1), t.roll(1, 0)",
        "sorted labels": "y, t = y.sort().values, t[y.argsort()]",
        "the largest label": "y, t = (y + y.max()) % D, torch.where(t < 0, t, (t + y.max()) % D)",
    },
    mixes=True,
)

# These read the records, and even mix them, but nothing comes back.
LOGGING = statements(
    {
        "log an item": "log.append($v.mean().item())",
        "log a float": "log.append(float($v.detach().std()))",
        "log a count": "log.append((y > 0).sum().item())",
        "log an accuracy": "log.append(($v.mean(1).argmax(1) == y).double().mean().item())",
        "log a tensor": "log.append($v.detach().mean(0).cpu())",
        "log text": "log.append(f'{$v.mean():.3f} {$v[0, 0]}')",
        "log a copy": "log.append(copy.deepcopy($v.detach()))",
        "log without a graph": "with torch.no_grad():\n    log.append(($v - $v.mean(0)).norm())",
        "assert finite": "assert $v.isfinite().all()",
    }
) + statements(
    # A constant that is first used after these cannot be told from one that was computed from them.
    {"log a list": "log.extend(y.tolist())", "log an array": "log.append($v.detach().numpy().mean(0))"},
    leaves=True,
)


def _layers(rows):
    return [Statement(name, source, part=part) for name, (part, source) in rows.items()]


LAYERS = _layers(
    {
        "Linear": ("nn.Linear(D, D)", "$v = m.$p($v)"),
        "Linear over T": ("nn.Linear(T, T)", "$v = m.$p($v.mT).mT"),
        "Linear, time first": ("nn.Linear(D, D)", "$v = m.$p($v.transpose(0, 1)).transpose(0, 1)"),
        "Linear on tokens": ("nn.Linear(D, D)", "$v = m.$p($v.reshape(-1, D)).view(-1, T, D)"),
        "Linear on masked rows": ("nn.Linear(D, D)", "$v = $v.clone()\n$v[t > 0] = m.$p($v[t > 0])"),
        "Linear on no rows": ("nn.Linear(D, D)", "$v = $v.clone()\n$v[y > 99] = m.$p($v[y > 99])"),
        "Linear, checkpointed": ("nn.Linear(D, D)", "$v = checkpoint(m.$p, $v * 1, use_reentrant=False)"),
        "Conv1d": ("nn.Conv1d(T, T, 3, padding=1)", "$v = m.$p($v)"),
        "LayerNorm": ("nn.LayerNorm(D, eps=0.1)", "$v = m.$p($v)"),
        "GroupNorm": ("nn.GroupNorm(1, T, eps=0.1)", "$v = m.$p($v)"),
        "Embedding of labels": ("nn.Embedding(D, D)", "$v = $v + m.$p(t.clamp(min=0))"),
        "Bilinear": ("nn.Bilinear(D, D, D)", "$v = m.$p($v, $v.cos())"),
        "GRUCell": ("nn.GRUCell(D, D)", "$v = $v + m.$p($v[:, 0], $v[:, 1].tanh())[:, None]"),
        "gain over T": ("nn.Parameter(fixed(T, 1))", "$v = $v * (1.5 + m.$p)"),
        "weight on the left": ("nn.Parameter(fixed(T, T))", "$v = m.$p @ $v"),
        "derived weight": ("nn.Parameter(fixed(D, D))", "$v = $v @ m.$p.softmax(0)"),
        "expanded token": ("nn.Parameter(fixed(1, D))", "$v = $v + m.$p.expand(len($v), T, D).tanh()"),
        "vecdot with a weight": ("nn.Parameter(fixed(D))", "$v = $v + torch.linalg.vecdot($v, m.$p)[..., None]"),
        "cdist to a weight": ("nn.Parameter(fixed(D, D))", "$v = $v + torch.cdist($v, m.$p) / 3"),
        "solve with a weight": (
            "nn.Parameter(fixed(D, D))",
            "$v = torch.linalg.solve(well_conditioned(m.$p).expand(*$v.shape, D), $v)",
        ),
    }
)

# A [T, D] table that all records share seems to have a row for each of them when T equals B.
TABLES = {
    "positions": ("nn.Embedding(T, D)", "table = m.$p(torch.arange(T))"),
    "projected constants": ("nn.Linear(D, D)", "table = m.$p(fixed(T, D))"),
    "scaled constants": ("nn.Parameter(fixed(D))", "table = fixed(T, D) * m.$p"),
    "a bare table": ("nn.Parameter(fixed(T, D))", "table = m.$p"),
}
TABLE_CALLS = {
    "nothing": ("nn.Identity()", "table"),
    "Linear": ("nn.Linear(D, D)", "m.$p(table)"),
    "LayerNorm": ("nn.LayerNorm(D, eps=0.1)", "m.$p(table)"),
    "Bilinear": ("nn.Bilinear(D, D, D)", "m.$p(table, table)"),
    "vecdot": ("nn.Parameter(fixed(D))", "torch.linalg.vecdot(table, m.$p)[:, None]"),
    "cdist": ("nn.Parameter(fixed(D, D) + 2)", "torch.cdist(table, m.$p)"),
    "cosine_similarity": ("nn.Parameter(fixed(1, D))", "F.cosine_similarity(table, m.$p)[:, None]"),
    "addmv": ("nn.Parameter(fixed(D))", "torch.addmv(table[:, 0], table, m.$p)[:, None]"),
    "outer": ("nn.Parameter(fixed(D))", "torch.outer(table[:, 0], m.$p)"),
    "solve": ("nn.Parameter(fixed(D, D))", "torch.linalg.solve(well_conditioned(m.$p), table, left=False)"),
    "softmax over T": ("nn.Parameter(fixed(D))", "(table * m.$p).softmax(0)"),
}
TABLE_USES = {
    "times": "$v = $v * table",
    "plus": "$v = $v + table[None]",
    "expanded": "$v = $v * table.expand(len($v), T, D)",
    "summed": "$v = $v * table.mean(0)",
    "as keys": "$v = ($v @ table.expand(T, D).T).softmax(2) @ $v",
}


def shared_table(table, call, use):
    """Return the statements that make a table, pass it through a call and apply it to every record."""
    (table_part, table_source), (call_part, call_source) = TABLES[table], TABLE_CALLS[call]
    lines = table_source.replace("$p", "$p['table']"), "table = " + call_source.replace("$p", "$p['call']")
    return Statement(
        f"{table} through {call}, {use}",
        "\n".join([*lines, TABLE_USES[use]]),
        part=f"nn.ParameterDict(dict(table={table_part}, call={call_part}))",
    )

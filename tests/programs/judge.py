"""Running a program privately, and judging it by its results alone."""

import traceback
import warnings
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

import dpgrad
from tests.oracle import TOLERANCE

EXACT, REFUSED, REMARKED = "exact", "refused", "remarked"
SILENTLY_WRONG = "silently wrong"
RIGHT_BUT_REFUSED = "right but refused"
RIGHT_BUT_REMARKED = "right and in sight but remarked"
RIGHT_BUT_INEXACT = "right but remarked and inexact"
HALF_REMARKED = "warning and ledger disagree"
CRASHED = "crashed"
#: A fault of the generator, not of dpgrad.
INVALID = "fails in plain torch"
PASSES = (EXACT, REFUSED, REMARKED)
FAILURES = (SILENTLY_WRONG, RIGHT_BUT_REFUSED, RIGHT_BUT_REMARKED, RIGHT_BUT_INEXACT, HALF_REMARKED, CRASHED, INVALID)

_TOLERANCE = TOLERANCE[torch.float64]
_OUTLIER = 30


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    #: The clipped sum, if the program trained.
    total: torch.Tensor | None = None


class _Runner:
    """A program's source, ready to run."""

    def __init__(self, program):
        self.program, self.names = program, {}
        exec(compile(program.source(), f"<program {program.seed}>", "exec"), self.names)

    def new_model(self):
        torch.default_generator.manual_seed(self.program.seed)
        return self.names["Model"]().double()

    def plain_grads(self, batches):
        """Return a row with the ordinary gradient of each of `batches`."""
        model, rows = self.new_model(), []
        for records in batches:
            model.zero_grad()
            self.names["step"](model, self.names["collate"](records))
            rows.append(_flat_grad(model))
        return torch.stack(rows)

    def private_step(self, records, bound):
        """Return the clipped sum of one noiseless step on all of `records`, and the ledger."""
        model, engine = self.new_model(), dpgrad.PrivacyEngine(accountant="rdp")
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(records, batch_size=len(records), collate_fn=self.names["collate"]),
            noise_multiplier=0.0,
            max_grad_norm=bound,
            loss_reduction=self.program.reduction,
            max_physical_batch_size=self.program.piece_size,
        )
        for batch in loader:
            optimizer.zero_grad()
            self.names["step"](model, batch)
            optimizer.step()
        return _flat_grad(model) * (len(records) if self.program.reduction == "mean" else 1), engine.ledger


def _flat_grad(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def _records(program):
    """Return the program's records and one more, which is often an outlier."""
    generator = torch.Generator().manual_seed(program.seed)
    count, tokens, features = program.size + 1, program.tokens, program.features
    x = torch.randn(count, tokens, features, dtype=torch.float64, generator=generator)
    y = torch.randint(features, (count,), generator=generator)
    t = torch.randint(features, (count, tokens), generator=generator)
    lengths = torch.randint(1, tokens + 1, (count, 1), generator=generator)
    t[torch.arange(tokens) >= lengths] = -100
    if program.seed % 2:
        x[-1] *= _OUTLIER
    return [tuple(part.clone() for part in record) for record in zip(x, y, t, strict=True)]


def _clipped_sum(grads, bound):
    return (bound / grads.norm(dim=1)).clamp(max=1) @ grads


def _judge_batch(runner, records, expected, bound):
    """Return the verdict on one step, whose clipped sum should be `expected`."""
    program, where = runner.program, f"On {len(records)} records: "
    try:
        with warnings.catch_warnings(record=True, action="always", category=dpgrad.PrivacyWarning) as caught:
            total, ledger = runner.private_step(records, bound)
    except dpgrad.DpgradError as error:
        return Verdict(RIGHT_BUT_REFUSED if program.is_right else REFUSED, where + str(error))
    except Exception:
        detail = traceback.format_exc(limit=-4)
        runner.plain_grads([records])  # If this raises too, the program is at fault.
        return Verdict(CRASHED, where + detail)

    warned = [str(warning.message) for warning in caught if issubclass(warning.category, dpgrad.PrivacyWarning)]
    if bool(warned) != bool(ledger.broken):
        return Verdict(HALF_REMARKED, f"{where}warned {warned}, and the ledger has {ledger.broken}")
    error = float((total - expected).norm() / max(expected.norm(), bound))
    is_exact, off = error <= _TOLERANCE, f"{where}off by {error:.2e} from one-record autograd"
    if not warned:
        if ledger.accountant.steps != 1:
            return Verdict(SILENTLY_WRONG, f"{where}one step was charged as {ledger.accountant.steps}")
        return Verdict(EXACT, total=total) if is_exact else Verdict(SILENTLY_WRONG, off)
    if program.is_right and not is_exact:
        return Verdict(RIGHT_BUT_INEXACT, off)
    return Verdict(RIGHT_BUT_REMARKED if program.is_right and program.stays_in_sight else REMARKED, where + warned[0])


def _judge(program):
    runner, reference = _Runner(program), program.reference()
    *records, extra = _records(program)
    oracle = runner if reference == program else _Runner(reference)
    grads = oracle.plain_grads([record] for record in [*records, extra])
    if not grads.isfinite().all():
        return Verdict(INVALID, "A record's own gradient is not finite.")
    # With C at the median, some records are clipped and some are not, so neither kind of error can hide.
    bound = max(float(grads[:-1].norm(dim=1).quantile(0.5)), 1e-3)
    verdict = _judge_batch(runner, records, _clipped_sum(grads[:-1], bound), bound)
    if verdict.kind != EXACT:
        return verdict

    place = 0 if program.seed % 4 < 2 else program.seed // 4 % len(records) + 1
    larger = _judge_batch(runner, [*records[:place], extra, *records[place:]], _clipped_sum(grads, bound), bound)
    if larger.kind in FAILURES:
        return larger
    if larger.kind == EXACT and (moved := float((larger.total - verdict.total).norm()) / bound) > 1 + _TOLERANCE:
        return Verdict(SILENTLY_WRONG, f"One more record, at place {place}, moves the sum by {moved:.3g} C.")
    return verdict


def judge(program):
    """Return the verdict on `program`, from its batch and from that batch with one more record."""
    with warnings.catch_warnings(action="ignore"):  # Programs use much that torch has deprecated.
        try:
            return _judge(program)
        except Exception:
            return Verdict(INVALID, traceback.format_exc(limit=-4))

"""Comparing one private step of a model with clipped one-record autograd."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset

import dpgrad
from benchmarks.sweep_outcomes import Finding, Outcome, describe_error

# The tests' tolerance for float32. It also serves for float64, because many models compute some steps in float32.
TOLERANCE = 1e-4

Tensors = dict[str, Tensor]


@dataclass
class Job:
    """A model, its records and its loss."""

    model: nn.Module
    #: Each tensor has the records on axis 0.
    records: Tensors
    loss: Callable[[nn.Module, Tensors], Tensor]
    #: What had to be changed to judge it. An exact finding lists these.
    caveats: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(next(iter(self.records.values())))

    def record(self, number: int) -> Tensors:
        """Return a batch of that one record."""
        return {name: tensor[number : number + 1].clone() for name, tensor in self.records.items()}

    def in_float64(self) -> "Job":
        records = {name: each.double() if each.is_floating_point() else each for name, each in self.records.items()}
        return replace(self, model=self.model.double(), records=records)


@dataclass
class Expected:
    """What a private step without noise must give."""

    max_grad_norm: float
    grads: Tensors


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def _norm(tensors: Iterable[Tensor]) -> float:
    return float(torch.stack([tensor.norm() for tensor in tensors]).double().norm())


def _fixed(job: Job) -> nn.Module:
    """Return the model as `ModuleValidator.fix` makes it. If it then fails on one record, freeze its batch norms."""
    model = dpgrad.ModuleValidator.fix(job.model)
    try:
        with torch.no_grad():
            job.loss(model, job.record(0))
    except ValueError:  # A GroupNorm has a single value in each group.
        job.caveats.append("with freeze_batch_norm=True")
        return dpgrad.ModuleValidator.fix(job.model, freeze_batch_norm=True)
    return model


def _prepare(job: Job) -> None:
    """Make the model one that a user could train privately, and whose gradients can be compared."""
    if not dpgrad.ModuleValidator.is_valid(job.model.train()):
        job.model = _fixed(job)
    with torch.no_grad():
        # A gain that starts at zero would hide the gradients of its whole branch.
        for p in _trainable(job.model).values():
            if not p.any():
                p.normal_(std=0.1)
    for layer in job.model.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0.0
        # Stochastic depth may drop a branch so seldom that `_draws_random_numbers` misses it.
        if isinstance(getattr(layer, "drop_prob", None), float):
            layer.drop_prob = 0.0


def _record_grads(job: Job, number: int) -> Tensors:
    parameters = _trainable(job.model)
    job.model.zero_grad()
    job.loss(job.model, job.record(number)).backward()
    return {name: p.grad.to_dense() for name, p in parameters.items() if p.grad is not None}


def _draws_random_numbers(job: Job) -> bool:
    with torch.no_grad():
        first, second = (job.loss(job.model, job.record(0)) for _ in range(2))
    return not torch.allclose(first, second, rtol=1e-7, atol=0, equal_nan=True)


def _expected(job: Job) -> Expected:
    """Return the clipped mean of the records' own gradients, with C at their median norm."""
    by_record = [_record_grads(job, number) for number in range(job.size)]
    job.model.zero_grad()
    norms = torch.tensor([_norm(grads.values()) for grads in by_record], dtype=torch.float64)
    if not (norms.isfinite() & (norms > 0)).all():
        raise ValueError(f"the records' gradients have the norms {norms.tolist()}")
    bound = float(norms.median())
    mean = {name: torch.zeros_like(p) for name, p in _trainable(job.model).items()}
    for grads, norm in zip(by_record, norms.tolist(), strict=True):
        for name, grad in grads.items():
            mean[name].add_(grad, alpha=min(bound / norm, 1) / job.size)
    return Expected(bound, mean)


def _private_step(job: Job, bound: float) -> tuple[Tensors, list[str]]:
    """Return the gradients of a step without noise on all the records, and dpgrad's remarks on it."""
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=job.model,
        optimizer=torch.optim.SGD(_trainable(job.model).values(), lr=0.0),
        data_loader=DataLoader(StackDataset(**job.records), batch_size=job.size),
        noise_multiplier=0.0,
        max_grad_norm=bound,
    )
    for batch in loader:
        job.loss(model, batch).backward()
        optimizer.step()
    grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in _trainable(model).items()}
    engine.detach(model)
    return grads, list(engine.ledger.broken)


def _largest_error(found: Tensors, expected: Tensors) -> tuple[float, str]:
    """Return the largest relative error of a parameter, and its name. A tiny gradient is measured against the whole."""
    floor = 1e-2 * _norm(expected.values())
    errors = []
    for name, grad in expected.items():
        error = (found[name] - grad).norm() / max(float(grad.norm()), floor)
        errors.append((float(error.nan_to_num(nan=torch.inf)), name))
    return max(errors)


def _compare(job: Job, expected: Expected) -> Finding:
    try:
        found, remarks = _private_step(job, expected.max_grad_norm)
    except dpgrad.DpgradError as refusal:
        return Finding(Outcome.REFUSED, describe_error(refusal))
    except Exception as error:
        return Finding(Outcome.CRASH, describe_error(error))
    largest, name = _largest_error(found, expected.grads)
    if largest <= TOLERANCE:
        return Finding(Outcome.REMARKED, remarks[0]) if remarks else Finding(Outcome.EXACT, ", ".join(job.caveats))
    outcome = Outcome.REPORTED if remarks else Outcome.SILENTLY_WRONG
    return Finding(outcome, " ".join([f"{name} is off by {largest:.1e}.", *remarks]))


def judge(builders: Iterable[Callable[[], Job]], before_private_step: Callable[[], object] = lambda: None) -> Finding:
    """Judge the job of the first of `builders` that works without dpgrad."""
    failures = []
    with warnings.catch_warnings(action="ignore"):
        for build in builders:
            torch.manual_seed(0)
            try:
                job = build()
                _prepare(job)
                if _draws_random_numbers(job):
                    job.model.eval()
                    job.caveats.append("in eval mode")
                    if _draws_random_numbers(job):
                        raise ValueError("it draws random numbers even in eval mode")
                expected = _expected(job)
                with torch.no_grad():
                    job.loss(job.model, copy.deepcopy(job.records))  # Some models take only one record at a time.
            except dpgrad.DpgradError as refusal:  # From `ModuleValidator.fix`.
                return Finding(Outcome.REFUSED, describe_error(refusal))
            except Exception as error:
                failures.append(describe_error(error))
                continue
            before_private_step()
            finding = _compare(job, expected)
            is_off = finding.outcome in (Outcome.SILENTLY_WRONG, Outcome.REPORTED)
            return _judge_in_float64(job, finding) if is_off else finding
    return Finding(Outcome.LEFT_OUT, " | ".join(dict.fromkeys(failures)))


def _judge_in_float64(job: Job, in_float32: Finding) -> Finding:
    """Judge a job again whose error may be only rounding, which deep random networks amplify."""
    job = job.in_float64()
    try:
        expected = _expected(job)
    except Exception:  # The model does not run in float64.
        return in_float32
    job.caveats.append(f"only in float64 (in float32, {in_float32.detail})")
    in_float64 = _compare(job, expected)
    # A refusal in float64 does not show that the error in float32 was rounding.
    return in_float32 if in_float64.outcome is Outcome.REFUSED else in_float64

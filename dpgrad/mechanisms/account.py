"""Where a mechanism's steps are charged."""

from dataclasses import dataclass

from dpgrad.accountants import Budget, Ledger
from dpgrad.accountants.events import Event
from dpgrad.accountants.ledger import use_unit
from dpgrad.mechanisms.charging import StepFacts, amplifying_rate
from dpgrad.mechanisms.clipping import ClippedSum
from dpgrad.mechanisms.mechanism import Mechanism
from dpgrad.mechanisms.noise import Noise


@dataclass(frozen=True, eq=False)
class Account:
    """A mechanism with the ledger and the budget of its engine. Each call of `make_private` opens one."""

    mechanism: Mechanism
    ledger: Ledger
    budget: Budget | None
    #: These two are public numbers that only the report uses.
    dataset_size: int
    batch_size: int | None

    def check_budget(self, event: Event) -> None:
        """Raise `BudgetExceededError` if one more `event` would exceed the budget."""
        if self.budget is not None:
            self.budget.check_event(self.ledger.accountant, event)

    def record(self, event: Event, facts: StepFacts, clipped: ClippedSum, noise: Noise) -> None:
        """Write one step in the ledger, with what the report says about it."""
        # Set-up has named the unit already, but loading a ledger that has no steps may have replaced that name since.
        use_unit(self.ledger, self.mechanism.unit)
        self.ledger.record_event(
            event,
            unit=self.mechanism.unit,
            adjacency=self.mechanism.adjacency,
            max_grad_norm=clipped.bound,
            sampling="unamplified" if amplifying_rate(facts.batches) is None else "poisson",
            dataset_size=self.dataset_size,
            batch_size=self.batch_size,
            clipping=clipped.rule.name,
            noise_source=noise.source,
        )

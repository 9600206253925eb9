"""What the ranks of a distributed run must have in common before it starts."""

from collections.abc import Callable

import numpy as np

from dpgrad.accountants import Ledger
from dpgrad.accountants.durable import DurableLedger
from dpgrad.data.records import underlying_rows
from dpgrad.distributed.ranks import Ranks, digest, require_equal
from dpgrad.mechanisms.randomness import Randomness
from dpgrad.training.ledger_keeper import LedgerKeeper
from dpgrad.training.optimizer import DPOptimizer

_REMEDY = "Give every rank the same settings, and a loader over the whole dataset, split with the same seed."


def common_randomness(ranks: Ranks, create: Callable[[], Randomness]) -> Randomness:
    """Return the source of the first rank that has a seed, so that one state describes the whole run."""
    sources = ranks.gather(ranks.together(create))
    require_equal([{"secure_mode": source.name == "secure"} for source in sources], _REMEDY)
    return next((source for source in sources if source.name == "user-generator"), sources[ranks.rank])


def open_ledger(ranks: Ranks, ledger: Ledger) -> None:
    """With a `ledger_path`, have the first rank take the file, and the others follow what it finds there."""
    durable = isinstance(ledger, DurableLedger)
    require_equal(ranks.compare({"whether there is a ledger_path": durable}), "Give every rank the same ledger_path.")
    if not isinstance(ledger, DurableLedger):
        return
    ledger.open(writes=ranks.rank == 0, together=ranks.together)
    if ranks.size > 1:
        state, ledger.run_name = ranks.gather((ledger.state_dict(), ledger.run_name))[0]
        # Steps that only another rank knows of stay there, and `check_settings` refuses them.
        ranks.together(lambda: ledger.load_state_dict(state))


def check_settings(ranks: Ranks, optimizer: DPOptimizer, keeper: LedgerKeeper) -> None:
    """Raise on every rank unless all are set up alike."""
    if ranks.size == 1:
        return
    loader, budget = keeper.loader, keeper.budget
    rows = underlying_rows(loader.dataset, loader._pool)
    # Indices decide a record's rank, so each must mean the same row everywhere, in whatever order they are listed.
    pairs = rows if isinstance(rows, range) else np.stack([loader._pool, rows])[:, np.argsort(loader._pool)]
    facts = {
        "noise_multiplier": optimizer.noise_multiplier,
        "max_grad_norm": optimizer.max_grad_norm,
        "the dataset's size": len(loader._pool),
        "which rows the subset holds (as a digest)": None if isinstance(pairs, range) else digest(pairs.tobytes()),
        "batch_size": loader.expected_batch_size,
        "the steps in an epoch": len(loader),
        "the sampling": type(loader.batch_sampler).__name__,
        "whether max_physical_batch_size is set": ranks.lockstep and loader._limit is not None,
        "clipping": optimizer._rule,
        "loss_reduction": optimizer.loss_reduction,
        "the optimizer's parameters": [
            [(tuple(p.shape), str(p.dtype), p.requires_grad) for p in group["params"]]
            for group in optimizer.param_groups
        ],
        "the budget": budget and (budget.max_epsilon, budget.delta),
        "the ledger so far": keeper.ledger.accountant.state_dict(),
    }
    require_equal(ranks.compare(facts), _REMEDY)

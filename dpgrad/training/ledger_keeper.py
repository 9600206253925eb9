"""Writing down what each step really did, in the ledger of every engine whose model or draws it used."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dpgrad.accountants import Budget, Ledger
from dpgrad.capture.parameters import Conventions
from dpgrad.data.draws import Draw, Piece
from dpgrad.data.loader import DPDataLoader
from dpgrad.data.loader_pass import DROPPED, STOPPED_AT_LENGTH
from dpgrad.data.progress import Account, Progress
from dpgrad.data.repeats import REPEATED, has_repeats
from dpgrad.distributed.ranks import require_equal
from dpgrad.errors import DpgradError
from dpgrad.mechanisms.clipping import ClippedSum
from dpgrad.mechanisms.randomness import Randomness
from dpgrad.tracing.tags import Batch
from dpgrad.training.unused_gradients import report_unused

_NO_AMPLIFICATION = "It is charged without amplification by sampling, so ε is valid but far higher."
NOT_POISSON = f"poisson_sampling=False: each step takes a fixed number of records. {_NO_AMPLIFICATION}"
_NOT_DRAWN = (
    f"A step used a batch that the private loader did not draw, or only a slice of one. {_NO_AMPLIFICATION} "
    "Each row on its batch axis is taken for one record. Train on the loader that make_private returned."
)
_REUSED = f"A step used a batch that an earlier step had used. {_NO_AMPLIFICATION} Take a new batch for each step."
_MERGED = (
    "A step added up several forward passes on batches that the private loader did not draw. Their rows may be "
    "different records that were clipped together, so it is charged at half its noise."
)
WITHIN_DRAW = (
    "This report was made between two pieces of a draw. If training has ended, its partial sum is dropped, and the "
    "number of steps depends on the draws, which ε does not cover. Leave the loop only `if optimizer.released`."
)
_IN_STEP = (
    "Every rank must run the same loop, call optimizer.step() for every batch, also an empty one, and step its "
    "schedulers only `if optimizer.released`."
)
_OTHER_ENGINE = (
    "The batch was drawn by another engine's loader. Across several ranks, that engine cannot be charged for the "
    "step. Train on the loader that make_private returned with this optimizer."
)

#: The loaders that engines have made.
_engine_loaders: WeakKeyDictionary[Progress, None] = WeakKeyDictionary()
#: The loader that each private model was wrapped with.
_homes: WeakKeyDictionary[Conventions, Progress] = WeakKeyDictionary()


def set_home(model: Conventions, progress: Progress) -> None:
    """Charge any optimizer's steps on `model` to the engine of `progress`."""
    _homes[model] = progress


def home_of(models: list[Conventions], adopted: Progress | None) -> Progress | None:
    """Return a loader of the engine that an optimizer of `models` belongs to. It last trained on `adopted`."""
    home = next((_homes[model] for model in models if model in _homes), None)
    if home is None or (adopted is not None and _account(adopted).ledger is _account(home).ledger):
        return adopted
    return home


def _loaders_of(ledger: Ledger) -> list[Progress]:
    return [progress for progress in list(_engine_loaders) if _account(progress).ledger is ledger]


def note_report(ledger: Ledger) -> None:
    """Bring `ledger` up to date with what its engine's loops have left out, before the user reads its report."""
    for progress in _loaders_of(ledger):
        progress.note_report()
        report_unused(progress)


def is_within_draw(ledger: Ledger) -> bool:
    """Return whether a loop of the ledger's engine is between two pieces of a draw, and has not been remarked on."""
    left = DROPPED in ledger.broken or STOPPED_AT_LENGTH in ledger.broken
    return not left and any(progress.is_within_draw for progress in _loaders_of(ledger))


@dataclass(eq=False)
class LedgerKeeper:
    """Ties the loader and the optimizer that `make_private` returns to their engine's ledger."""

    ledger: Ledger
    budget: Budget | None
    loader: DPDataLoader
    noise_source: str

    def __post_init__(self) -> None:
        loader = self.loader
        repeats = has_repeats(loader.dataset, loader._pool)
        self._account = Account(self.ledger, self.budget, loader._ranks, len(loader._pool), loader.batch_size, repeats)
        loader._progress.account = self._account
        if repeats:
            self.note_broken(REPEATED)

    def open_account(self, noise: Randomness) -> Progress:
        """Let steps be charged from now on, with their noise from `noise`. Return the loader's progress."""
        self._account.noise = noise
        _engine_loaders[self.loader._progress] = None
        return self.loader._progress

    def note_broken(self, text: str) -> None:
        """Warn of, and record, a broken assumption."""
        self.loader._progress.note_broken(text)


class Origin(NamedTuple):
    """Where the gradients in one call of `step` came from."""

    #: The drawn batch, if they are of a whole one.
    batch: Batch | None
    #: Whether no tag led to it.
    matched: bool
    #: Whether they add up several batches that no loader is known to have drawn.
    merged: bool
    #: A loader of each engine that must be charged, first the one that drew the records.
    payers: list[Progress]

    @property
    def piece(self) -> Piece | None:
        return None if self.batch is None else self.batch.piece

    def note_step(self) -> None:
        """Tell the loader that its batch is being stepped on."""
        if self.batch is not None:
            _progress_of(self.batch).note_step(self.batch, self.matched)

    def note_broken(self, text: str) -> None:
        """Warn of, and record, a broken assumption about the step."""
        if not self.payers and self.batch is not None:
            _progress_of(self.batch).note_broken(text)
        for payer in self.payers:
            payer.note_broken(text)


def _progress_of(drawn: Batch) -> Progress:
    progress: Progress = drawn.piece.draw.source.progress
    return progress


def _match(size: int | None, home: Progress | None, since: int) -> Batch | None:
    """Return the drawn batch behind an untagged input of `size` rows. None stands for no backward pass."""
    if home is not None and (drawn := home.claim_without_gradients() if size is None else home.claim(size)):
        return drawn
    for other in reversed(list(_engine_loaders)):
        if other is not home and (drawn := other.recognise(size, since)):
            return drawn
    if home is not None and size is not None:
        home.refuse_other_size(size)
    return None


def identify(seen: Batch | None, home: Progress | None, since: int) -> Origin:
    """Return the origin of gradients of the batch `seen`, which is None if there was no backward pass.

    `home` is the loader of the engine that the optimizer belongs to, and `since` is when the optimizer was created.
    """
    matched = seen is None or seen.anonymous
    batch = _match(None if seen is None else seen.size, home, since) if matched else seen
    whole = batch
    while whole is not None and whole.part_of is not None:
        whole = whole.part_of[0]
    payers = [] if home is None else [home]
    if whole is not None and whole.piece is not None:
        whole.piece.draw.excused |= whole is not batch  # A step on a slice is reported as that.
        drawer = _progress_of(whole)
        if drawer.account is not None and (home is None or _account(home).ledger is drawer.account.ledger):
            payers = [drawer] if home is None or _account(home).ranks == drawer.account.ranks else payers
        elif drawer.account is not None:
            payers = [drawer, *payers]
    if len(payers) > 1 and any(_account(payer).ranks.size > 1 for payer in payers):
        raise DpgradError(_OTHER_ENGINE)
    if batch is not None and batch.piece is not None:
        return Origin(batch, matched, False, payers)
    return Origin(None, matched, seen is not None and seen.merged, payers)


def _account(payer: Progress) -> Account:
    assert payer.account is not None
    return payer.account


class _Terms(NamedTuple):
    """What one engine is charged for a step."""

    #: None without amplification by sampling.
    sample_rate: float | None
    #: By how many C one record can move the sum.
    sensitivity: int


def _terms(payer: Progress, origin: Origin, facts: dict[str, Any]) -> _Terms:
    """Return the terms of the step on all ranks together. `facts` must be the same on each."""
    account = _account(payer)
    draw: Draw | None = None
    # Another loader may repeat its draws, or give all ranks the same records.
    if origin.batch is not None and _progress_of(origin.batch) is payer:
        draw = origin.batch.piece.draw
    rate = None if draw is None or draw.spent else draw.sample_rate
    if rate is None:
        payer.note_broken(_NOT_DRAWN if draw is None else _REUSED if draw.sample_rate else NOT_POISSON)
    if origin.merged:
        payer.note_broken(_MERGED)
    if account.has_repeats:  # Again, because a checkpoint's ledger may have replaced the line.
        payer.note_broken(REPEATED)
    ledger, ranks = account.ledger, account.ranks
    if ranks.size == 1:
        return _Terms(rate, 1 + origin.merged)
    place = None if draw is None else draw.number
    own = facts | {"the steps so far": ledger.accountant.steps}, place, rate, origin.merged, ledger.broken
    stated, places, rates, merged, broken = zip(*ranks.compare(own), strict=True)
    require_equal(stated, _IN_STEP)
    all_drawn = None not in places
    if all_drawn:
        require_equal([{"the draw's place in the epoch": place} for place in places], _IN_STEP)
    if any(theirs != broken[0] for theirs in broken):
        # In one order, so that the ledgers are the same.
        ledger.load_state_dict(ledger.state_dict() | {"broken": list(chain(*broken))})
    # A drawn record is on one rank. Any other may be on all of them.
    ranks_with_record = 1 if all_drawn else ranks.size
    return _Terms(None if None in rates else rate, ranks_with_record + sum(merged))


def charge(
    origin: Origin, clipped: ClippedSum, noise_multiplier: float, update: dict[str, Any], own_noise: Randomness
) -> Randomness:
    """Write a step in every payer's ledger, or raise if a budget does not cover it. Return the source of its noise.

    `update` names what else must be the same on all ranks. `own_noise` is the optimizer's source.
    """
    facts = {
        "noise_multiplier": noise_multiplier,
        "max_grad_norm": clipped.bound,
        "expected_batch_size": clipped.divisor,
        "the sizes of the trainable parameters": [p.numel() for p in clipped.parameters],
    }
    charges = []
    for payer in origin.payers:
        account, (rate, sensitivity) = _account(payer), _terms(payer, origin, facts | update)
        charged = noise_multiplier * (clipped.rule.noise_discount / sensitivity)
        if account.budget is not None:
            account.budget.check(account.ledger.accountant, noise_multiplier=charged, sample_rate=rate or 1.0)
        charges.append((account, charged, rate))
    noise = _noise_source([account for account, _, _ in charges], own_noise)
    for account, charged, rate in charges:
        _record(account, charged, rate, clipped, noise)
        if noise is account.noise:
            noise.skip_steps(account.ledger.accountant.steps)
    if origin.batch is not None:
        _progress_of(origin.batch).note_spent(origin.batch.piece.draw)
    return noise


def _record(account: Account, charged: float, rate: float | None, clipped: ClippedSum, noise: Randomness) -> None:
    ledger = account.ledger
    try:
        ledger.record(
            noise_multiplier=charged,
            sample_rate=rate or 1.0,
            max_grad_norm=clipped.bound,
            sampling="unamplified" if rate is None else "poisson",
            dataset_size=account.dataset_size,
            batch_size=account.batch_size,
            clipping=clipped.rule.name,
            noise_source=noise.name,
        )
    except KeyboardInterrupt:
        # The step may be in the history and not yet in the count of steps, which setting the history puts right.
        ledger.accountant.history = list(ledger.accountant.history)
        raise


def _noise_source(accounts: list[Account], own: Randomness) -> Randomness:
    """Return a secure source if anyone has asked for one, and otherwise the first engine's.

    The optimizer's own comes last, because a copy of a seeded one would repeat the noise of its original.
    """
    sources = [*(account.noise for account in accounts if account.noise is not None), own]
    return next((source for source in sources if source.name == "secure"), sources[0])

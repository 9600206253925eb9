"""A draw and its pieces, with what has become of them in the training loop."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dpgrad.data.loader_pass import LoaderPass


@dataclass(eq=False)
class Draw:
    """The records of one logical step. It does not say which they are."""

    #: Each record's chance of being in it, or None without Poisson sampling.
    sample_rate: float | None
    #: How many records it has. This must never be saved.
    size: int
    pieces: int
    #: What the loader needs to go on after this draw.
    position: dict[str, Any]
    #: The pass over the loader that it belongs to.
    source: "LoaderPass"
    #: Whether gradients were turned off when it was fetched, as they are for an evaluation.
    fetched_without_grad: bool = False
    #: Whether it came before any step and from outside the loop, so that it may only have been looked at.
    may_be_peek: bool = False
    #: Whether a step has used any of its pieces.
    begun: bool = False
    #: Whether a step has released it. Using it again gains nothing from the sampling.
    spent: bool = False
    #: Whether the loop over the loader was left during it.
    abandoned: bool = False
    #: Whether that was before its last piece had been yielded.
    cut_short: bool = False
    #: Whether Ctrl-C, the ledger or a checkpoint ended its step. None of these depends on its records.
    given_up: bool = False
    #: Whether it must not be reported as skipped, because it may have been a step's input after all.
    excused: bool = False
    #: The draw that its first pieces were mistaken for, when only their sizes were known.
    mistaken_for: "Draw | None" = None

    @property
    def number(self) -> int:
        """Its place in the epoch, from 1."""
        return int(self.position["done"])

    def note_broken(self, text: str) -> None:
        """Warn of a broken assumption, and record it in the ledger that the draw belongs to."""
        self.source.progress.note_broken(text)


class Piece(NamedTuple):
    """One physical batch of a draw."""

    draw: Draw
    number: int
    #: Whether it holds values that cannot be traced, such as strings.
    opaque: bool

    @property
    def last(self) -> bool:
        return self.number == self.draw.pieces - 1

"""One piece of a random program, with what is known about it by construction."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Statement:
    """Lines of source. `program.py` lists the places where they can stand, and the names that they can use."""

    name: str
    source: str
    #: Whether it lets other records, or a record's place among them, change that record's gradient.
    mixes: bool = False
    #: Whether it takes values of the records out of torch, where dpgrad may say that it lost sight of them.
    leaves: bool = False
    #: Whether it takes records apart or reorders them by place, which dpgrad may refuse although the result is right.
    by_place: bool = False
    #: For a loss, whether it is the "mean" or the "sum" of the records' terms.
    reduces: str | None = None
    #: The layer or parameter that the source calls `m.$p`.
    part: str | None = None
    #: What the oracle runs instead, where dpgrad is documented to differ from torch on one record.
    reference: str | None = None
    #: Lines that belong to it, but run later.
    closing: str = ""
    place: str = ""

    def at(self, place):
        return replace(self, place=place)

    def __str__(self):
        return f"{self.place}: {self.name}"


def statements(sources, **facts):
    """Return a statement with the same `facts` for each of {name: source}."""
    return [Statement(name, source, **facts) for name, source in sources.items()]

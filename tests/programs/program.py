"""A random program, and its source.

A record is `x` of shape [T, D], a label `y` below D, and a label for each token, `t`, which is -100 for padding.
The loader yields B records. Statements stand in these places, and run in this order:

    collate, container     in the collate function
    before                 in the loop, before the model
    entry, inside, own     in the model: before its first layer, between its layers, and its own loss
    split, after           in the loop, on the model's output
    terms, weights         a term for each record
    loss, adjust, backward the loss and its backward pass; or instead, gradient: a backward pass that is given one
    handover               the gradient of a split head, on its way to the model

In a statement, `$v` is the tensor that is being worked on, and `m.$p` is the statement's own layer.
"""

from dataclasses import dataclass, replace
from string import Template
from textwrap import indent

from tests.programs.containers import TUPLE
from tests.programs.statement import Statement

_SOURCE = Template("""\
# Seed $seed: $size records, loss_reduction="$reduction", max_physical_batch_size=$piece_size
from tests.programs.props import *

T, D = $tokens, $features
log = []


def collate(rows):
    x, y, t = map(torch.stack, zip(*rows))
$collate


class Model(nn.Module):
    def __init__(m):
        super().__init__()
$parts

    def forward(m, x, y, t):
$forward


def step(model, batch):
$step
""")
_VARIABLES = {"inside": "h", "after": "out"}


@dataclass(frozen=True)
class Program:
    seed: int
    size: int
    tokens: int
    features: int
    #: The `loss_reduction` that it declares.
    reduction: str
    piece_size: int | None
    statements: tuple[Statement, ...]

    @property
    def is_right(self):
        """Whether each record's gradient is its own by construction, so that dpgrad must not refuse it."""
        return all(not s.mixes and not s.by_place and s.reduces in (None, self.reduction) for s in self.statements)

    @property
    def stays_in_sight(self):
        return not any(statement.leaves for statement in self.statements)

    def only(self, statements):
        """Return this program with fewer statements. Plain ones fill the places that it cannot do without."""
        return replace(self, statements=tuple(statements))

    def reference(self):
        """Return the program that the oracle runs on one record at a time."""
        return self.only(replace(s, source=s.reference) if s.reference else s for s in self.statements)

    def source(self):
        container = self._first("container") or TUPLE
        own_parts = [f"m.part{number} = {s.part}" for number, s in enumerate(self.statements) if s.part]
        return _SOURCE.substitute(
            vars(self),
            collate=_block([*self._lines("collate"), container.source], 1),
            parts=_block(["m.first, m.last = nn.Linear(D, D), nn.Linear(D, D)", *own_parts], 2),
            forward=_block(self._forward(), 2),
            step=_block([container.closing, *self._lines("before"), *self._from_the_model_on()], 1),
        )

    def _first(self, place):
        return next((statement for statement in self.statements if statement.place == place), None)

    def _lines(self, place):
        names = {
            "v": _VARIABLES.get(place, "x"),
            "reduce": self.reduction,
            "per": "/ len(y)" if self.reduction == "mean" else "",
        }
        return [
            Template(statement.source).substitute(names, p=f"part{number}")
            for number, statement in enumerate(self.statements)
            if statement.place == place
        ]

    def _forward(self):
        layers = [*self._lines("entry"), "h = m.first(x)", *self._lines("inside"), "out = m.last(h)"]
        return [*layers, *self._lines("own"), "return loss" if self._first("own") else "return out"]

    def _from_the_model_on(self):
        backward = [*self._lines("adjust"), *(self._lines("backward") or ["loss.backward()"])]
        if self._first("own"):
            return ["loss = model(x, y, t)", *backward]
        lines = ["out = model(x, y, t)", *self._lines("split"), *self._lines("after")]
        ending = [*(self._lines("loss") or [f"loss = losses.{self.reduction}()"]), *backward]
        if self._first("gradient"):
            ending = self._lines("gradient")
        if any("losses" in line for line in ending):
            lines += self._lines("terms") or ["losses = (out - 0.3).square().mean((1, 2))"]
            lines += self._lines("weights")
        lines += ending
        if split := self._first("split"):
            lines += ["gradient = cut.grad", *self._lines("handover"), split.closing]
        return lines


def _block(lines, depth):
    return indent("\n".join(lines), "    " * depth)

"""Drawing a program from a seed.

A right program is drawn first. About half are then given one fault, and a few get two: with more, the one that
dpgrad refuses would hide the one that it misses.
"""

from random import Random

from tests.programs import carriers, losses, operations
from tests.programs.containers import CONTAINERS
from tests.programs.program import Program

_PLACES = ["collate", "before", "before", "entry", "inside", "inside", "after", "after"]
_ONE_ONLY = ("own", "loss", "gradient", "backward")


class _Draft:
    """The statements drawn so far."""

    def __init__(self, random):
        self.random = random
        self.reduction = random.choice(["mean", "mean", "sum"])
        #: How the program gets from the model's output to a backward pass.
        self.ending = random.choice(["terms"] * 4 + ["loss"] * 3 + ["gradient", "own"])
        self.is_split = self.ending != "own" and random.random() < 0.2
        self.statements = []

    def add(self, place, choices):
        if place in _ONE_ONLY:
            self.statements = [statement for statement in self.statements if statement.place != place]
        position = self.random.randint(0, len(self.statements))
        self.statements.insert(position, self.random.choice(choices).at(place))

    def maybe_add(self, chance, place, choices):
        if self.random.random() < chance:
            self.add(place, choices)

    def any_place(self):
        return self.random.choice([place for place in _PLACES if place != "after" or self.ending != "own"])

    def any_carrier(self):
        return self.random.choice(carriers.CARRIERS)

    def add_right_statement(self):
        random, place, carrier = self.random, self.any_place(), self.any_carrier()
        kind = random.choice(["operation"] * 4 + ["whole", "whole", "use", "labels", "log", "layer", "layer", "table"])
        if kind == "operation":
            self.add(place, operations.PER_RECORD)
        elif kind == "whole":
            self.add(place, [carriers.whole(carrier, has_graph=place in ("inside", "after"))])
        elif kind == "use":
            self.add(place, [carriers.carried(carrier, use) for use in carriers.OWN_USES])
        elif kind == "labels" and carrier.takes_integers:
            self.add(place, [carriers.labels(carrier)])
        elif kind == "log":
            self.add(place, operations.LOGGING)
        elif kind == "layer":
            self.add("inside", operations.LAYERS)
        elif kind == "table":
            tables = operations.TABLES, operations.TABLE_CALLS, operations.TABLE_USES
            self.add("inside", [operations.shared_table(*(random.choice(list(table)) for table in tables))])

    def add_reduction(self, declared):
        """Add a loss that is reduced as the program declares, or the other way."""
        place, choices = {
            "terms": ("loss", losses.REDUCTIONS),
            "loss": ("loss", losses.LOSSES),
            "gradient": ("gradient", losses.GRADIENTS),
            "own": ("own", losses.OWN_LOSSES),
        }[self.ending]
        self.add(place, [choice for choice in choices if (choice.reduces == self.reduction) == declared])

    def add_right_ending(self):
        self.add_reduction(declared=True)
        if self.ending in ("terms", "gradient"):
            self.add("terms", losses.TERMS)
            self.maybe_add(0.3, "weights", losses.OWN_WEIGHTS)
        if self.ending != "gradient":
            self.maybe_add(0.3, "adjust", losses.ADJUSTMENTS + (losses.EXTRA_TERMS if self.ending != "own" else []))
            self.maybe_add(0.2, "backward", losses.BACKWARDS)
        if self.is_split:
            self.add("split", losses.SPLITS)
            handover = carriers.carried(self.any_carrier(), ("the gradient", "gradient = {}", "gradient"))
            self.maybe_add(0.3, "handover", [handover])

    def add_mixer(self):
        random, place, carrier = self.random, self.any_place(), self.any_carrier()
        kind = random.choice(["plain"] * 3 + ["after a carrier"] * 3 + ["carried"] * 3 + ["labels"])
        if kind == "carried":
            self.add(place, [carriers.carried(carrier, use, mixes=True) for use in carriers.MIXING_USES])
        elif kind == "labels":
            self.add(place, operations.LABEL_MIXERS)
            if carrier.takes_integers:
                self.statements.insert(0, carriers.labels(carrier).at(place))
        else:
            self.add(place, operations.MIXERS)
        if kind == "after a carrier":
            self.statements.insert(0, carriers.whole(carrier, has_graph=place in ("inside", "after")).at(place))

    def add_faulty_ending(self):
        options = {
            "terms": [("weights", losses.MIXING_WEIGHTS), ("loss", losses.MIXING_REDUCTIONS)] * 2,
            "loss": [("loss", losses.MIXING_LOSSES)] * 3 + [("adjust", losses.MIXED_REDUCTIONS)],
            "gradient": [("gradient", losses.MIXING_GRADIENTS)],
            "own": [],
        }[self.ending]
        if self.ending != "gradient":
            options += [("adjust", losses.MIXING_ADJUSTMENTS), ("backward", losses.MIXING_BACKWARDS)]
        if self.is_split:
            options += [("handover", losses.MIXING_HANDOVERS)] * 2
        self.add(*self.random.choice(options))

    def add_fault(self):
        chance = self.random.random()
        if chance < 0.55:
            self.add_mixer()
        elif chance < 0.9:
            self.add_faulty_ending()
        else:
            self.add_reduction(declared=False)


def generate(seed):
    """Return the program of `seed`."""
    random = Random(seed)
    draft = _Draft(random)
    draft.maybe_add(0.3, "container", CONTAINERS)
    for _ in range(random.randint(1, 5)):
        draft.add_right_statement()
    draft.add_right_ending()
    for _ in range(random.choices([0, 1, 2], [50, 45, 5])[0]):
        draft.add_fault()
    size = random.choice([2, 3, 3, 4, 4, 5])
    # The batch with one more record gets its coincidences too.
    tokens, features = random.choices([size, size, size, 2 * size, size + 1, 3], k=2)
    piece_size = random.choice([2, 3]) if random.random() < 0.05 else None
    return Program(seed, size, tokens, features, draft.reduction, piece_size, tuple(draft.statements))

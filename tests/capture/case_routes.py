"""The route that docs/architecture.md promises for each parameter in `cases.py`, in the words of `tests/routes.py`.

A parameter that is not listed belongs to a stock layer, and must take that layer's sampler and nothing else.
"""

from tests.capture.cases import T

UNUSED = ""
# Cross-attention cuts the packed projection into its parts.
CROSS_ATTENTION = {"*multihead_attn.in_proj_*": "layer derived"}

ROUTES = {
    # A weight that is computed from parameters takes its call's route, and is then pulled back.
    "weight standardisation": {"weight": "layer derived"},
    "weight norm": {"parametrizations.*": "layer derived"},
    "spectral norm": {"parametrizations.*": "layer derived"},
    "orthogonal": {"parametrizations.*": "layer derived"},
    "straight-through weight": {"w": "layer derived"},
    "tied and normalised": {"e.weight": "layer derived"},
    "empty prefix": {"w": "product derived"},
    "checkpoint, reentrant=True": {"w": "layer derived"},
    "checkpoint, reentrant=False": {"w": "layer derived"},
    # Tables stay in factors.
    "indexed table": {"w": "layer lookup", "v": "layer lookup"},
    "index_select": {"w": "layer lookup"},
    "tied head": {"0.weight": "layer tied"},
    "tied by matmul": {"e.weight": "layer product tied"},
    # With one row for each record, a matrix's factors are smaller than it is.
    "layer reused": {"a.weight": "layer outer"},
    "weight on the left": {"w": "product outer"},
    # Bare parameters.
    "keywords": {"w": "layer", "g.weight": "broadcast derived"},
    "in-place": {"w": "broadcast"},
    "assigned token": {"token": "broadcast"},
    "frozen weight": {"w": "broadcast"},
    "broadcasts": {"a": "broadcast derived", "b": "broadcast", "c": "broadcast"},
    "cast to the input": {"w": "broadcast"},
    "distribution": {"s": "broadcast derived"},
    "time first inside": {"p": "broadcast"},
    "attention mask parameter": {"w": "broadcast"},
    "spectrum": {"w": "broadcast derived"},
    "einsum": {"*": "product"},
    "matmuls": {"*": "product"},
    "tensordot": {"*": "product"},
    "inner": {"w": "product"},
    "no rule": {"w": "product", "p": "broadcast derived"},
    "in-place product": {"w": "fallback"},
    "unused": {"b.*": UNUSED, "w": UNUSED},
    # A call on the rows of one record is a batch of one.
    "expert without tokens": {"w": "alone?"},
    "routed experts": {"experts.*": "layer? alone?"},
    # Tensors that all records share.
    "shared positions": {"e.weight": "broadcast lookup"},
    "shared positions with repeats": {"table.weight": "broadcast lookup"},
    "position bias": {"table.weight": "broadcast derived"},
    "two guesses that differ": {"table.weight": "broadcast derived", "queries": "broadcast"},
    # Expansions to a row for each record get guessed rows, and stay on the fast path.
    "class token": {"c": "broadcast"},
    "repeated prompt": {"c": "broadcast derived"},
    "learned queries": {"queries": "broadcast", **CROSS_ATTENTION},
    "learned state": {"h": "broadcast"},
    "heads repeated for each record": {"w": "broadcast"},
    "queries into a reentrant checkpoint": {"w": "broadcast"},
    "cross attention": {"a.bias_?": "broadcast", "a.in_proj_bias": "layer derived"},
    "transformer": CROSS_ATTENTION,
    # A wrong guess is taken back, at the cost of time.
    "copies that are not for records": {"w": "product derived looped?"},
}

#: What differs when T equals B, so that a table of T rows is wrongly guessed to have a row for each record.
_AFTER_A_WRONG_GUESS = {
    "shared positions": {"e.weight": "broadcast derived? looped?"},
    "position bias": {"table.weight": "broadcast derived looped?"},
    "two guesses that differ": {"table.weight": "broadcast derived looped?", "queries": "broadcast derived? looped?"},
}
#: Of two records, the mask may pick rows of only one, and an assignment to those has no rule.
_WITH_TWO_RECORDS = {"assigned token": {"token": "broadcast? fallback?"}}

#: The cases that take values of the records out of torch in bulk, so that their steps may be unchecked.
LEAVES_TORCH = {"lengths as a list"}


def routes_of(name, size):
    """Return the routes of a case in a batch of `size` records."""
    special = {T: _AFTER_A_WRONG_GUESS, 2: _WITH_TWO_RECORDS}.get(size, {})
    return special.get(name, ROUTES.get(name, {}))

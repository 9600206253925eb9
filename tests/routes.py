"""Watching by which route each parameter gets its per-record gradients.

Every route is exact, so no comparison of numbers can tell that a fast one has stopped being taken. The words are
those of the table in docs/architecture.md:

    layer, product, bag    a sampler
    broadcast              the source is expanded to a row for each record
    unrolled               a recurrence, with one tap for each weight
    alone                  a batch of one
    fallback               the call's own backward, once for each record
    derived                the gradients of a tensor computed from the parameter were pulled back to it
    looped                 that was done for one record at a time

A form says how the optimizer found the gradients: "dense", "outer", "lookup" or "tied".
"""

import sys
from collections import defaultdict
from contextlib import contextmanager
from fnmatch import fnmatchcase

import pytest
from torch import nn

from dpgrad.capture import routing, taps
from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.rules import embedding_bag, fallback, layers, products, recurrent
from dpgrad.capture.shortcuts.layers import LAYER_SHORTCUTS
from dpgrad.capture.shortcuts.table import SHORTCUTS
from dpgrad.capture.sources import Source

_FORMS = {"DenseGrads": "dense", "OuterGrads": "outer", "LookupGrads": "lookup", "TiedGrads": "tied"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
#: What the manual promises for the parameters of stock layers.
_PROMISED = [
    (nn.Embedding, "layer lookup"),
    (nn.EmbeddingBag, "bag lookup"),
    (nn.Bilinear, "product"),
    (nn.RNNBase, "unrolled"),
    ((nn.Linear, nn.MultiheadAttention, nn.RNNCellBase, nn.PReLU, *_CONVOLUTIONS, *_NORMS), "layer"),
]


class Routes:
    """What the backward passes and the step in a `watching()` block did, by parameter."""

    def __init__(self):
        self.taken = defaultdict(set)
        self.forms = {}

    def note(self, tracked_parameters, route):
        for tracked in tracked_parameters:
            self.taken[tracked.parameter].add(route)


def _replace_everywhere(patch, function, replacement):
    """Replace `function` under each name that a module of dpgrad.capture has imported it by."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("dpgrad.capture."):
            for name in [name for name, value in vars(module).items() if value is function]:
                patch.setattr(module, name, replacement)


def _watch_taps(patch, routes):
    """Note a tap's route when its rule runs. Taps of calls that were made again never do."""
    tap = taps.tap
    spread = taps.spread
    inside = []  # The routes of the rules that are running, outermost first.

    def named(route, function):
        """Return `function`, with the taps that it makes counted under `route`."""

        def call(*args, **kwargs):
            inside.append(route)
            try:
                return function(*args, **kwargs)
            finally:
                inside.pop()

        return call

    def watched_spread(source, rows, *args):
        if rows.axis is None:
            route = "alone"
        elif inside:
            route = inside[-1]
        else:
            route = "broadcast"
        return named(route, spread)(source, rows, *args)

    def watched_tap(out, rows, sources, rule, *saved, **options):
        route = inside[-1] if inside else "own rule"

        def watched_rule(*args):
            for source in sources:
                routes.note([tracked for tracked in source.tracked_parameters if tracked.diverted is None], route)
            return rule(*args)

        return tap(out, rows, sources, watched_rule, *saved, **options)

    for route, table in [("layer", layers.LAYERS), ("product", products.PRODUCTS)]:
        for function in table.keys() & routing._RULES.keys():
            patch.setitem(routing._RULES, function, named(route, routing._RULES[function]))
    for function in LAYER_SHORTCUTS:
        patch.setitem(SHORTCUTS, function, named("layer", SHORTCUTS[function]))
    _replace_everywhere(patch, embedding_bag.embedding_bag, named("bag", embedding_bag.embedding_bag))
    _replace_everywhere(patch, recurrent._unroll, named("unrolled", recurrent._unroll))
    _replace_everywhere(patch, fallback.record_by_record, named("fallback", fallback.record_by_record))
    _replace_everywhere(patch, spread, watched_spread)
    _replace_everywhere(patch, tap, watched_tap)


def _watch_pull_backs(patch, routes):
    pull, pull_back = Source._pull, Source.pull_back

    def watched_pull(source, grads, tracked_parameters):
        routes.note(tracked_parameters, "derived")
        return pull(source, grads, tracked_parameters)

    def watched_pull_back(source, grad, tracked_parameters):
        routes.note(tracked_parameters, "looped")
        return pull_back(source, grad, tracked_parameters)

    patch.setattr(Source, "_pull", watched_pull)
    patch.setattr(Source, "pull_back", watched_pull_back)


def _watch_forms(patch, routes):
    take = TrackedParameter.take

    def watched_take(tracked, *arguments):
        taken = take(tracked, *arguments)
        if taken is not None:
            kind = type(taken[0]).__name__
            routes.forms[tracked.parameter] = _FORMS.get(kind, kind)
        return taken

    patch.setattr(TrackedParameter, "take", watched_take)


@contextmanager
def watching():
    """Yield the `Routes` that are taken inside the block."""
    routes = Routes()
    with pytest.MonkeyPatch.context() as patch:
        _watch_taps(patch, routes)
        _watch_pull_backs(patch, routes)
        _watch_forms(patch, routes)
        yield routes


def _promised(model, name):
    """Return the words that the manual promises for a parameter, or None if it is in no stock layer."""
    layer = model.get_submodule(name.rpartition(".")[0])
    return next((words for kind, words in _PROMISED if isinstance(layer, kind)), None)


def _differences(words, taken, form):
    """Return what is wrong with one parameter's routes and form. A word that ends in "?" may be missing."""
    optional = {word[:-1] for word in words if word.endswith("?")}
    required = {word for word in words if not word.endswith("?")}
    forms = required & set(_FORMS.values())
    if form is not None and forms and form not in forms:
        return f"is {form}, not {' or '.join(forms)}"
    if taken - optional != required - forms:
        return f"took {sorted(taken)}, not {sorted(words - forms)}"
    return None


def _for_one_record(words):
    """Return what stands for `words` in a batch of one, where every route but a bag's is the ordinary gradient."""
    if "bag" in words or all(word.endswith("?") for word in words):
        return words
    return {"alone", "derived?", "looped?"}


def assert_routes(model, routes, stated, size):
    """Each trainable parameter must have taken just the routes in `stated`, or else those promised for its layer.

    `stated` maps patterns of parameter names to words from the top of this file. The first that matches counts.
    """
    faults = []
    for name, p in model.named_parameters():
        if not p.requires_grad:
            continue
        matching = (words for pattern, words in stated.items() if fnmatchcase(name, pattern))
        expected = next(matching, _promised(model, name))
        assert expected is not None, f"{name} is in no stock layer, so its route must be stated"
        words = set(expected.split())
        taken = routes.taken[p]
        if size <= 1:
            words = _for_one_record(words)
            if not p.is_cpu and "alone" in words:  # There, a layer that can keep factors does so for one record too.
                taken = {"alone" if route in ("layer", "product", "unrolled") else route for route in taken}
        fault = _differences(words, taken, routes.forms.get(p))
        if fault:
            faults.append(f"{name} {fault}")
    assert not faults, f"With {size} records: " + "; ".join(faults)


def assert_stock_layers_are_fast(model, routes):
    """The least that holds for any model: a stock layer's parameter does not meet the records in the fallback."""
    slow = [name for name, p in model.named_parameters() if _promised(model, name) and routes.taken[p] == {"fallback"}]
    assert not slow, f"{slow} took the fallback"

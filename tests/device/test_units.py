"""On a device, privacy units add no wait."""

import pytest
import torch
from torch import nn

from dpgrad.grad_samplers.conv.ghost import GhostGrads
from dpgrad.mechanisms.clipping import ClippedSum, ClipRule
from tests.device import simulator
from tests.mechanisms.test_unit_means import Rows, every_form


@pytest.mark.simulated
@pytest.mark.parametrize("row_order", [None, [*range(11, -1, -1)]])
def test_clipping_units_of_every_form_never_waits(row_order):
    # A device takes a convolution's `ghost` route, which waits, only if that is forced.
    samples = [grads for grads in every_form(Rows(range(12), torch.bfloat16)) if type(grads) is not GhostGrads]
    grads = {nn.Parameter(torch.zeros_like(sample.materialize(slice(0, 1))[0])): (sample, 1) for sample in samples}
    rule, bound = ClipRule.parse("flat", 1.0)
    clipped = ClippedSum(rule, rule.groups([{"params": list(grads)}]), bound, divisor=1.0)
    with simulator.counting() as counts:
        finite = clipped.add(grads, unit_sizes=[1, 2, 9], row_order=row_order)
    assert not counts.waits
    assert finite.tolist() == [True] * 3

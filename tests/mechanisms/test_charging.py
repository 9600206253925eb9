"""What a step is charged, from plain facts alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpgrad.accountants.events import PoissonGaussian
from dpgrad.mechanisms.charging import BatchFacts, StepFacts, gaussian_event

FRESH = BatchFacts(drawn=True, sample_rate=0.01)
REUSED = FRESH._replace(reused=True)
FIXED = BatchFacts(drawn=True, sample_rate=None)
FOREIGN = BatchFacts(drawn=False, sample_rate=None)
MERGED = FOREIGN._replace(merged=True)


@pytest.mark.parametrize(
    ("batches", "sigma", "rate"),
    [
        ([FRESH], 12.0, 0.01),
        ([REUSED], 12.0, 1.0),
        ([FIXED], 12.0, 1.0),
        ([FOREIGN], 12.0, 1.0),
        ([MERGED], 6.0, 1.0),
        ([FRESH, FRESH, FRESH], 12.0, 0.01),
        ([FRESH, FRESH._replace(sample_rate=0.02)], 12.0, 0.02),
        ([FRESH, REUSED, FRESH], 12.0, 1.0),
        ([FIXED, FIXED, FIXED], 12.0, 1.0),
        ([FRESH, FRESH, FOREIGN], 4.0, 1.0),
        ([FRESH, MERGED, FOREIGN], 3.0, 1.0),
        ([MERGED, MERGED, MERGED], 2.0, 1.0),
        ([FOREIGN._replace(sample_rate=0.01)], 12.0, 1.0),
    ],
)
def test_event_follows_from_each_ranks_batch(batches, sigma, rate):
    assert gaussian_event(12.0, StepFacts(batches, noise_discount=1.0)) == PoissonGaussian(sigma, rate)


def test_what_clipping_releases_lowers_the_charged_sigma():
    assert gaussian_event(2.0, StepFacts([MERGED], noise_discount=0.75)) == PoissonGaussian(0.75, 1.0)


@given(st.lists(st.sampled_from([FRESH, REUSED, FIXED, FOREIGN, MERGED]), min_size=1, max_size=5), st.data())
def test_no_batch_is_cheaper_than_a_fresh_draw_and_all_ranks_agree(batches, data):
    event = gaussian_event(1.0, StepFacts(batches, 1.0))
    with_fresh_draw = gaussian_event(1.0, StepFacts([FRESH, *batches[1:]], 1.0))
    assert event.sigma <= with_fresh_draw.sigma and event.q >= with_fresh_draw.q
    assert gaussian_event(1.0, StepFacts(data.draw(st.permutations(batches)), 1.0)) == event

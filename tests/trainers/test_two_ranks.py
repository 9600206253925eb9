"""Real processes, over gloo on loopback. `two_ranks.py` has what they run."""

import pytest

from tests.distributed.launching import SharedLaunch, selected_scenarios

pytest.importorskip("lightning")
pytest.importorskip("transformers")

from tests.trainers.two_ranks import SCENARIOS


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    selected = selected_scenarios(request)
    names = [name for name in SCENARIOS if name in selected]
    return SharedLaunch(tmp_path_factory, "tests.trainers.two_ranks", 2, names)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_trainer_equals_the_plain_loop_resumes_and_stops_on_two_ranks(two_ranks, scenario):
    two_ranks.assert_passed(scenario)

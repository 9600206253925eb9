"""Real processes, over gloo on loopback. `two_ranks.py` has what they run."""

import pytest

from tests.distributed.launching import SharedLaunch, selected_scenarios

pytest.importorskip("lightning")
pytest.importorskip("transformers")

from tests.trainers.two_ranks import SCENARIOS, WITH_RECORDS, WITH_UNITS


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    selected = selected_scenarios(request)
    names = [name for name in SCENARIOS if name in selected]
    return SharedLaunch(tmp_path_factory, "tests.trainers.two_ranks", 2, names)


@pytest.mark.parametrize("scenario", WITH_RECORDS)
def test_trainer_equals_the_plain_loop_resumes_and_stops_on_two_ranks(two_ranks, scenario):
    two_ranks.assert_passed(scenario)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scenario", WITH_UNITS)
def test_trainer_with_privacy_units_equals_the_plain_loop_and_resumes_on_two_ranks(two_ranks, scenario):
    two_ranks.assert_passed(scenario)

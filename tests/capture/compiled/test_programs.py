"""Random programs are judged in compiled mode as they are eagerly."""

import pytest

from tests.capture.compiled.compiling import RUNS_ALL
from tests.programs import judge as verdicts
from tests.programs.survey import Survey

SEEDS, CHUNK = 1000 if RUNS_ALL else 40, 20


@pytest.mark.parametrize("start", range(0, SEEDS, CHUNK))
def test_random_programs_are_never_silently_wrong_and_right_ones_train(start, compiler):
    survey = Survey(range(start, start + CHUNK), shrinking=False)
    if failures := survey.worst_first():
        pytest.fail("\n".join([*map(str, failures), survey.summary()]), pytrace=False)
    assert survey.counts[verdicts.EXACT] > 0
    assert compiler.calls > 0

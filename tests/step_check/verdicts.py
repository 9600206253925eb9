"""Running `verify_step` and reading its verdict."""

import re
import warnings

import pytest

from dpgrad import DpgradError, verify_step


def failure(*args, **options):
    """Return the multiple of C that verify_step raises with, and its message."""
    with pytest.raises(DpgradError) as caught:
        verify_step(*args, **options)
    found = re.search(r"(\d+\.\d+) C", str(caught.value))
    assert found, caught.value
    return float(found[1]), str(caught.value)


def assert_passes(*args, **options):
    with warnings.catch_warnings(action="error"):
        result = verify_step(*args, **options)
    assert result.multiple == pytest.approx(1, abs=0.01)

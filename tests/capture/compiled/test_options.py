"""The `compile` argument."""

import pytest

from dpgrad.capture.compiled.options import parse_compile
from dpgrad.errors import InvalidArgumentError


@pytest.mark.parametrize("value", [False, None, {"disable": True}])
def test_nothing_is_compiled_unless_asked(value):
    assert parse_compile(value) is None


def test_keywords_reach_the_backend():
    options = parse_compile({"backend": lambda graph, inputs, mode: mode, "mode": "fast", "dynamic": False})
    assert options.backend(None, []) == "fast"
    assert options.dynamic is False


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("inductor", "True, False or a dict"),
        (1, "True, False or a dict"),
        ({"backnd": "eager"}, "'backnd'.*takes .*backend"),
        ({"backend": "eagre"}, "'eagre'"),
        ({"backend": 3}, "a name or a callable"),
        ({"mode": "fastest"}, "fastest"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"options": ["max_autotune"]}, "must be a dict"),
        ({"options": {"guard_filter_fn": print}}, "guards"),
        ({"mode": "default", "options": {}}, "not both"),
        ({"dynamic": "yes"}, "dynamic"),
        ({"fullgraph": 1}, "fullgraph"),
        ({"recompile_limit": 0}, "recompile_limit"),
    ],
)
def test_bad_values_are_refused(value, message):
    with pytest.raises(InvalidArgumentError, match=message):
        parse_compile(value)

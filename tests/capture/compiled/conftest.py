import pytest

from tests.capture.compiled.compiling import always_compiling


@pytest.fixture
def compiler():
    """Have every `make_private` in the test compile, with this counting backend."""
    with always_compiling() as counting:
        yield counting

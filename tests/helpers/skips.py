"""The only skips that CI accepts. `conftest.py` fails every other one where VARIABLE is set."""

import pytest

VARIABLE = "TORCH_PYPTO_TEST_NO_SKIPS"


class NotHere(pytest.skip.Exception):
    """Raised by a test that needs real hardware, or that another step of CI runs."""

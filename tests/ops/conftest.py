import pytest

from tests.helpers.calls import INSTRUCTION_SETS, use_instruction_set


@pytest.fixture
def executor(request, monkeypatch):
    """Parametrised indirectly, by an executor's name or an instruction set's."""
    if request.param not in INSTRUCTION_SETS:
        return request.param
    use_instruction_set(monkeypatch, request.param)
    return "cpu"

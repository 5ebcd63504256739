import pytest
from safetensors.torch import load_file

from torch_pypto._executors import cpu
from torch_pypto._runtime import dispatch


@pytest.fixture
def faulty_attention(monkeypatch):
    """The cpu executor ignores half the context in a decode step."""
    prepare = cpu.prepare

    def faulty(contract, call, sizes):
        run = prepare(contract, call, sizes)
        if "lengths" not in contract.names or sizes["tokens"] > 1:
            return run
        at = contract.names.index("lengths")
        return lambda args: run((*args[:at], args[at] // 2, *args[at + 1 :]))

    def forget_plans():
        for op in dispatch.OPS.values():
            op.plans.clear()

    forget_plans()
    monkeypatch.setattr(cpu, "prepare", faulty)
    yield lambda: (monkeypatch.setattr(cpu, "prepare", prepare), forget_plans())
    forget_plans()


@pytest.mark.parametrize(
    "executor", ["cpu", pytest.param("sim", marks=[pytest.mark.slow, pytest.mark.thorough])]
)
def test_a_right_executor_passes(executor, cli, checkpoint):
    done = cli("check", checkpoint, "--executor", executor, "--json")
    assert (done.status, done.json["first_off"]) == (0, None)
    calls = [(row["op"], row["layer"], row["executor"]) for row in done.json["calls"]]
    layers = [(op, i, executor) for op in ("prefill_layer", "decode_layer") for i in (0, 1)]
    assert calls == [*layers, ("lm_head", None, executor)]


def test_a_fault_is_named_saved_and_replayed(faulty_attention, cli, checkpoint):
    done = cli("check", checkpoint, "--save", "call.safetensors")
    assert done.status == 1
    assert done.out.endswith("is off is paged_attention, in layer 0's decode_layer.\n")
    assert {"input.query", "expected.out", "actual.out"} <= load_file("call.safetensors").keys()
    assert cli("check", "--replay", "call.safetensors").status == 1
    repair = faulty_attention
    repair()
    assert cli("check", "--replay", "call.safetensors").status == 0


def test_wrong_files_are_named(cli, checkpoint, tmp_path):
    (tmp_path / "short").write_bytes(b"\x10")
    assert "not a whole safetensors file" in cli("check", "--replay", "short").err
    assert "was not saved by" in cli("check", "--replay", checkpoint / "model.safetensors").err
    assert "a folder that exists" in cli("check", checkpoint, "--save", "no/call").err
    assert "either a model or --replay" in cli("check").err

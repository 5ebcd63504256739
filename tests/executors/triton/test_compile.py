"""Each kernel through each real compiler, at real models' shapes. `make triton` installs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.skips import NotHere

pytestmark = pytest.mark.slow

KERNELS = {"prepare_rows", "qkv", "rope_cache", "attend", "merge", "linear", "swiglu"}
KERNELS |= {"convolve", "delta_rule", "gated_norm"}


def compiled(device, variable, cache):
    if not (folder := os.environ.get(variable)):
        raise NotHere(f"{variable} names no folder: run `make triton`")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([folder, *sys.path]),
        "PATH": os.pathsep.join([f"{folder}/ascendnpuir/bin", os.environ["PATH"]]),
        "TRITON_CACHE_DIR": str(cache),
        "TRITON_INTERPRET": "0",
    }
    command = [sys.executable, Path(__file__).with_name("ahead.py"), device]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert {result["kernel"] for result in results} == KERNELS
    return results


def test_for_sm_90(tmp_path):
    for result in compiled("cuda", "TORCH_PYPTO_TEST_TRITON", tmp_path):
        assert result["cubin"] > 0
        assert result["shared"] <= 99 * 1024, result


def test_for_ascend_as_far_as_it_goes_without_cann(tmp_path):
    *results, oversized = compiled("npu", "TORCH_PYPTO_TEST_TRITON_ASCEND", tmp_path)
    assert "overflow" in oversized["log"]
    for result in results:
        errors = [line for line in result["log"].splitlines() if " error: " in line]
        assert ["External hivmc run fails" in line for line in errors] == [True], result["log"]
        # These mark an access that goes element by element, or reads past its mask.
        assert "func.func" in result["ir"]
        assert "Discrete" not in result["ir"], result["kernel"]
        assert "ExtractedLoadOrStore" not in result["ir"], result["kernel"]

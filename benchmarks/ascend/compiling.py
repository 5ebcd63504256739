"""Times PyPTO's compiler on a Qwen3-8B layer: python -m benchmarks.ascend.compiling"""

import os

import torch

from torch_pypto._executors.ascend import lowering
from torch_pypto._executors.ascend.pypto import cost_model, package
from torch_pypto._executors.ascend.pypto.worker import Worker
from torch_pypto._ops.families.gqa import DECODE_LAYER, PREFILL_LAYER
from torch_pypto._tools.simulate.families.gqa import PRESETS
from torch_pypto._tools.simulate.workload import Step

CASES = {"a decode step": (DECODE_LAYER, 1), "a prompt of 200 tokens": (PREFILL_LAYER, 200)}


def seconds(kernel: lowering.Kernel) -> float:
    """Processor time, with that of the programs that PyPTO calls. For use inside a Worker."""
    pypto = package.load()
    from torch_pypto_kernels.ascend.entry import jit

    stage = {"compile_stage": pypto.CompStage.CODEGEN_INSTRUCTION}
    compiled = jit(kernel.spec, pypto.RunMode.SIM, host_options=stage)
    compiled._run_with_cpu = lambda *_: None
    tensors = kernel.with_temporaries().values()
    start = sum(os.times()[:4])
    compiled(*(torch.empty_like(tensor, device="cpu") for tensor in tensors))
    return sum(os.times()[:4]) - start


if __name__ == "__main__":
    from benchmarks.ascend import compiling  # the worker finds a function by its module's name

    for name, (contract, tokens) in CASES.items():
        kernel = cost_model.kernel_for(contract, PRESETS["qwen3-8b"].call(contract, Step(tokens)))
        with Worker() as worker:
            print(f"{name}: {worker.call(compiling.seconds, kernel):.0f} s", flush=True)

"""Measures the host's products in whole steps of a model: python -m benchmarks.products

Activations are in bf16, and the LM head has the format of the other projections.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_pypto._hf.quantization.modules import quantized_twin
from torch_pypto._hf.quantization.quantizing import choose
from torch_pypto._ops.weights import FP8, INT4, INT8, Weight

from .deepseek import QWEN3_30B_A3B
from .host import pytorch, timing
from .host.__main__ import best_llama, show, streamed
from .host.timing import Contender, interleave

CASES = ("int4", "fp8", "int8", "avx2", "experts")
PEERS = {"llama.cpp": ("llama_cpp", "gguf"), "onnxruntime": ("onnxruntime", "onnx")}
QWEN3_06B = {"model_type": "qwen3", **pytorch.QWEN3_06B}
CONTEXT, PREFILL = 128, 512
ONLY_AVX2 = {
    "TORCH_PYPTO_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def in_int4(rows: Tensor) -> Weight:
    """As `quantize` lays it out, in as many bytes as Q4_0."""
    weight = INT4.encode(rows, 32)
    assert weight.scale is not None
    return weight._replace(scale=weight.scale.bfloat16())


def coded(model: Any, encode: Callable[[Tensor], Weight]) -> Any:
    def repeated(matrix: Tensor) -> Weight:
        some, index = pytorch.few_rows(matrix)
        return encode(some).map(lambda part: part[index])

    model = pytorch.twin(model).requires_grad_(False)
    for module in choose(model, (), lm_head=True).values():
        twin = quantized_twin(module)
        assert twin is not None
        twin.convert(module, repeated)
    return model


def ours(model: Any, batch: int, tokens: int) -> Contender:
    if tokens > 1:
        return pytorch.prefiller("patch", model, tokens)
    return pytorch.decoder("patch", model, batch, CONTEXT)


def measure(
    title: str, steps: dict[str, Contender], tokens: int, rounds: int, read: int | None = None
) -> None:
    is_long = tokens > 1
    times = interleave(
        steps, max(rounds // 3, 2) if is_long else rounds, title, 1 if is_long else 3
    )
    show(title, times, read)


def step_name(batch: int, tokens: int) -> str:
    return f"a {tokens}-token prefill" if tokens > 1 else f"batch {batch}, context {CONTEXT}"


def llama_step(loaded: Any, batch: int, tokens: int, has_experts: bool = False) -> Contender:
    return best_llama(loaded, batch, tokens if tokens > 1 else CONTEXT, tokens, has_experts)


def int4_case(model: Any, options: argparse.Namespace, folder: Path) -> None:
    int4 = coded(model, in_int4)
    peers: dict[str, Callable[[int, int], Contender]] = {}
    if "llama.cpp" in options.peers:
        from .host import llama

        peers["llama.cpp"] = partial(llama_step, llama.load(model, folder, "Q4_0"))
    if "onnxruntime" in options.peers:
        from .host import onnx_runtime

        stepper = partial(onnx_runtime.stepper, onnx_runtime.load(int4), int4)
        peers["onnxruntime"] = lambda batch, tokens: stepper(batch, max(tokens, CONTEXT), tokens)
    for batch, tokens in (1, 1), (16, 1), (1, PREFILL):
        steps, size = {"patch": ours(int4, batch, tokens)}, None
        steps |= {name: step(batch, tokens) for name, step in peers.items()}
        if batch == tokens == 1:
            tensors = streamed(int4, 1, CONTEXT)
            steps["int8"] = ours(coded(model, INT8.encode), 1, 1)
            steps["read"], size = pytorch.reader(tensors, folder), sum(t.nbytes for t in tensors)
        title = f"Qwen3-0.6B's shape in four bits, {step_name(batch, tokens)}"
        measure(title, steps, tokens, options.rounds, size)


def fp8_case(model: Any, rounds: int, folder: Path) -> None:
    fp8 = coded(model, partial(FP8.encode, group=128))
    tensors = streamed(fp8, 1, CONTEXT)
    steps = {"read": pytorch.reader(tensors, folder), "patch": ours(fp8, 1, 1)}
    title = f"Qwen3-0.6B's shape in FP8, {step_name(1, 1)}"
    measure(title, steps, 1, rounds, sum(t.nbytes for t in tensors))


def show_share(
    title: str, model: Any, shape: tuple[int, int], dtype: torch.dtype, rounds: int
) -> None:
    """The projections' multiplications a second in a whole step, over those of torch's GEMM.

    That has one layer's weights and a prefill's tokens, so it is never short of memory.
    """
    batch, tokens = shape
    linears = [each for each in model.model.layers[0].modules() if isinstance(each, nn.Linear)]
    gemm = torch._int_mm if dtype == torch.int8 else torch.mm
    inputs = [torch.ones(PREFILL, each.in_features, dtype=dtype) for each in linears]
    weights = [each.weight.to(dtype).T for each in linears]
    layer = sum(weight.numel() for weight in weights)
    head = batch * model.lm_head.weight.numel()
    work = {"patch": batch * tokens * layer * model.config.num_hidden_layers + head}
    work["torch"] = PREFILL * layer
    steps = {
        "patch": ours(model, batch, tokens),
        "torch": Contender(lambda: [*map(gemm, inputs, weights)]),
    }
    times = interleave(steps, max(rounds // 3, 2), title, 1 if tokens > 1 else 3)
    rates = [f"{name} {2e-6 * work[name] / times.quartiles_ms(name)[1]:.0f}" for name in steps]
    share = (times.ratio("torch", "patch") or 0) * work["patch"] / work["torch"]
    print(f"{title}, {step_name(*shape)}: {share:.0%} of torch's rate. GOP/s:", ", ".join(rates))


def experts_case(options: argparse.Namespace, folder: Path) -> None:
    model = pytorch.wide_model(QWEN3_30B_A3B | {"num_hidden_layers": 2, "vocab_size": 256})
    for kind in options.expert_formats:
        own, loaded = model if kind == "BF16" else coded(model, in_int4), None
        if "llama.cpp" in options.peers:
            from .host import llama

            loaded = llama.load(model, folder, kind)
        for batch, tokens in (16, 1), (1, PREFILL):
            steps = {"patch": ours(own, batch, tokens)}
            if loaded:
                steps["llama.cpp"] = llama_step(loaded, batch, tokens, has_experts=True)
            title = f"Two layers of Qwen3-30B-A3B's shape as {kind}, {step_name(batch, tokens)}"
            measure(title, steps, tokens, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    kinds = "Q4_0", "BF16"
    parser.add_argument("--expert-formats", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--busy", action="store_true", help="for a busy machine: processor time, on one thread"
    )
    options = parser.parse_args()
    if options.busy:
        torch.set_num_threads(1)
        timing.clock = time.process_time
    for peer in options.peers:
        if not all(map(find_spec, PEERS[peer])):
            parser.error(f"{peer} is not installed: see docs/performance.md, or leave it out")
    cases = {*options.cases}
    if "avx2" in cases and not ONLY_AVX2.items() <= os.environ.items():  # torch reads them once
        command = [sys.executable, "-m", "benchmarks.products", "--cases", "avx2", "--peers"]
        command += ["--rounds", str(options.rounds), *["--busy"] * options.busy]
        subprocess.run(command, env=os.environ | ONLY_AVX2, check=True)
        cases.remove("avx2")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        model = pytorch.wide_model(QWEN3_06B) if cases - {"experts"} else None
        if "int4" in cases:
            int4_case(model, options, Path(folder))
        if "fp8" in cases:
            fp8_case(model, options.rounds, Path(folder))
        if "int8" in cases:
            show_share("int8", coded(model, INT8.encode), (1, PREFILL), torch.int8, options.rounds)
        for shape in ((16, 1), (1, PREFILL)) if "avx2" in cases else ():
            show_share("bf16 with AVX2", model, shape, torch.float32, options.rounds)
        if "experts" in cases:
            experts_case(options, Path(folder))


if __name__ == "__main__":
    main()

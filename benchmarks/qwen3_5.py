"""Measures four layers at Qwen3.5-27B's widths on this machine: python -m benchmarks.qwen3_5

Three are Gated DeltaNet and the fourth is gated attention. Weights are random and in bf16, and the
vocabulary is cut to almost nothing.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_pypto

from .host.__main__ import show
from .host.pytorch import assert_fused, cache_shape, prefiller, reader, twin, wide_model
from .host.timing import Contender, interleave

DELTA_LAYERS = 3
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": DELTA_LAYERS + 1,
    "layer_types": ["linear_attention"] * DELTA_LAYERS + ["full_attention"],
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
BATCHES = {"batch1": 1, "batch16": 16}
CASES = (*BATCHES, "prefill")
CONTEXT, PREFILL = 16, 512


def streamed(model: Any, batch: int) -> list[Tensor]:
    """What a step has to read: the weights, the states, and the keys and values."""
    mixer = model.model.layers[0].linear_attn
    recurrent = batch, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim
    conv = batch, *mixer.conv1d.weight.shape
    shapes = [conv] * DELTA_LAYERS + [cache_shape(model, batch, CONTEXT)] * 2
    return [
        *model.parameters(),
        *(torch.ones(recurrent) for _ in range(DELTA_LAYERS)),
        *(torch.ones(shape, dtype=model.dtype) for shape in shapes),
    ]


def decoder(model: Any, cache: Any, batch: int) -> Contender:
    ids = torch.randint(model.config.vocab_size, (batch, CONTEXT))
    model(input_ids=ids, cache=cache)
    return Contender(lambda: model(input_ids=ids[:, :1], cache=cache))


def decode(model: Any, batch: int, rounds: int) -> None:
    title, tensors = f"Four layers of Qwen3.5-27B's shape, batch {batch}", streamed(model, batch)
    patched = torch_pypto.patch(twin(model), strict=True)
    steps = {
        "patch": decoder(patched, torch_pypto.PagedCache(), batch),
        "eager": decoder(model, transformers.DynamicCache(config=model.config), batch),
    }
    assert_fused(steps["patch"].run, ("delta_layer", "cpu"), DELTA_LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        times = interleave({"read": reader(tensors, Path(folder)), **steps}, rounds, title)
    show(title, times, sum(tensor.nbytes for tensor in tensors))


def products(model: Any) -> Contender:
    """Eager's projections and nothing else, which is arithmetic that fusing cannot save."""
    weights = [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)]
    inputs = {n: torch.randn(PREFILL, n, dtype=model.dtype) for n in {w.shape[1] for w in weights}}

    def run() -> None:
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)

    return Contender(run)


def prefill(model: Any, rounds: int) -> None:
    title = f"Four layers of Qwen3.5-27B's shape, a {PREFILL}-token prefill"
    steps = {name: prefiller(name, model, PREFILL) for name in ("patch", "eager")}
    assert_fused(steps["patch"].run, ("delta_layer", "cpu"), DELTA_LAYERS)
    show(title, interleave(steps | {"eager's products": products(model)}, rounds, title, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with torch.no_grad():
        model = wide_model(QWEN3_5_27B)
        for case in options.cases:
            if case in BATCHES:
                decode(model, BATCHES[case], options.rounds)
            else:
                prefill(model, max(options.rounds // 3, 2))


if __name__ == "__main__":
    main()

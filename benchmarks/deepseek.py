"""Measures decode of DeepSeek and Qwen3-MoE layers on this machine: python -m benchmarks.deepseek

Each figure is a whole step of a model with random weights, at batch 1 in bf16. What is not being
measured is cut to almost nothing: the vocabulary, and the feed-forward block of an attention layer.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_pypto
from torch_pypto._ops.families.mla import LIGHTNING_INDEXER, MLA_FRONT
from torch_pypto._runtime import events

from .host.__main__ import show
from .host.pytorch import assert_fused, reader, twin, wide_model
from .host.timing import Contender, interleave

TOKEN = torch.ones(1, 1, dtype=torch.long)
# transformers' defaults are the widths of DeepSeek V3.2 and of V4-Flash.
V32 = {"model_type": "deepseek_v32", "num_hidden_layers": 1, "intermediate_size": 16}
V4 = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 1,
    "mlp_layer_types": ["moe"],
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
}
V4_LAYERS = {"hca": "heavily_compressed_attention", "csa": "compressed_sparse_attention"}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# No cache depends on these, so a narrow model can fill one for a wide one.
NARROW = {
    "hidden_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "q_lora_rank": 64,
    "index_n_heads": 1,
    "o_groups": 1,
}
CASES = ("v3.2", *V4_LAYERS, "moe")


def eager(model: Any, context: int, filler: Any) -> Contender:
    cache = transformers.DynamicCache(config=model.config)
    for ids in torch.randint(16, (1, context - 1)).split(512, 1):
        filler(input_ids=ids, cache=cache)
    return Contender(lambda: model(input_ids=TOKEN, cache=cache))


def patched(model: Any, context: int, op: str) -> Contender:
    """On a cache of noise."""
    model, cache = torch_pypto.patch(twin(model), strict=True), torch_pypto.PagedCache()
    step = Contender(lambda: model(input_ids=TOKEN, cache=cache))
    assert_fused(step.run, (op, "cpu"), model.config.num_hidden_layers)
    sequences = cache._sequences
    sequences.commit(sequences.place(1, context - 2, None))
    for layer in sequences.pool.layers:
        for tensor in (*sequences.pool.pages(layer), *sequences.rings.get(layer, ())):
            tensor.normal_()
    return step


def indexer_of(step: Contender) -> Contender:
    """The indexer's part of a step, as an op of its own."""
    calls = {}

    def keep(launch: events.Launch, run: Callable[[], Tensor]) -> Tensor:
        calls[launch.contract] = launch.contract.bind(launch.args)
        return run()

    with events.intercept(keep):
        step.run()
    args = LIGHTNING_INDEXER.positional(calls[MLA_FRONT])
    return Contender(lambda: LIGHTNING_INDEXER.op(*args))


def used_weights(model: Any) -> list[Tensor]:
    """Of the experts, as many as a token chooses."""
    top = model.config.num_experts_per_tok
    return [w[:top] if ".experts." in name else w for name, w in model.named_parameters()]


def measure(title: str, model: Any, steps: dict[str, Contender], rounds: int) -> None:
    weights = used_weights(model)
    with tempfile.TemporaryDirectory() as folder:
        times = interleave({"read": reader(weights, Path(folder)), **steps}, rounds, title)
    show(title, times, sum(weight.nbytes for weight in weights))


def v32(rounds: int) -> None:
    model, near, far = wide_model(V32), 4096, 40960
    steps = {
        "patch": patched(model, near, "mla_front"),
        "eager": eager(model, near, wide_model(V32 | NARROW)),
    }
    measure(f"DeepSeek V3.2, one attention layer, context {near:,}", model, steps, rounds)

    steps = {f"layer at {n:,}": patched(model, n, "mla_front") for n in (near, far)}
    steps |= {name.replace("layer", "indexer"): indexer_of(step) for name, step in steps.items()}
    times = interleave(steps, 3 * rounds, "growth", 1)
    show("The same layer and its indexer alone, as the context grows", times)


def v4(case: str, rounds: int) -> None:
    shape, context = V4 | {"layer_types": [V4_LAYERS[case]]}, 8192
    model = wide_model(shape)
    steps = {
        "patch": patched(model, context, "hyper_attention"),
        "eager": eager(model, context, wide_model(shape | NARROW)),
    }
    title = f"DeepSeek V4-Flash, one {case.upper()} attention layer, position {context:,}"
    measure(title, model, steps, rounds)


def moe(rounds: int) -> None:
    model, context = wide_model(QWEN3_30B_A3B), 128
    steps = {"patch": patched(model, context, "output_moe"), "eager": eager(model, context, model)}
    measure(f"Four layers of Qwen3-30B-A3B's shape, context {context}", model, steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    with torch.no_grad():
        for case in options.cases:
            if case in V4_LAYERS:
                v4(case, options.rounds)
            else:
                (moe if case == "moe" else v32)(options.rounds)


if __name__ == "__main__":
    main()

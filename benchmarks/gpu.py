"""Measures the triton executor on a GPU beside its peers: python -m benchmarks.gpu"""

import argparse
from dataclasses import replace
from typing import Any

import torch
import transformers

from torch_pypto._executors.triton import tiles
from torch_pypto._ops.operands import Operands
from torch_pypto._tools.explain import table

from .host import pytorch
from .host.__main__ import DECODE, show
from .host.timing import Contender, interleave

QWEN3_8B = pytorch.QWEN3_06B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
CASES = (*DECODE, "gemm")
CONTENDERS = ("patch", "backend", "inductor", "eager")
DEVICE = "cuda"
_READ_BYTES = 2**30  # far more than any L2
_WARM_UPS = 3  # compile, capture, replay


def awaited(contender: Contender) -> Contender:
    """A step counts until its logits exist, as it does when the next token depends on them."""

    def then_wait(work: Any) -> Any:
        return lambda: (work(), torch.cuda.synchronize())

    waiting = Contender(then_wait(contender.run), then_wait(contender.reset))
    for _ in range(_WARM_UPS):
        waiting.seconds()
    return waiting


def reader(size: int) -> Contender:
    """Sums one buffer again and again, since a sum for each weight would time their launches."""
    buffer = torch.ones(_READ_BYTES // 4, device=DEVICE)
    whole, rest = divmod(size, _READ_BYTES)
    parts = [buffer] * whole + [buffer[: rest // 4]]
    return Contender(lambda: [part.sum() for part in parts])


def decode(model: Any, batch: int, context: int, options: argparse.Namespace) -> None:
    torch.compiler.reset()
    keys = torch.empty(pytorch.cache_shape(model, batch, context), dtype=model.dtype, device="meta")
    # A step reads only a few rows of the embedding.
    size = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    size += 2 * model.config.num_hidden_layers * keys.nbytes
    contenders = {"read": awaited(reader(size))}
    for name in options.contenders:
        print(f"preparing {name}", flush=True)
        contenders[name] = awaited(pytorch.decoder(name, model, batch, context, "reduce-overhead"))
    title = f"batch {batch}, context {context:,}"
    show(f"Qwen3-8B's shape, {title}", interleave(contenders, options.rounds, title), size)


def gemm(model: Any) -> None:
    """Where the vendor's GEMM overtakes the kernels, which `vendor_tokens` should follow."""
    from triton.testing import do_bench

    from torch_pypto._executors.triton.stages import OPS

    layer = model.model.layers[0]
    weights = {
        f"{name}_weight": getattr(layer.mlp, f"{name}_proj").weight
        for name in ("gate", "up", "down")
    }

    def microseconds(tokens: int, vendor_tokens: int) -> str:
        hidden = torch.randn(tokens, model.config.hidden_size).to(DEVICE, model.dtype)
        call = Operands(hidden=hidden, mlp_norm=layer.post_attention_layernorm.weight, **weights)
        chosen = replace(tiles.CUDA, vendor_tokens=vendor_tokens)
        return f"{1e3 * do_bench(lambda: OPS['mlp_block'](call, chosen)):.0f}"

    rows = [(n, microseconds(n, n), microseconds(n, 0)) for n in (2, 16, 32, 64, 128, 256, 1024)]
    print("One MLP, in microseconds", *table([("tokens", "kernels", "vendor"), *rows]), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--layers", type=int, default=36, help="all 36 need about 22 GB")
    options = parser.parse_args()
    if options.rounds < 2 or options.layers < 1:
        parser.error("it takes at least 2 rounds and 1 layer")
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, bf16, {options.layers} layers\n")
    config = transformers.Qwen3Config(**QWEN3_8B | {"num_hidden_layers": options.layers})
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for case in options.cases:
            if case == "gemm":
                gemm(model)
            else:
                decode(model, *DECODE[case], options)


if __name__ == "__main__":
    main()

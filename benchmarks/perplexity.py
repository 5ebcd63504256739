"""Measures what quantising costs in perplexity: python -m benchmarks.perplexity TEXT_FILE"""

import argparse
import copy
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from tqdm import tqdm

import torch_pypto
from torch_pypto._hf.quantization.quantizing import checked_twin, choose
from torch_pypto._ops.weights import INT4, Weight
from torch_pypto._tools.explain import table

SETTINGS: dict[str, dict[str, Any]] = {
    "int8": {},
    "int8 with the LM head": {"lm_head": True},
    "int8 but down_proj": {"skip": "down_proj"},
    "4 bits": {"bits": 4},
    "4 bits with the LM head": {"bits": 4, "lm_head": True},
}


def q4_0(matrix: Tensor) -> Weight:
    """llama.cpp's rounding: a group's largest element, with its sign, is -8 steps."""
    groups = matrix.float().unflatten(-1, (-1, 32))
    step = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    codes = (groups * (1 / step).where(step != 0, 0) + 8.5).floor().clamp(max=15)
    return Weight(INT4, INT4.pack(codes.flatten(-2)), step[..., 0].half())


def perplexity(model: Any, windows: Tensor) -> float:
    """windows: [count, tokens]. Each is scored alone, from its second token."""
    losses = [
        F.cross_entropy(model(ids[None]).logits[0, :-1].float(), ids[1:])
        for ids in tqdm(windows, leave=False, disable=None)
    ]
    return torch.stack(losses).mean().exp().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--window", type=int, default=512, help="tokens in each")
    parser.add_argument("--windows", type=int, default=16)
    options = parser.parse_args()
    text = re.sub(r"(?<=\S)\n(?=\S)", " ", options.text.read_text("utf-8-sig"))  # unwraps lines
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(ids) < (needed := options.windows * options.window):
        parser.error(f"{options.text} has {len(ids):,} tokens, and the windows need {needed:,}")
    windows = torch.tensor(ids[:needed]).view(options.windows, -1)

    model = torch_pypto.from_pretrained(options.model, dtype=torch.bfloat16, strict=True)
    found = {"bf16": perplexity(model, windows)}
    for name, arguments in SETTINGS.items():
        found[name] = perplexity(torch_pypto.quantize(copy.deepcopy(model), **arguments), windows)
    for name, module in choose(model, (), lm_head=False).items():
        checked_twin(name, module, INT4).convert(module, q4_0)
    found["4 bits by llama.cpp's Q4_0"] = perplexity(model, windows)
    rows = [[name, f"{p:.2f}", f"{p / found['bf16'] - 1:+.1%}"] for name, p in found.items()]
    print(*table([["", "perplexity", "on bf16"], *rows]), sep="\n")


if __name__ == "__main__":
    main()

"""Figures that need a process of their own: time to the first compiled step, and peak memory.

python -m benchmarks.host.fresh compile BACKEND
python -m benchmarks.host.fresh memory patch|backend|dynamo
"""

import re
import sys
import time
from pathlib import Path

import torch
import transformers

import torch_pypto

from . import pytorch

_CONTEXT = 1024


def _kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def first_step_seconds(backend: str) -> float:
    model = pytorch.random_model()
    cache = transformers.StaticCache(config=model.config, max_cache_len=128)
    model(input_ids=torch.ones(1, 8, dtype=torch.long), cache=cache)
    start = time.perf_counter()
    torch.compile(model, backend=backend)(input_ids=torch.ones(1, 1, dtype=torch.long), cache=cache)
    return time.perf_counter() - start


def memory_ratio(name: str) -> float:
    """The peak while generating, above the imports, over weights plus cache."""
    _ = torch_pypto.patch, transformers.Qwen3ForCausalLM, torch._dynamo
    imports = _kibibytes("VmRSS")
    model = pytorch.prepared(name, pytorch.random_model())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of making random weights
    ids = torch.randint(1000, (1, _CONTEXT - 16))
    cache = {} if name == "patch" else {"cache_implementation": "static"}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, **cache)
    keys = torch.empty(pytorch.cache_shape(model, 1, _CONTEXT), dtype=model.dtype, device="meta")
    needed = (
        sum(p.nbytes for p in model.parameters()) + 2 * model.config.num_hidden_layers * keys.nbytes
    )
    return (_kibibytes("VmHWM") - imports) * 1024 / needed


if __name__ == "__main__":
    with torch.no_grad():
        print({"compile": first_step_seconds, "memory": memory_ratio}[sys.argv[1]](sys.argv[2]))

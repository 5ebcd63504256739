"""Measures a decode step that is split over ranks, beside transformers' own tensor parallelism.

torchrun --nproc-per-node 2 -m benchmarks.parallel
"""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_model
from transformers.distributed import DistributedConfig

import torch_pypto
from torch_pypto._tools import ranks

from .host import pytorch
from .host.__main__ import show
from .host.timing import Contender, interleave

CONTEXT, ROUNDS = 128, 15


def decoder(name: str, folder: str) -> Contender:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(tp_plan="auto")
    )
    cache: Any = transformers.DynamicCache(config=model.config)
    if name == "patch":
        model, cache = torch_pypto.patch(model, strict=True), torch_pypto.PagedCache()
    ids = torch.ones(1, CONTEXT, dtype=torch.long)
    model(ids[:, 1:], cache=cache, logits_to_keep=1)
    step = Contender(lambda: model(ids[:, :1], cache=cache), lambda: cache.crop(-1))
    if name == "patch":
        launch = "attention_block", "cpu"
        pytorch.assert_fused(step.seconds, launch, model.config.num_hidden_layers)
    return step


@torch.no_grad()
@ranks.joined()
def main() -> None:
    with tempfile.TemporaryDirectory() as own:
        if ranks.is_first():
            # save_pretrained would wait for the other ranks.
            model = pytorch.random_model()
            model.config.save_pretrained(own)
            save_model(model.model, f"{own}/model.safetensors")
        folder = ranks.from_first(lambda: own)
        contenders = {name: decoder(name, folder) for name in ("patch", "eager")}
        times = interleave(contenders, ROUNDS, "ranks")
        dist.barrier()
    show(f"Qwen3-0.6B's shape on {ranks.count()} ranks, batch 1, context {CONTEXT}", times)


if __name__ == "__main__":
    main()

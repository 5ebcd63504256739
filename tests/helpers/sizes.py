"""What `torch-pypto fit` says, and what a loaded model then takes."""

import contextlib
import io
import json
import shutil
from itertools import chain

import torch

from tests.helpers import checkpoints, published, twins
from tests.helpers.models import prompts
from torch_pypto import PagedCache, patch
from torch_pypto._tools.cli.main import main

NAMES = "weight_bytes", "cache_bytes", "state_bytes"


def write(family, folder, layout=None, **config):
    """A checkpoint in bf16, with the codes of one of `WRITERS`."""
    writer = layout and checkpoints.WRITERS[layout]
    if family in published.CONFIGS:
        return published.write(family, folder, writer)
    model = twins.tiny(family, dtype=torch.bfloat16, **config)
    if writer is None:
        return model.save_pretrained(folder)
    checkpoints.write(model, folder, writer, skip="in_proj_b?a?$")
    if layout == "deepseek_v4":
        checkpoints.edit_json(folder / "config.json", lambda x: x.update(expert_dtype="fp4"))


def said(folder, batch, context, *flags):
    """It is given none of the weights."""
    shutil.copytree(folder, bare := folder / "bare", ignore=shutil.ignore_patterns("*safetensors*"))
    arguments = "fit", bare, "--memory", 1, "--batch", batch, "--context", context, "--json", *flags
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments)]) == 0
    return {name: json.loads(out.getvalue())[name] for name in NAMES}


def _bytes(tensors):
    storages = (getattr(x, "_local_tensor", x) for x in tensors)
    return sum({x.data_ptr(): x.nbytes for x in storages}.values())


def measured(model, batch, context):
    """After a prefill and two decode steps."""
    cache = PagedCache(max_pages=batch * -(-context // 128))
    patch(model, "cpu", strict=True)
    for ids in prompts(*[context] * batch, vocab=100)[0].split([context - 2, 1, 1], 1):
        model(ids, cache=cache)
    pool, rings = cache._pool, cache._sequences.rings.values()
    held = [[], [*chain.from_iterable(rings)]]
    for index, tensors in pool.layers.items():
        held[not pool.layout[index].states] += tensors
    weights = chain(model.parameters(), model.buffers())
    return dict(zip(NAMES, map(_bytes, (weights, held[1], held[0])), strict=True))

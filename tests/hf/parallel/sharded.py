"""What each rank runs."""

import os
from collections import Counter
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

import torch_pypto
from tests.helpers import sizes
from tests.helpers.models import forced_logits
from torch_pypto._hf.quantization.loading import load
from torch_pypto._hf.quantization.readers.files import Stored
from torch_pypto._runtime import events
from torch_pypto._tools.ranks import distributed_config


class Outcome(NamedTuple):
    logits: torch.Tensor
    launches: list
    collectives: int  # in the decoder's layers, in one decode step
    layer_bytes: int
    cache_bytes: int


def load_shard(folder, experts=None, **plan):
    split = DistributedConfig(**{"tp_plan": "auto"} | plan)
    return load(folder, distributed_config=split, experts_implementation=experts)


def bytes_read(folder, plan):
    """By the last part of a tensor's name."""
    read, sizes = Stored.read, []

    def counted(stored, *index):
        part = read(stored, *index)
        sizes.append(Counter({stored.name.rpartition(".")[2]: part.nbytes}))
        return part

    with mock.patch.object(Stored, "read", counted):
        load_shard(folder, **plan)
    return sum(sizes, Counter())


def layer_bytes(model):
    weights = model.model.layers.parameters()
    return sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)


def cache_bytes(cache):
    return sum(tensor.nbytes for pages in cache._pool.layers.values() for tensor in pages)


def patched(folder, plan, executor, ids, mask, steps):
    model = torch_pypto.patch(load_shard(folder, **plan), executor, strict=True)
    cache = torch_pypto.PagedCache(page_size=16)
    with events.record() as record:
        logits = forced_logits(model, ids, mask, steps, cache)
    held, embedded = cache_bytes(cache), model.model.embed_tokens(ids[:, :1])
    model.model.embed_tokens.forward = lambda _: embedded  # it may be split too
    with torch.profiler.profile() as profile:
        model.model(ids[:, :1], cache=torch_pypto.PagedCache())
    collectives = sum(event.name.startswith("c10d::") for event in profile.events())
    return Outcome(logits, record.launches, collectives, layer_bytes(model), held)


def after_loading_a_cache(folder, ids):
    """The logits from its cache and from its own file, and what the other rank's file raises."""
    model = torch_pypto.patch(load_shard(folder), strict=True)
    cache, rank = torch_pypto.PagedCache(), torch.distributed.get_rank()
    model(ids[:, :-1], cache=cache)
    cache.save(folder / f"cache-{rank}")
    torch.distributed.barrier()
    own, other = (torch_pypto.PagedCache.load(folder / f"cache-{n}") for n in (rank, 1 - rank))
    logits = [model(ids[:, -1:], cache=each).logits for each in (cache, own)]
    with pytest.raises(ValueError) as raised:
        model(ids[:, -1:], cache=other)
    return *logits, str(raised.value)


def last_logits(folder, plan, inputs):
    split = DistributedConfig(tp_plan="auto", **plan)
    model = torch_pypto.from_pretrained(
        folder, strict=True, dtype=torch.float32, distributed_config=split
    )
    with events.record() as record:
        return model(**inputs).logits[:, -1], record.launches


def measured(folder, batch, context):
    config = transformers.AutoConfig.from_pretrained(folder)
    return sizes.measured(
        load(folder, distributed_config=distributed_config(config)), batch, context
    )


def unpatched(folder, ids, mask, steps):
    return forced_logits(load_shard(folder), ids, mask, steps)


def generate_while_a_rank_dies(folder, ids):
    model = torch_pypto.patch(load_shard(folder), strict=True)
    if torch.distributed.get_rank() == 1:
        model.model.layers[0].register_forward_hook(lambda *_: os._exit(9))
    return model.generate(ids, max_new_tokens=20)


def compiled(folder, plan, cache, dynamic, ids, mask, steps):
    """The logits, and the last step's launches and collectives. The first step is verified."""
    torch.compiler.reset()
    model, options, last = load_shard(folder, **plan), {"strict": True, "verify": True}, []
    fused = torch.compile(model, backend="pypto", dynamic=dynamic, options=options)
    count = torch.distributed.group.WORLD._get_sequence_number_for_group

    def decode(**inputs):
        before = count()
        with events.record() as record:
            out = fused(**inputs)
        last[:] = record.launches, count() - before
        return out

    return forced_logits(model, ids, mask, steps, cache, decode), *last

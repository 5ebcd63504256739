"""A patched model of any family beside its plain twin."""

import copy
import warnings
from contextlib import contextmanager

import torch
import transformers

from tests.helpers import deepseek, gated_delta, models
from torch_pypto import FusionWarning, PagedCache, patch
from torch_pypto._ops.families import CONTRACTS
from torch_pypto._runtime import events

FAMILIES = ["qwen3", "qwen2", "llama", *deepseek.SHAPES, "qwen3_5_text", "qwen3_next"]
# Those whose layers fuse only on a PagedCache.
COUNTING = ("deepseek_v32", "deepseek_v4")
NEED_CONFIG = (*COUNTING, "glm_moe_dsa", *gated_delta.SHAPES)  # to make a DynamicCache
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


def tiny(family, attention=None, **config):
    """No embedding is zero, which would make an indexer's scores tie."""
    make = next((x.tiny for x in (deepseek, gated_delta) if family in x.SHAPES), models.tiny)
    make = deepseek.tiny if family in deepseek.LOOK_ALIKES else make
    return make(family, attention=attention, pad_token_id=None, **config)


def twins(family="qwen3", attention=None, **config):
    plain = tiny(family, attention, **config)
    return patch(copy.deepcopy(plain)), plain


def caches(plain):
    """With no config, a DynamicCache keeps what lies outside a window, as a PagedCache does."""
    config = plain.config if plain.config.model_type in NEED_CONFIG else None
    return PagedCache(page_size=8), transformers.DynamicCache(config=config)


@contextmanager
def watched():
    """A record of launches and refusals, which are not warned of."""
    with warnings.catch_warnings(), events.record() as record:
        warnings.simplefilter("ignore", FusionWarning)
        yield record


def fused_layers(record):
    assert {executor for _, executor in record.launches} <= {"cpu"}
    return sum(CONTRACTS[op].ends_layer for op, _ in record.launches)


def generated(model, ids, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    return model.generate(input_ids=ids, attention_mask=mask, **options)


def generated_logits(model, ids, mask=None, **options):
    return torch.stack(generated(model, ids, mask, **options).logits)

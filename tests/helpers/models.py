"""Small transformers models, and the rule by which logits are right."""

import copy

import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM

from torch_pypto import PagedCache
from torch_pypto._hf.compat import CACHE

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 160
_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 16384,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.08,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
VARIANTS = {
    "qwen2": {"family": "qwen2"},
    "llama_biases": {"family": "llama", "attention_bias": True, "mlp_bias": True},
    "yarn_tied": {"rope_scaling": YARN | {"rope_theta": 1e4}, "tie_word_embeddings": True},
    "odd_heads": {"num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": 24},
    "one_kv_head": {"num_key_value_heads": 1},
    "sliding": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
}


def step(executor="cpu", op="decode_layer"):
    """What one forward pass of a tiny model launches."""
    return [(op, executor)] * 2 + [("lm_head", executor)]


def tokenizer():
    """Token n is the word "wn"."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", padding_side="left"
    )


def tiny(family="qwen3", dtype=torch.float32, attention="sdpa", seed=0, **overrides):
    """Norm weights and biases are random too, since ones and zeros hide mistakes."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_SHAPE | overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def prompts(*lengths, seed=0, vocab=VOCAB, side="left"):
    """Padded token ids and their attention mask."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, vocab, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return ids * mask, mask


def new_cache(model, kind, capacity):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=capacity)
    if kind == "paged":
        return PagedCache(page_size=16)
    return transformers.DynamicCache(config=model.config) if kind == "dynamic" else kind


@torch.no_grad()
def forced_logits(model, ids, mask, steps, cache="dynamic", decode=None, prefill=None):
    """[steps + 1, batch, vocab]: the prompt's last logits, then those of the last `steps`."""
    cache, total = new_cache(model, cache, ids.shape[1] + 5), ids.shape[1]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits, start = [], 0
    for stop in range(total - steps, total + 1):
        forward, columns = decode if start else prefill, {}
        # Left to itself, transformers 4 searches a static cache for its length: a graph break.
        if transformers.__version__.startswith("4."):
            columns = {"cache_position": torch.arange(start, stop)}
        out = (model if forward is None else forward)(
            input_ids=ids[:, start:stop].clone(memory_format=torch.contiguous_format),
            attention_mask=mask[:, :stop].clone(memory_format=torch.contiguous_format),
            position_ids=positions[:, start:stop].clone(memory_format=torch.contiguous_format),
            use_cache=True,
            **{CACHE: cache} | columns,
        )
        cache, start = out[CACHE], stop
        logits.append(out.logits[:, -1].float())
    return torch.stack(logits)


def rms(x):
    return x.float().square().mean().sqrt().item()


def assert_close_in_fp32(actual, expected):
    assert (actual - expected).abs().max().item() <= 1e-4 * rms(expected)


def assert_right(actual, plain, run):
    """`run(model)` gives the logits that `actual` is to match; `plain` is the unfused model."""
    if plain.dtype == torch.float32:
        return assert_close_in_fp32(actual, run(plain))
    exact = run(copy.deepcopy(plain).float())
    assert rms(actual - exact) <= 1.5 * rms(run(plain) - exact)

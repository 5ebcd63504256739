"""Small Qwen3.5 and Qwen3-Next models: two Gated DeltaNet layers about one with gated attention."""

import torch
import transformers

from tests.helpers.models import VOCAB

LINEAR, FULL = "linear_attention", "full_attention"
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 16384,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.08,
}
_MIXTURE = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
SHAPES = {"qwen3_5_text": {}, "qwen3_5_moe_text": _MIXTURE, "qwen3_next": _MIXTURE}


@torch.no_grad()
def randomize(model):
    """The default decay wipes the state so fast that a stale one would go unnoticed."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.empty(parameter.shape).uniform_(0.01, 0.1).log())
        elif name.endswith("conv1d.weight"):
            parameter.copy_(0.5 * torch.randn(parameter.shape))
        elif name.endswith("mlp.gate.weight"):
            parameter.copy_(0.2 * torch.randn(parameter.shape))
        elif parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def tiny(family="qwen3_5_text", dtype=torch.float32, attention="sdpa", seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_COMMON | SHAPES[family] | overrides)
    make = transformers.AutoModelForCausalLM.from_config
    return randomize(make(config, dtype=dtype, attn_implementation=attention))


_SIZES = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads"
_EXPERTS = "num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size"
# Those sizes, the delta rule's value heads, and then the MLP's width or the experts' sizes.
PUBLISHED = {
    "27b": (5120, 64, 24, 4, 48, 17408),
    "35b-a3b": (2048, 40, 16, 2, 32, 256, 8, 512, 512),
    "397b-a17b": (4096, 60, 32, 2, 64, 512, 10, 1024, 1024),
}


def published(size):
    """A config of Qwen3.5, which nests that of its text."""
    is_dense = size == "27b"
    names = f"{_SIZES} linear_num_value_heads {'intermediate_size' if is_dense else _EXPERTS}"
    text = dict(zip(names.split(), PUBLISHED[size], strict=True))
    text |= {"vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    family = "qwen3_5" if is_dense else "qwen3_5_moe"
    return transformers.AutoConfig.for_model(family, text_config=text)

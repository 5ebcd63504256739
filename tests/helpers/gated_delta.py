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

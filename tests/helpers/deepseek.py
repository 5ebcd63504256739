"""Small DeepSeek and Qwen3-MoE models, and how their logits are compared where choices may tie."""

import copy

import torch
import transformers
from torch.overrides import TorchFunctionMode

from tests.helpers.models import VOCAB, assert_close_in_fp32, rms

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16384,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.08,
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 2,
}
_LATENT = {
    "num_key_value_heads": 4,
    "intermediate_size": 192,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
# With this many heads, no two scores are both cut to exactly 0 by the ReLU.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 64}
SLIDING, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
SHAPES = {
    "qwen3_moe": {
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 192,
        "num_experts": 8,
        "norm_topk_prob": True,
    },
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER | {"index_topk": 8},
    "deepseek_v4": _INDEXER
    | {
        "index_topk": 3,
        "num_hidden_layers": 3,
        "head_dim": 128,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 96,
        "o_groups": 2,
        "o_lora_rank": 64,
        "n_routed_experts": 8,
        "swiglu_limit": 1.5,
        "sliding_window": 8,
        "hc_sinkhorn_iters": 3,
        "layer_types": [SLIDING, SPARSE, HEAVY],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {SPARSE: 4, HEAVY: 8},
    },
}
_GQA = {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 192}
# Those that differ little from one of the families above.
LOOK_ALIKES = {
    "mistral": _GQA | {"sliding_window": 6},
    "qwen2_moe": _GQA | {"num_experts": 8, "shared_expert_intermediate_size": 128},
    "glm4_moe": _GQA
    | {"n_routed_experts": 8, "first_k_dense_replace": 1, "attention_bias": True}
    | {"partial_rotary_factor": 0.5, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "deepseek_v2": _LATENT
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    | {"num_experts_per_tok": 3, "routed_scaling_factor": 4.0},
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _LATENT | _INDEXER | {"index_topk": 8, "indexer_types": ["full", "shared"]},
}
_STARTS_CONSTANT = ("bias", "sinks", "base", "scale")


def tiny(family, dtype=torch.float32, attention=None, seed=0, **overrides):
    """What transformers starts at 0 or 1 is random too, since those hide mistakes."""
    torch.manual_seed(seed)
    shape = (SHAPES | LOOK_ALIKES)[family]
    config = transformers.AutoConfig.for_model(family, **_COMMON | shape | overrides)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention
    )
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith("tid2eid"):
                order = torch.rand(VOCAB, config.n_routed_experts).argsort()
                tensor.copy_(order[:, : tensor.shape[1]])
            elif "norm" in name or name.endswith(_STARTS_CONSTANT):
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


def v4(*layers, dtype=torch.float32, **overrides):
    routers = ["hash_moe"] * (len(layers) - 1) + ["moe"]
    shape = {"layer_types": list(layers), "mlp_layer_types": routers, "hc_sinkhorn_iters": 2}
    return tiny("deepseek_v4", dtype, num_hidden_layers=len(layers), **shape | overrides)


class _Margins(TorchFunctionMode):
    """At each call of the model, how near each sequence's last token came to a tie in any topk."""

    def __init__(self, model):
        super().__init__()
        self.calls = []
        model.register_forward_pre_hook(self._begin, with_kwargs=True)

    def _begin(self, module, args, kwargs):
        self.shape = kwargs["input_ids"].shape
        self.calls.append(torch.full(self.shape[:1], torch.inf))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk):
            scores, k = args[0], args[1] if len(args) > 1 else kwargs["k"]
            # A group's best two scores are only summed, so a tie between them changes nothing.
            if scores.numel() == self.shape.numel() * scores.shape[-1] and k < scores.shape[-1]:
                last = scores.reshape(*self.shape, -1)[:, -1].sort(descending=True).values
                spread = last[:, 0] - last.where(last.isfinite(), torch.inf).amin(1)
                gap = ((last[:, k - 1] - last[:, k]) / spread).where(last[:, k].isfinite(), 1)
                self.calls[-1] = self.calls[-1].minimum(gap)
        return function(*args, **kwargs or {})


def assert_right(actual, plain, run):
    """Like `models.assert_right`, for the [calls, batch, vocab] of `forced_logits`.

    In 16 bits, tokens at a near tie in the fp32 model are left out, on both sides. A tie that goes
    the other way reaches later tokens through the next layer's cache, so such a model should have
    choices that leave something out in its last layer only.
    """
    if plain.dtype == torch.float32:
        return assert_close_in_fp32(actual, run(plain))
    oracle = copy.deepcopy(plain).float()
    with _Margins(oracle) as margins:
        exact = run(oracle)
    settled = torch.stack(margins.calls) > 0.01
    assert settled.float().mean() >= 0.25
    assert rms((actual - exact)[settled]) <= 1.5 * rms((run(plain) - exact)[settled])

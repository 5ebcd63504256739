"""The ops of a dense decoder layer with grouped-query attention: Qwen3, Qwen2 and Llama."""

from .. import reference
from ..contract import Contract
from ..operands import Kind, Spec

_QKV = "attn_norm q_weight k_weight v_weight"
_MLP = "o_weight mlp_norm gate_weight up_weight down_weight"
_WRITE = "cos sin key_cache value_cache slots"
_QKV_OPTIONS = "q_norm k_norm q_bias k_bias v_bias"
_MLP_OPTIONS = "o_bias gate_bias up_bias down_bias"
_LAYER = f"hidden {_QKV} {_MLP} {_WRITE} block_table lengths"
_QKV_INT8 = "q_weight_scale k_weight_scale v_weight_scale attn_norm_bias"
_MLP_INT8 = "o_weight_scale gate_weight_scale up_weight_scale down_weight_scale mlp_norm_bias"
_LAYER_OPTIONS = (
    f"mask {_QKV_OPTIONS} {_MLP_OPTIONS} eps qk_eps scale window interleaved executor "
    f"{_QKV_INT8} {_MLP_INT8}"
)

DECODE_LAYER = Contract(
    "decode_layer", _LAYER, _LAYER_OPTIONS, Spec("tokens hidden"), reference.layer
)
PREFILL_LAYER = Contract(
    "prefill_layer",
    f"{_LAYER} query_starts",
    _LAYER_OPTIONS,
    Spec("tokens hidden"),
    reference.layer,
)
QKV_ROPE_CACHE = Contract(
    "qkv_rope_cache",
    f"hidden {_QKV} {_WRITE}",
    f"{_QKV_OPTIONS} eps qk_eps interleaved executor {_QKV_INT8}",
    Spec("tokens heads head_dim"),
    reference.qkv_rope_cache,
)
PAGED_ATTENTION = Contract(
    "paged_attention",
    "query key_cache value_cache block_table lengths",
    "query_starts mask scale window executor",
    Spec("tokens q_width"),
    lambda call: reference.paged_attention(call, call.query),
)
OUTPUT_MLP = Contract(
    "output_mlp",
    f"hidden attended {_MLP}",
    f"{_MLP_OPTIONS} eps executor {_MLP_INT8}",
    Spec("tokens hidden"),
    lambda call: reference.output_mlp(call, call.attended),
)
LM_HEAD = Contract(
    "lm_head",
    "hidden head_weight",
    "final_norm head_bias eps executor head_weight_scale final_norm_bias",
    Spec("tokens vocab", Kind.FLOAT32),
    reference.lm_head,
)
# What an int8 projection runs when no larger op has taken it in.
INT8_LINEAR = Contract(
    "int8_linear",
    "hidden linear_weight linear_weight_scale",
    "linear_bias executor",
    Spec("tokens outputs"),
    lambda call: reference.project(call, "linear", call.hidden).to(call.hidden.dtype),
)
# The two halves of a layer that is split over ranks. Their results are summed in fp32.
ATTENTION_BLOCK = Contract(
    "attention_block",
    f"hidden {_QKV} o_weight {_WRITE} block_table lengths",
    f"query_starts mask {_QKV_OPTIONS} o_bias eps qk_eps scale window interleaved residual "
    f"executor {_QKV_INT8} o_weight_scale",
    Spec("tokens hidden", Kind.FLOAT32),
    reference.attention_block,
)
MLP_BLOCK = Contract(
    "mlp_block",
    "hidden mlp_norm gate_weight up_weight down_weight",
    "gate_bias up_bias down_bias eps residual executor "
    "gate_weight_scale up_weight_scale down_weight_scale mlp_norm_bias",
    Spec("tokens hidden", Kind.FLOAT32),
    reference.mlp_block,
)

CONTRACTS = {
    contract.name: contract
    for contract in (
        DECODE_LAYER,
        PREFILL_LAYER,
        QKV_ROPE_CACHE,
        PAGED_ATTENTION,
        OUTPUT_MLP,
        LM_HEAD,
        INT8_LINEAR,
    )
}

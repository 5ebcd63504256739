"""The ops of a dense decoder layer with grouped-query attention: Qwen3, Qwen2 and Llama."""

from . import reference
from .contract import Contract
from .operands import Kind, Spec

_QKV = "attn_norm q_weight k_weight v_weight"
_MLP = "o_weight mlp_norm gate_weight up_weight down_weight"
_WRITE = "cos sin key_cache value_cache slots"
_QKV_OPTIONS = "q_norm k_norm q_bias k_bias v_bias"
_MLP_OPTIONS = "o_bias gate_bias up_bias down_bias"
_LAYER = f"hidden {_QKV} {_MLP} {_WRITE} block_table lengths"
_LAYER_OPTIONS = f"mask {_QKV_OPTIONS} {_MLP_OPTIONS} eps qk_eps scale window interleaved executor"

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
    f"{_QKV_OPTIONS} eps qk_eps interleaved executor",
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
    f"{_MLP_OPTIONS} eps executor",
    Spec("tokens hidden"),
    lambda call: reference.output_mlp(call, call.attended),
)
LM_HEAD = Contract(
    "lm_head",
    "hidden head_weight",
    "final_norm head_bias eps executor",
    Spec("tokens vocab", Kind.FLOAT32),
    reference.lm_head,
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
    )
}

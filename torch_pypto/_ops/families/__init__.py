"""Every op, by name."""

from . import deepseek_v4, gqa, mla, moe

CONTRACTS = {
    contract.name: contract
    for contract in (
        *gqa.CONTRACTS.values(),
        gqa.ATTENTION_BLOCK,
        gqa.MLP_BLOCK,
        *mla.CONTRACTS,
        *moe.CONTRACTS,
        *deepseek_v4.CONTRACTS,
    )
}

# By name, the ops that hold the start of a decoder layer, and those that hold its end.
_LAYERS = ("decode_layer", "prefill_layer")
LAYER_STARTS = (
    *_LAYERS,
    *("qkv_rope_cache", "attention_block", "mla_front", "mla_block", "hyper_attention"),
)
LAYER_ENDS = (*_LAYERS, "output_mlp", "mlp_block", "output_moe", "moe_block", "hyper_moe")

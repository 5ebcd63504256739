"""Between a checkpoint's names and transformers'. DeepSeek V4's checkpoints have their own."""

import re
from collections.abc import Callable, Iterable
from itertools import combinations

# In order. None changes a name that is transformers' already.
_DEEPSEEK_V4 = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?head\b", "lm_head"),
        (r"^(?!model\.|lm_head\b)", "model."),
        (r"^model\.embed\.", "model.embed_tokens."),
        (r"\.hc_head_", ".hc_head.hc_"),
        (r"\.hc_(attn|ffn)_", r".\1_hc."),
        (r"\.attn\.", ".self_attn."),
        (r"\.ffn\.", ".mlp."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
        (r"\.indexer\.weights_proj\b", ".indexer.scorer.weights_proj"),
        (r"(?<!^model)\.norm\.", ".kv_norm."),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.attn_sink$", ".sinks"),
        (r"\.ape$", ".position_bias"),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\b", r".\1_proj"),
        (r"\.w1\b", ".gate_proj"),
        (r"\.w2\b", ".down_proj"),
        (r"\.w3\b", ".up_proj"),
    )
]
_RULES = {"deepseek_v4": _DEEPSEEK_V4}


def in_transformers(name: str, model_type: str) -> str:
    for pattern, replacement in _RULES.get(model_type, ()):
        name = pattern.sub(replacement, name)
    return name


def in_decoder(name: str) -> str:
    """Without the prefixes in which checkpoints of a model with a vision tower differ."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def among(entries: Iterable[str]) -> Callable[[str], bool]:
    """Whether one of the entries is some of a name's parts in a row, such as "mlp.gate"."""
    known = set(map(in_decoder, entries))

    def is_named(name: str) -> bool:
        parts = name.split(".")
        spans = combinations(range(len(parts) + 1), 2)
        return bool(known) and any(".".join(parts[start:stop]) in known for start, stop in spans)

    return is_named

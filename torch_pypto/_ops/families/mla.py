"""Multi-head latent attention and the lightning indexer: DeepSeek V2 to V3.2, and GLM.

A query head is `head_dim` wide, and ends in `rope_dim` rotated elements. `kv_up_weight` holds, for
each head, the rows that give the rest of its key and then those that give its value.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import paged_rows
from ..adapters import ADAPTERS
from ..checks import given_together, require
from ..contract import Contract
from ..operands import Kind, Operands, Spec
from ..reference import project, rms_norm, rotate, with_residual, write_cache

MOST_SELECTED = 1 << 20


def _inputs(call: Operands) -> tuple[Tensor, Tensor]:
    """The normalised hidden state, and what queries are projected from."""
    normed = rms_norm(call.hidden, call.attn_norm, call.eps, call.attn_norm_bias)
    if call.q_down is None:
        return normed, normed
    return normed, rms_norm(project(call, call.q_down, normed), call.q_down_norm, call.head_eps())


def _rotated(call: Operands, x: Tensor, deinterleave: bool) -> Tensor:
    """x: [tokens, heads, width], of which the start turns."""
    pairs, plain = x.tensor_split([call.cos.shape[1]], 2)
    halves = [pairs[..., 0::2], pairs[..., 1::2]] if deinterleave else [pairs]
    return rotate(torch.cat([*halves, plain], 2), call)


def _prolog(call: Operands, normed: Tensor, low: Tensor) -> Tensor:
    rope_dim = call.cos.shape[1]
    latent, key = project(call, call.kv_down, normed).tensor_split([-rope_dim], 1)
    write_cache(call.latent_cache, call.slots, rms_norm(latent, call.kv_norm, call.head_eps()))
    write_cache(call.rope_cache, call.slots, _rotated(call, key[:, None], call.deinterleave)[:, 0])
    query = project(call, call.q_up, low).unflatten(1, (call.heads, -1))
    plain, turning = query.tensor_split([-rope_dim], 2)
    return torch.cat([plain, _rotated(call, turning, call.deinterleave)], 2).to(call.dtype())


def _indexer(call: Operands, normed: Tensor, low: Tensor) -> Tensor:
    assert call.index_cache is not None

    gain, bias = call.index_norm.float(), call.index_norm_bias.float()
    key = F.layer_norm(project(call, call.index_k, normed), gain.shape, gain, bias, call.index_eps)
    slots = call.slots if call.index_slots is None else call.index_slots
    write_cache(
        call.index_cache, slots, _rotated(call, key[:, None], call.index_deinterleave)[:, 0]
    )
    query = project(call, call.index_q, low).unflatten(1, (-1, len(gain)))
    sequences = paged_rows.sequence_of_tokens(call)
    selected = paged_rows.select(
        call,
        _rotated(call, query, call.index_deinterleave),
        project(call, call.index_head, normed),
        call.index_cache,
        call.block_table[sequences],
        call.lengths if call.index_lengths is None else call.index_lengths,
    )
    if call.index_positions is not None:
        within = selected.clamp(0, call.index_positions.shape[1] - 1)
        selected = call.index_positions[sequences[:, None], within].where(selected >= 0, -1)
    return selected.int()


def _attention(call: Operands, query: Tensor, selected: Tensor | None) -> Tensor:
    dtype, heads, head_dim = query.dtype, *query.shape[1:]
    plain, turned = query.float().tensor_split([-call.rope_cache.shape[2]], 2)
    up = call.kv_up.values.float()
    if (adapter := call.kv_up.adapter) is not None:
        up = up + adapter.b.float() @ adapter.a.float() * adapter.scale
    key_up, value_up = up.unflatten(0, (heads, -1)).tensor_split([plain.shape[2]], 1)
    absorbed = torch.einsum("thd,hdr->thr", plain, key_up).to(dtype).float()
    table = call.block_table[paged_rows.sequence_of_tokens(call)]
    if selected is None:
        context = paged_rows.capacity(call.latent_cache, table)
        selected = torch.arange(context, device=query.device).expand(len(query), -1)
    mixed = []
    for rows in paged_rows.chunks(*selected.shape):
        positions = selected[rows].long()
        seen = (positions >= 0) & (positions < call.lengths[rows, None])
        latents, keys = (
            paged_rows.gather(cache, table[rows], positions, seen)
            for cache in (call.latent_cache, call.rope_cache)
        )
        scores = absorbed[rows] @ latents.mT + turned[rows] @ keys.mT
        scores = scores * call.score_scale(head_dim)
        if call.mask is not None:
            scores += call.mask[rows].gather(1, positions.clamp(0, call.mask.shape[1] - 1))[:, None]
        mixed.append(paged_rows.softmax(scores.masked_fill(~seen[:, None], -torch.inf)) @ latents)
    values = torch.einsum("thr,hdr->thd", torch.cat(mixed).to(dtype).float(), value_up)
    return values.flatten(1).to(dtype)


def _front(call: Operands) -> Tensor:
    inputs = _inputs(call)
    query = _prolog(call, *inputs)
    selected = call.selected if call.index_cache is None else _indexer(call, *inputs)
    return _attention(call, query, selected)


def relate_query_input(call: Operands, sizes: dict[str, int]) -> None:
    source = "q_rank" if given_together(call, "q_down_weight q_down_norm") else "hidden"
    reader = "q_up_weight" if "q_up_width" in sizes else "index_q_weight"
    require(
        sizes["q_input"] == sizes[source],
        f"{reader} has {sizes['q_input']} columns, and {source} is {sizes[source]}",
    )
    require(sizes["rope_dim"] % 2 == 0, f"cos has {sizes['rope_dim']} columns, an odd number")
    require(
        not (call.interleaved and (call.deinterleave or call.index_deinterleave)),
        "interleaved leaves RoPE's pairs where they are, and deinterleaving moves them: set one",
    )


def relate_index_heads(call: Operands, sizes: dict[str, int]) -> None:
    heads, width = sizes["index_heads"], sizes["index_dim"]
    require(
        sizes["index_width"] == heads * width,
        f"index_q_weight has {sizes['index_width']} rows, for {heads} index heads of {width}",
    )
    require(sizes["rope_dim"] <= width, f"cos is wider than an index head, which is {width}")
    require(
        1 <= call.top_k <= MOST_SELECTED, f"top_k must be 1 to {MOST_SELECTED} and is {call.top_k}"
    )
    sizes["top_k"] = call.top_k


def _relate_prolog(call: Operands, sizes: dict[str, int]) -> None:
    rank, rope_dim, width = sizes["kv_rank"], sizes["rope_dim"], sizes["q_up_width"]
    require(
        sizes["kv_down_width"] == rank + rope_dim,
        f"kv_down_weight has {sizes['kv_down_width']} rows, for caches of {rank} + {rope_dim}",
    )
    require(
        call.heads > 0 and width % call.heads == 0,
        f"heads is {call.heads}, which does not divide the {width} rows of q_up_weight",
    )
    sizes.update(heads=call.heads, head_dim=width // call.heads)
    require(sizes["head_dim"] > rope_dim, f"q_up_weight has heads no wider than cos, {rope_dim}")


def _relate_indexer(call: Operands, sizes: dict[str, int]) -> None:
    if given_together(call, _INDEXER):
        require(call.selected is None, "selected is given, and so index_cache must not be")
        relate_index_heads(call, sizes)
    for name in _INDEX_PAGING.split():
        require(
            call.index_cache is not None or getattr(call, name) is None,
            f"{name} is given, and so index_cache must be too",
        )


def _relate_attention(call: Operands, sizes: dict[str, int]) -> None:
    heads, rows, plain = sizes["heads"], sizes["kv_up_width"], sizes["head_dim"] - sizes["rope_dim"]
    require(plain > 0, f"query has heads no wider than rope_cache, {sizes['rope_dim']}")
    require(
        rows % heads == 0 and rows // heads > plain,
        f"kv_up_weight has {rows} rows, which are not {plain} for a key and then some for a value, "
        f"for each of {heads} heads",
    )
    width = rows - heads * plain
    require(
        sizes.setdefault("q_width", width) == width,
        f"o_weight has {sizes['q_width']} columns, and kv_up_weight gives {width} values",
    )


_PROLOG = "hidden attn_norm q_up_weight kv_down_weight kv_norm"
_WRITE = "cos sin latent_cache rope_cache slots"
_Q_DOWN = "q_down_weight q_down_norm q_down_bias"
_INDEXER = "index_q_weight index_k_weight index_norm index_norm_bias index_head_weight index_cache"
_INDEX_PAGING = "index_slots index_lengths index_mask index_positions"
_PROLOG_QUANTIZED = "attn_norm_bias q_down_weight_scale q_up_weight_scale kv_down_weight_scale"
_INDEX_QUANTIZED = "index_q_weight_scale index_k_weight_scale"
_FRONT = f"{_WRITE} block_table lengths heads"
_FRONT_OPTIONS = (
    f"query_starts mask {_Q_DOWN} kv_down_bias eps qk_eps scale deinterleave executor "
    f"{_INDEXER} top_k index_eps {_INDEX_PAGING} {_PROLOG_QUANTIZED} {_INDEX_QUANTIZED}"
)
_FRONT_RELATIONS = (relate_query_input, _relate_prolog, _relate_indexer, _relate_attention)

MLA_PROLOG = Contract(
    "mla_prolog",
    f"{_PROLOG} {_WRITE} heads",
    f"{_Q_DOWN} kv_down_bias eps qk_eps deinterleave executor {_PROLOG_QUANTIZED}",
    Spec("tokens heads head_dim"),
    lambda call: _prolog(call, *_inputs(call)),
    (relate_query_input, _relate_prolog),
    later=f"{ADAPTERS} interleaved",
)
LIGHTNING_INDEXER = Contract(
    "lightning_indexer",
    f"hidden attn_norm {_INDEXER} cos sin slots block_table lengths top_k",
    f"query_starts {_Q_DOWN} eps qk_eps index_eps executor index_mask index_positions "
    f"attn_norm_bias q_down_weight_scale {_INDEX_QUANTIZED}",
    Spec("tokens top_k", Kind.INDEX),
    lambda call: _indexer(call, *_inputs(call)),
    (relate_query_input, _relate_indexer),
    later=f"{ADAPTERS} interleaved index_deinterleave",
)
LATENT_ATTENTION = Contract(
    "latent_attention",
    "query kv_up_weight latent_cache rope_cache block_table lengths",
    "query_starts mask selected scale executor",
    Spec("tokens q_width"),
    lambda call: _attention(call, call.query, call.selected),
    (_relate_attention,),
    later=ADAPTERS,
)
MLA_FRONT = Contract(
    "mla_front",
    f"{_PROLOG} kv_up_weight {_FRONT}",
    _FRONT_OPTIONS,
    Spec("tokens q_width"),
    _front,
    _FRONT_RELATIONS,
    starts_layer=True,
    later=f"{ADAPTERS} interleaved selected",
)
MLA_BLOCK = Contract(
    "mla_block",
    f"{_PROLOG} kv_up_weight o_weight {_FRONT}",
    f"{_FRONT_OPTIONS} o_bias o_weight_scale residual",
    Spec("tokens hidden", Kind.FLOAT32),
    lambda call: with_residual(call, project(call, call.o, _front(call))),
    _FRONT_RELATIONS,
    starts_layer=True,
    later=f"{ADAPTERS} interleaved selected",
)

CONTRACTS = (MLA_PROLOG, LIGHTNING_INDEXER, LATENT_ATTENTION, MLA_FRONT, MLA_BLOCK)

"""DeepSeek V4's attention: a window of recent tokens, and entries that each pool `rate` of them.

One row of `kv_rank` elements is the key and the value of every head. RoPE turns neighbours among a
head's last `rope_dim` elements.

`counts` numbers a sequence's real tokens from 1, and is 0 for padding. A token's pooling inputs are
kept in `state_cache` at position `state_lengths - 1`. One whose count is a multiple of `rate` then
closes a group: it pools the last `rate` positions into entry `count // rate - 1`. Where the inputs
are twice an entry's width, it pools their second halves with the first halves of the group before.
A token sees the first `count // rate` entries, or the indexer's choice of them.
"""

import torch
from torch import Tensor

from ... import paged_rows
from ...checks import given_together, require
from ...operands import Compressor, Operands
from ...reference import project, rms_norm, turn, write_cache
from ...weights import expert
from .. import mla

COMPRESSOR = "pool_kv_weight pool_gate_weight pool_offsets pool_norm state_cache entry_cache"
COMPRESSOR_PAGING = "counts entry_cos entry_sin entry_table state_table state_lengths"
INDEXER = " ".join(
    ["index_q_weight index_head_weight", *(f"index_{n}" for n in COMPRESSOR.split())]
)


def _turn_tail(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x: [tokens, heads, width]"""
    plain, turning = x.tensor_split([x.shape[2] - cos.shape[1]], 2)
    return torch.cat([plain, turn(turning, cos, sin, interleaved=True)], 2)


def _compress(call: Operands, compressor: Compressor, normed: Tensor, sequences: Tensor) -> None:
    kv, gate, offsets, norm, states, entries = compressor
    counts, lengths, (rate, width) = call.counts, call.state_lengths, offsets.shape
    table, inputs = call.state_table[sequences], [project(call, x, normed) for x in (kv, gate)]
    slots = paged_rows.slots_of(states, table, lengths[:, None] - 1)[:, 0]
    write_cache(states, slots.where(counts > 0, -1), torch.cat(inputs, 1))

    groups, closes = width // len(norm), (counts > 0) & (counts % rate == 0)
    back, pooled = torch.arange(-groups * rate, 0, device=counts.device), []
    for rows in paged_rows.chunks(len(counts), len(back)):
        seen = closes[rows, None] & (counts[rows, None] + back >= 0)
        held = paged_rows.gather(states, table[rows], lengths[rows, None] + back, seen)
        values, gates = held.chunk(2, 2)
        gates = (gates + offsets.repeat(groups, 1)).masked_fill(~seen[..., None], -torch.inf)
        if groups == 2:
            values, gates = (
                torch.cat([x[:, :rate, : len(norm)], x[:, rate:, len(norm) :]], 1)
                for x in (values, gates)
            )
        pooled.append((paged_rows.softmax(gates.mT) * values.mT).sum(2))
    entry = rms_norm(torch.cat(pooled), norm, call.eps)[:, None]
    entry = _turn_tail(entry, call.entry_cos, call.entry_sin)[:, 0]
    table = call.entry_table[sequences]
    slots = paged_rows.slots_of(entries, table, counts[:, None] // rate - 1)[:, 0]
    write_cache(entries, slots.where(closes, -1), entry)


def _visible_entries(
    call: Operands, own: Compressor, normed: Tensor, low: Tensor, sequences: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's row of `entry_table`, and the entries that it sees, with -1 for none."""
    table, closed = call.entry_table[sequences], call.counts // len(own.offsets)
    _compress(call, own, normed, sequences)
    if (indexers := call.compressor(of_indexer=True)) is None:
        every = torch.arange(paged_rows.capacity(own.entry_cache, table), device=table.device)
        return table, every.where(every < closed[:, None], -1)
    _compress(call, indexers, normed, sequences)
    keys = indexers.entry_cache
    query = project(call, call.index_q, low).unflatten(1, (-1, keys.shape[2]))
    query, weights = _turn_tail(query, call.cos, call.sin), project(call, call.index_head, normed)
    return table, paged_rows.select(call, query, weights, keys, table, closed)


def attention(call: Operands, normed: Tensor) -> Tensor:
    """[tokens, hidden] -> fp32 [tokens, hidden]"""
    dtype, width, sequences = call.dtype(), len(call.kv_norm), paged_rows.sequence_of_tokens(call)
    assert call.q_down is not None
    low = rms_norm(project(call, call.q_down, normed), call.q_down_norm, call.eps)
    query = project(call, call.q_up, low).unflatten(1, (-1, width))
    query = rms_norm(query, query.new_ones(width), call.eps)
    query = _turn_tail(query, call.cos, call.sin).to(dtype).float()
    row = rms_norm(project(call, call.kv_down, normed), call.kv_norm, call.eps)
    write_cache(call.latent_cache, call.slots, _turn_tail(row[:, None], call.cos, call.sin)[:, 0])

    window = call.lengths[:, None] + torch.arange(-call.window, 0, device=query.device)
    sources = [(call.latent_cache, call.block_table[sequences], window)]
    if own := call.compressor():
        sources.append((own.entry_cache, *_visible_entries(call, own, normed, low, sequences)))
    mixed = []
    for rows in paged_rows.chunks(len(query), sum(at.shape[1] for _, _, at in sources)):
        seen = torch.cat([at[rows] >= 0 for _, _, at in sources], 1)
        held = torch.cat(
            [
                paged_rows.gather(c, table[rows], at[rows], at[rows] >= 0)
                for c, table, at in sources
            ],
            1,
        )
        scores = query[rows] @ held.mT * call.score_scale(width)
        if call.mask is not None:
            columns = window[rows].clamp(0, call.mask.shape[1] - 1)
            scores[..., : call.window] += call.mask[rows].gather(1, columns)[:, None]
        scores = scores.masked_fill(~seen[:, None], -torch.inf)
        sinks = call.sinks.float()[:, None].expand(len(scores), -1, 1)
        mixed.append(paged_rows.softmax(torch.cat([scores, sinks], 2))[..., :-1] @ held)

    attended = _turn_tail(torch.cat(mixed), call.cos, -call.sin).flatten(1)
    groups = attended.split(call.o_down.values.shape[1], 1)
    by_group = call.o_down._replace(values=call.o_down.values.unflatten(0, (len(groups), -1)))
    low_out = [project(call, expert(by_group, i), x) for i, x in enumerate(groups)]
    return project(call, call.o_up, torch.cat(low_out, 1))


def _relate_compressor(sizes: dict[str, int], prefix: str, entry: int) -> None:
    width = sizes[f"{prefix}pool_width"]
    require(
        width in (entry, 2 * entry),
        f"{prefix}pool_kv_weight has {width} rows, which is not once or twice an entry's {entry}",
    )
    require(
        sizes[f"2*{prefix}pool_width"] == 2 * width,
        f"{prefix}state_cache must hold {width} values and {width} gates a position",
    )


def relate(call: Operands, sizes: dict[str, int]) -> None:
    mla.relate_query_input(call, sizes)
    heads, width, group = sizes["heads"], sizes["kv_rank"], sizes["group_width"]
    require(1 <= call.window <= mla.MOST_SELECTED, f"window must be 1 to 2^20: {call.window}")
    require(sizes["rope_dim"] <= width, f"cos is wider than a head, which is {width}")
    require(
        sizes["kv_down_width"] == width,
        f"kv_down_weight has {sizes['kv_down_width']} rows, and latent_cache holds {width}",
    )
    require(
        sizes["q_up_width"] == heads * width,
        f"q_up_weight has {sizes['q_up_width']} rows, for {heads} sinks and heads of {width}",
    )
    require(
        heads * width % group == 0 and sizes["o_rank"] % (heads * width // group) == 0,
        f"o_down_weight is [{sizes['o_rank']}, {group}], which does not divide into groups of the "
        f"{heads * width} attended features",
    )
    if given_together(call, f"{COMPRESSOR} {COMPRESSOR_PAGING}"):
        _relate_compressor(sizes, "", width)
    if given_together(call, INDEXER):
        given_together(call, "index_entry_cache entry_cache")
        _relate_compressor(sizes, "index_", sizes["index_dim"])
        mla.relate_index_heads(call, sizes)

"""Joins an attention block and the feed-forward block after it into a layer's stages."""

from typing import Any, NamedTuple

from ..._contracts import dense, experts
from ..._contracts.contract import Contract
from ..._errors import DeclinedError, Reason
from ..plan import Named, Stage
from ..reading import Reading, joined
from . import feed_forward


class Attention(NamedTuple):
    """`front` ends before the output projection and `block` after it. Stages are (op, result)."""

    named: Named
    front: list[tuple[Contract, str]]
    block: Contract


def check_taken(named: Named, stages: list[Stage]) -> list[Stage]:
    for name in named:
        if not any(name in stage.contract.names for stage in stages):
            raise DeclinedError(Reason.PATTERN, f"{stages[-1].contract.name} takes no {name}")
    return stages


def _block(r: Reading, contract: Contract, named: Named, is_split: bool) -> list[Stage]:
    """What is added to the sum once comes from the first rank."""
    if is_split and r.split.rank:
        once = ("o_bias", "down_bias")
        named = {name: value for name, value in named.items() if name not in once}
        named["residual"] = False
    return check_taken(named, [Stage(contract, named, group=r.split.group if is_split else None)])


def stages(r: Reading, layer: Any, attention: Attention) -> list[Stage]:
    is_split = r.split.finish()
    back = feed_forward.read(r, layer)
    last = joined(r.norm(layer, "post_attention_layernorm", "mlp_norm"), back.named)
    if r.split.group is not None:
        block = experts.MOE_BLOCK if back.is_mixture else dense.MLP_BLOCK
        first = _block(r, attention.block, attention.named, is_split)
        return first + _block(r, block, last, back.is_split)
    named = joined(attention.named, last)
    if attention.block is dense.ATTENTION_BLOCK and not back.is_mixture:
        return check_taken(named, [Stage(dense.DECODE_LAYER, named)])
    front = [Stage(contract, named, result) for contract, result in attention.front]
    end = experts.OUTPUT_MOE if back.is_mixture else dense.OUTPUT_MLP
    return check_taken(named, [*front, Stage(end, named)])

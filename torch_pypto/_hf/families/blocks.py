"""Joins an attention block and the feed-forward block after it into a layer's stages."""

from typing import Any, NamedTuple

from ..._ops.contract import Contract
from ..._ops.families import gqa, moe
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import CacheSpec, LayerLayout
from . import feed_forward
from .layer import Named, Stage
from .reading import Reading, joined


class Attention(NamedTuple):
    """`front` ends before the output projection and `block` after it. Stages are (op, result)."""

    named: Named
    front: list[tuple[Contract, str]]
    block: Contract


def layout(r: Reading, specs: list[CacheSpec], window: int = 0) -> LayerLayout:
    assert r.device is not None
    return LayerLayout(tuple(specs), r.dtype, r.device, window)


def check_keeps_order(r: Reading, indexer: Any, *factors: str) -> None:
    """The ops leave out the factors of an indexer's scores, of which only the order counts."""
    for name in factors:
        if not r.value(indexer, name) > 0:
            raise DeclinedError(Reason.PATTERN, f"the indexer's {name} is not positive")


def check_taken(named: Named, stages: list[Stage]) -> list[Stage]:
    if others := set(named).difference(*(stage.contract.names for stage in stages)):
        raise DeclinedError(Reason.PATTERN, f"{stages[-1].contract.name} takes no {min(others)}")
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
        block = moe.MOE_BLOCK if back.is_mixture else gqa.MLP_BLOCK
        first = _block(r, attention.block, attention.named, is_split)
        return first + _block(r, block, last, back.is_split)
    named = joined(attention.named, last)
    if attention.block is gqa.ATTENTION_BLOCK and not back.is_mixture:
        return check_taken(named, [Stage(gqa.DECODE_LAYER, named)])
    front = [Stage(contract, named, result) for contract, result in attention.front]
    end = moe.OUTPUT_MOE if back.is_mixture else gqa.OUTPUT_MLP
    return check_taken(named, [*front, Stage(end, named)])

"""Joins an attention block and the feed-forward block after it into a layer's stages."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._ops.contract import Contract
from ..._ops.families import gqa, moe
from ..._ops.operands import Operands
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import CacheSpec, LayerLayout
from . import feed_forward
from .layer import Layer, Stage
from .reading import Reading, joined


class Decoder(NamedTuple):
    """One of transformers' classes, and what reads its layers.

    `counts_key` is set where its masks count tokens, and it keeps more than keys and values.
    """

    name: str
    model_type: str
    read: Callable[[Reading, Any], Layer]
    counts_key: str | None = None


class Attention(NamedTuple):
    """The ways to run it. `front` is (op, result), and ends before the output projection.

    `block` makes stages that end after it, and `whole` goes on through an MLP.
    """

    call: Operands
    front: list[tuple[Contract, str]]
    block: Callable[[Reading, Operands, bool], list[Stage]]
    whole: Contract | None = None


def layout(r: Reading, specs: list[CacheSpec], window: int = 0) -> LayerLayout:
    assert r.device is not None
    rank = r.split.rank if r.split.group is not None and specs[0].heads else 0
    return LayerLayout(tuple(specs), r.dtype, r.device, window, rank=rank)


def check_keeps_order(r: Reading, indexer: Any, *factors: str) -> None:
    """The ops leave out the factors of an indexer's scores, of which only the order counts."""
    for name in factors:
        if not r.value(indexer, name) > 0:
            raise DeclinedError(Reason.PATTERN, f"the indexer's {name} is not positive")


def _centering(r: Reading) -> Operands:
    return Operands(zero_centered=True) if r.zero_centered else Operands()


def input_norm(r: Reading, layer: Any) -> Operands:
    gain, eps, bias = r.norm(layer, "input_layernorm", takes_bias=True)
    return Operands(attn_norm=gain, attn_norm_bias=bias, eps=eps) | _centering(r)


def taking(
    r: Reading, call: Operands, *ops: tuple[Contract, str], group: Any = None
) -> list[Stage]:
    """A stage for each (op, result). Declines unless they take all of `call` between them."""
    given = {name for name, value in vars(call).items() if value is not None}
    if others := given.difference(*(contract.taken for contract, _ in ops)):
        raise DeclinedError(Reason.PATTERN, f"{ops[-1][0].name} takes no {min(others)}")
    r.check_dtypes(call)
    return [Stage(contract, call, result, group) for contract, result in ops]


def summed(contract: Contract, r: Reading, call: Operands, is_split: bool) -> list[Stage]:
    """A block of a split layer. What is added to the sum once comes from the first rank."""
    if is_split and r.split.rank:
        call |= Operands.of({"o_bias": None, "down_bias": None, "residual": False}.items())
    return taking(r, call, (contract, "hidden"), group=r.split.group if is_split else None)


def stages(r: Reading, layer: Any, attention: Attention) -> list[Stage]:
    is_split = r.split.finish()
    back = feed_forward.read(r, layer)
    gain, eps, bias = r.norm(layer, "post_attention_layernorm", takes_bias=True)
    last = Operands(mlp_norm=gain, mlp_norm_bias=bias, eps=eps) | _centering(r) | back.call
    if r.split.group is not None:
        block = moe.MOE_BLOCK if back.is_mixture else gqa.MLP_BLOCK
        return attention.block(r, attention.call, is_split) + summed(block, r, last, back.is_split)
    call = joined(attention.call, last)
    if attention.whole is not None and not back.is_mixture:
        return taking(r, call, (attention.whole, "hidden"))
    end = moe.OUTPUT_MOE if back.is_mixture else gqa.OUTPUT_MLP
    return taking(r, call, *attention.front, (end, "hidden"))

"""What each kernel keeps of every token between its loops. Importable without PyPTO.

They are arguments, after the spec's own. PyPTO 0.2.0 makes every slot of its workspace as large as
the largest static temporary, so one with a dynamic axis would overrun its slot, and a static one
would be reserved hundreds of times.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from .selection import selection_width
from .spec import KernelSpec, Parameter, bundle_for

Shapes = dict[str, tuple[int, ...]]


class Temporary(NamedTuple):
    name: str
    of_a_token: tuple[int, ...]  # the shape. Tokens follow one another along `axis`
    dtype: str = ""  # the model's, until `temporaries` fills it in
    axis: int = 0

    def shape(self, tokens: int) -> list[int]:
        return [n * tokens if axis == self.axis else n for axis, n in enumerate(self.of_a_token)]

    def parameter(self, spec: KernelSpec) -> Parameter:
        shape = self.shape(0 if spec.chunked else spec.rows)
        return Parameter(self.name, self.dtype, tuple(n or None for n in shape))


def _selection(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    yield Temporary("index_weights", (1, shapes["index_head_weight"][0]), "float32")
    if spec.op != "lightning_indexer":
        yield Temporary("selected_rows", (1, selection_width(spec.top_k)), "int32")
        yield Temporary("selected_bias", (1, selection_width(spec.top_k)), "float32")


def _dense(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    decodes = "query_tiles" not in shapes
    if "q_weight" in shapes:
        each = spec.heads if decodes else 1
        for name in ("query", "attended"):
            yield Temporary(name, (each, shapes["q_weight"][0] // each))
    if decodes and (bundle := bundle_for(spec)) > 1:
        yield Temporary("spread", (1, spec.heads, bundle * spec.head_dim))


def _latent(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    if "index_cache" in shapes:
        yield Temporary(
            "index_query", (1, shapes["index_head_weight"][0], shapes["index_cache"][1])
        )
        yield from _selection(spec, shapes)
    if "kv_up_weight" in shapes:
        rank = shapes["latent_cache"][1]
        yield Temporary("absorbed", (1, spec.heads * rank))
        yield Temporary("mixed", (spec.heads, rank), axis=1)
        if "query" not in shapes:
            yield Temporary("query", (1, spec.heads, spec.head_dim))
    if "o_weight" in shapes:
        yield Temporary("attended", (1, shapes["o_weight"][1]))


def _hyper(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    assert spec.mixing is not None
    yield Temporary("mixes", (1, shapes["mix_weight"][0]), "float32")
    if spec.op in ("hyper_attention", "hyper_moe", "hyper_write"):
        yield Temporary("carried", (1, shapes["streams"][1]), "float32")
        yield Temporary("shares", (1, spec.mixing.streams), "float32")
    if spec.op == "hyper_attention":
        width = shapes["latent_cache"][1]
        yield Temporary("low_query", (1, shapes["q_down_weight"][0]))
        yield Temporary("query", (1, spec.heads * width))
        yield Temporary("mixed", (spec.heads, width))
        yield Temporary("low_output", (1, shapes["o_down_weight"][0]))
    if spec.top_k:
        yield Temporary("index_query", (1, shapes["index_q_weight"][0]))
        yield from _selection(spec, shapes)


@cache
def temporaries(spec: KernelSpec) -> tuple[Temporary, ...]:
    shapes = {name: tuple(n or 0 for n in shape) for name, _, shape in spec.parameters}
    found = [Temporary("unread", (1, 8), "float32")] if spec.chunked else []
    if "streams" in shapes:
        found += _hyper(spec, shapes)
    elif "latent_cache" in shapes or "index_cache" in shapes:
        found += _latent(spec, shapes)
    elif "block_table" in shapes:
        found += _dense(spec, shapes)
    elif "final_norm" in shapes:
        dtype = "float32" if "head_weight_scale" in shapes else ""
        found.append(Temporary("normed", (1, shapes["hidden"][1]), dtype))
    return tuple(each._replace(dtype=each.dtype or spec.parameters[0].dtype) for each in found)

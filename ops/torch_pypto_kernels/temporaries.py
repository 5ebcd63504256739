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
    """[tokens * each, *rest]"""

    name: str
    rest: tuple[int, ...]
    dtype: str = ""  # the model's, until `temporaries` fills it in
    each: int = 1

    def parameter(self, spec: KernelSpec) -> Parameter:
        rows = None if spec.chunked else spec.rows * self.each
        return Parameter(self.name, self.dtype, (rows, *self.rest))


def _selection(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    yield Temporary("index_weights", shapes["index_head_weight"][:1], "float32")
    if spec.op != "lightning_indexer":
        yield Temporary("selected_rows", (selection_width(spec.top_k),), "int32")
        yield Temporary("selected_bias", (selection_width(spec.top_k),), "float32")


def _dense(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    decodes = "query_tiles" not in shapes
    if "q_weight" in shapes:
        each = spec.heads if decodes else 1
        for name in ("query", "attended"):
            yield Temporary(name, (shapes["q_weight"][0] // each,), each=each)
    if decodes and (bundle := bundle_for(spec)) > 1:
        yield Temporary("spread", (spec.heads, bundle * spec.head_dim))


def _latent(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    if "index_cache" in shapes:
        yield Temporary("index_query", (shapes["index_head_weight"][0], shapes["index_cache"][1]))
        yield from _selection(spec, shapes)
    if "kv_up_weight" in shapes:
        rank = shapes["latent_cache"][1]
        yield Temporary("absorbed", (spec.heads * rank,))
        yield Temporary("mixed", (rank,), each=spec.heads)
        if "query" not in shapes:
            yield Temporary("query", (spec.heads, spec.head_dim))
    if "o_weight" in shapes:
        yield Temporary("attended", shapes["o_weight"][1:])


def _hyper(spec: KernelSpec, shapes: Shapes) -> Iterator[Temporary]:
    assert spec.mixing is not None
    yield Temporary("mixes", shapes["mix_weight"][:1], "float32")
    if spec.op != "hyper_head":
        yield Temporary("carried", shapes["streams"][1:], "float32")
        yield Temporary("shares", (spec.mixing.streams,), "float32")
    if spec.op == "hyper_attention":
        width = shapes["latent_cache"][1]
        yield Temporary("low_query", shapes["q_down_weight"][:1])
        yield Temporary("query", (spec.heads * width,))
        yield Temporary("mixed", (width,), each=spec.heads)
        yield Temporary("low_output", shapes["o_down_weight"][:1])
    if spec.top_k:
        yield Temporary("index_query", shapes["index_q_weight"][:1])
        yield from _selection(spec, shapes)


@cache
def temporaries(spec: KernelSpec) -> tuple[Temporary, ...]:
    shapes = {name: tuple(n or 0 for n in shape) for name, _, shape in spec.parameters}
    found: list[Temporary] = []
    if "streams" in shapes:
        found += _hyper(spec, shapes)
    elif "latent_cache" in shapes or "index_cache" in shapes:
        found += _latent(spec, shapes)
    elif "block_table" in shapes:
        found += _dense(spec, shapes)
    elif "final_norm" in shapes:
        dtype = "float32" if "head_weight_scale" in shapes else ""
        found.append(Temporary("normed", shapes["hidden"][1:], dtype))
    return tuple(each._replace(dtype=each.dtype or spec.parameters[0].dtype) for each in found)

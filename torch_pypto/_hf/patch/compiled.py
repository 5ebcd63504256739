"""A step on a PagedCache under torch.compile.

Taking pages depends on values and replaces tensors, neither of which a graph can hold. So the graph
calls a private op, which finds the cache and the decoder by their handles and runs the layers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._runtime.errors import Refusal
from .. import handles
from . import passes, tracing
from .metadata import cos_and_sin
from .passes import DecoderCall, ForwardPass
from .plan import Plan
from .settings import Settings


def _ropes(plan: Plan) -> list[Any]:
    return [group.layer.rope for group in plan.groups]


def _layers(
    cache: Tensor,
    decoder: Tensor,
    first: int,
    stop: int,
    hidden: Tensor,
    tables: list[Tensor],
    mask: Tensor | None,
    ids: Tensor | None,
) -> Tensor:
    """`tables` has cos and sin for each group of layers."""
    held, forward = handles.find(cache), handles.find(decoder)
    if first == 0:
        plan = forward.current(held, hidden.dtype)
        call = DecoderCall(held, hidden.shape[0], hidden.shape[1], False, mask, {})
        made = passes.obstacle(plan, call) or passes.on_pages(
            forward.settings, plan, call, False, forward.module().rotary_emb
        )
        if isinstance(made, Refusal):
            raise ValueError(f"a compiled step cannot use this PagedCache, as {made}")
        held.compiled_pass = made
    run, held.compiled_pass = held.compiled_pass, None
    if run is None or not held.is_writing(run.reservation):
        raise ValueError("a hook rearranged the PagedCache within a compiled step")
    pairs = dict(zip(_ropes(run.plan), zip(tables[::2], tables[1::2], strict=True), strict=True))
    given = {"position_embeddings": pairs.get(None, pairs), "input_ids": ids}
    out = run.layers(first, stop, hidden, given)
    if stop < len(run.plan.members):
        held.compiled_pass = run
    else:
        run.finish()
    return out


# It is declared to write the cache's handle, which keeps its calls in order and in the graph.
_library = torch.library.Library("_torch_pypto", "FRAGMENT")
_library.define("paged_layers" + torch.library.infer_schema(_layers, mutates_args=["cache"]))
_library.impl("paged_layers", _layers, "CompositeExplicitAutograd")
torch.library.register_fake(
    "_torch_pypto::paged_layers",
    lambda cache, decoder, first, stop, hidden, *rest: hidden.new_empty(hidden.shape),
    lib=_library,
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _will_change(decoder: Tensor, dtype: torch.dtype, index: int) -> bool:
    return tracing.will_change(handles.find(decoder).traced[dtype].members[index].watch)


class CompiledPass(ForwardPass):
    def __init__(
        self, settings: Settings, plan: Plan, call: DecoderCall, is_closed: bool, decoder: Tensor
    ) -> None:
        super().__init__(settings, plan, call, is_closed)
        self.decoder = decoder

    def still_holds(self, index: int, hidden: Any, kwargs: Mapping[str, Any]) -> bool:
        if not self.call.cache.is_paged or not super().still_holds(index, hidden, kwargs):
            return False
        # After a graph break, Dynamo may leave this to Python.
        is_traced = torch.compiler.is_dynamo_compiling()
        return not (is_traced and _will_change(self.decoder, hidden.dtype, index))

    def layers(self, first: int, stop: int, hidden: Tensor, kwargs: Mapping[str, Any]) -> Tensor:
        given, ids = kwargs["position_embeddings"], kwargs.get("input_ids")
        own = [given if rope is None else given[rope] for rope in _ropes(self.plan)]
        tables = [x for each in own for x in cos_and_sin(each)]
        return torch.ops._torch_pypto.paged_layers(
            self.call.cache._handle, self.decoder, first, stop, hidden, tables, self.call.mask, ids
        )

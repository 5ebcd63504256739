"""A step of transformers' continuous batching, on the pages that it manages."""

from typing import Any

import torch
from torch import Tensor

from .._errors import Reason, Refusal
from . import compat
from .plan import Layer, Named
from .settings import Settings
from .step import Step, cache_arguments


class BatchingStep(Step):
    """`kwargs` are the model's, and describe the requests that are packed into its one row."""

    def __init__(self, settings: Settings, each: int, cache: Any, kwargs: dict[str, Any]) -> None:
        super().__init__(settings, 1, each)
        self.cache, self.kwargs = cache, kwargs
        self._by_allocator: dict[int, Named] = {}

    def declines(self, layer: Layer) -> Refusal | None:
        if (
            compat.batching_allocator(self.cache, layer.index) is None
            or layer.stores[0].heads is None
            or self.kwargs.get("block_table") is not None
        ):
            return Refusal(
                Reason.CACHE,
                "generate_batch keeps this layer's cache in a form that the ops do not read",
            )
        return None

    def from_cache(self, layer: Layer, like: Tensor, mask: Tensor | None) -> Named:
        allocator = compat.batching_allocator(self.cache, layer.index)
        if allocator.index not in self._by_allocator:
            self._by_allocator[allocator.index] = self._paging(allocator)
        pages = allocator.get_cache_for_block_table(layer.index)
        return self._by_allocator[allocator.index] | cache_arguments(layer.stores, pages)

    def _paging(self, allocator: Any) -> Named:
        given, size = self.kwargs, allocator.tokens_per_page
        slots, rows = given["write_index"][allocator.index], given["read_index"][allocator.index]
        rows = rows if rows.numel() else slots  # no request has a past
        query_starts, key_starts = (
            given["cu_seq_lens_q"],
            given["cu_seq_lens_k"][allocator.layer_type],
        )
        firsts = torch.arange(
            0, given["max_length_k"][allocator.layer_type], size, device=rows.device
        )
        table = rows[(key_starts[:-1, None] + firsts).clamp(max=len(rows) - 1)] // size

        # Tokens past the last request only pad the batch to a fixed size, and see nothing.
        token = torch.arange(self.each, device=rows.device)
        request = (token[:, None] >= query_starts[1:-1]).sum(1)
        remaining = query_starts[1:][request] - token
        lengths = (key_starts.diff()[request] - remaining + 1) * (remaining > 0)
        paging = {"slots": slots, "block_table": table, "lengths": lengths, "window": 0}
        if given["max_length_q"] == 1 and len(table) == self.each:
            return paging
        query_starts = torch.cat([query_starts[:-1], query_starts.new_full((1,), self.each)])
        return paging | {"query_starts": query_starts}

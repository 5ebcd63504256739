"""What a kernel computes, without compiling it: for tests of what happens around the launch."""

import torch

from tests.helpers.calls import UNSPLIT
from torch_pypto._executors.ascend import sim
from torch_pypto._ops.families import CONTRACTS
from torch_pypto._ops.operands import Operands


def by_reference(spec, tensors):
    """Computes what the kernel does from its own arguments, faster than the interpreter."""
    contract, named = CONTRACTS[spec.op], dict(tensors)
    out = named.pop("out")
    tokens = len(named["lengths" if "lengths" in named else "hidden"])
    for name in ("hidden", "attended", "cos", "sin", "slots", "lengths"):
        if name in named:
            named[name] = named[name][:tokens].flatten(1)
    for name in named:
        if name.endswith(("_norm", "_bias")):
            named[name] = named[name][0]
        elif name.endswith("_scale"):
            named[name] = named[name].T
    if "key_cache" in named:
        # Without `page` the kernel only writes, for which any page size will do.
        size = len(named["page"]) if "page" in named else 1
        for name in ("key_cache", "value_cache"):
            if spec.head_major:
                named[name] = named[name].view(-1, spec.kv_heads, size, spec.head_dim)
                named[name] = named[name].transpose(1, 2)
            else:
                named[name] = named[name].view(-1, size, spec.kv_heads, spec.head_dim)
        if "slots" in named:
            row, rows = named["slots"][:, 0], size * (spec.kv_heads if spec.head_major else 1)
            named["slots"] = (row // rows * size + row % rows).where(row >= 0, -1)
    if "lengths" in named:
        named["lengths"] = named["lengths"][:, 0]
    if "query" in named:
        named["query"] = named["query"].view(-1, spec.heads, spec.head_dim)[:tokens]
    if "query_tiles" in named:
        sequence, _, live, *_ = named["query_tiles"].T
        counts = torch.zeros(len(named["block_table"]) + 1, dtype=live.dtype)
        named["query_starts"] = counts.index_add(0, sequence + 1, live).cumsum(0)
    elif "query_starts" in contract.required:
        named["query_starts"] = torch.arange(tokens + 1)
    named |= {f"{name}_adapter_scale": scale for name, scale in spec.adapters}
    named["adapters"] = None
    result = contract.reference(contract.take(Operands.of((vars(spec) | named).items())))
    out.view(-1)[: result.numel()] = result.flatten()


def compute(spec, tensors):
    (by_reference if spec.op in UNSPLIT else sim.interpret)(spec, tensors)

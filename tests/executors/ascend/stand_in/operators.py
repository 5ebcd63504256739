"""Replaces CANN's ATen operators with the host's. Memory, views and transfers stay torch_npu's."""

import collections
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import device

# torch_npu does these itself, with nothing but the runtime.
_OWN = (
    *("empty", "empty_like", "empty_strided", "new_empty_strided", "resize_", "resize_as_", "set_"),
    *("as_strided_", "contiguous", "is_set_to", "record_stream", "is_pinned", "_pin_memory"),
    *("_to_copy", "copy_", "_copy_from_and_resize", "_local_scalar_dense", "_lazy_clone"),
)

_library = torch.library.Library("aten", "IMPL")
_transfer = torch.library.get_kernel("aten::copy_", "PrivateUse1")
calls = collections.Counter()


def _host_call(op, args, kwargs):
    return op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def _needs_values(op, args):
    """Whether the result's shape, or a number that it returns, waits for the card."""
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))


def _operator(op, *args, **kwargs):
    calls[op.overloadpacket.__name__] += 1
    tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    card = next((each.device for each in tensors if each.is_npu), None) or kwargs["device"]
    card = torch.empty(0, device=card).device
    inputs = device.on_host((args, kwargs))
    if _needs_values(op, args):
        torch.npu.current_stream(card).synchronize()
        return tree_map_only(torch.Tensor, lambda x: x.to(card), _host_call(op, *inputs))
    if op._schema.is_mutable:
        outs = [kwargs[each.name] for each in op._schema.arguments if each.is_out]
        if outs:
            blank = tree_map_only(torch.Tensor, torch.zeros_like, inputs)
            for out, like in zip(outs, tree_leaves(_host_call(op, *blank)), strict=True):
                out.resize_(like.shape)
        device.enqueue(card, partial(_host_call, op, *device.on_host((args, kwargs))))
        return tuple(outs) if len(outs) > 1 else (outs or args)[0]
    likes = _host_call(op, *tree_map_only(torch.Tensor, torch.zeros_like, inputs))
    results = tree_map_only(torch.Tensor, lambda x: x.new_empty(x.shape, device=card), likes)
    targets = tree_leaves(device.on_host(results))

    def work():
        for target, value in zip(targets, tree_leaves(_host_call(op, *inputs)), strict=True):
            target.copy_(value)

    device.enqueue(card, work)
    return results


def _copy(keys, target, source, non_blocking=False):
    if target.device == source.device:
        return _operator(torch.ops.aten.copy_.default, target, source)
    if target.is_npu and source.is_npu:  # the stand-in's cards have no link between them
        source = source.cpu()
    calls["upload" if target.is_npu else "download"] += 1
    # What is left to torch_npu is one plain transfer, which needs no operator.
    source = source.to(target.dtype).expand_as(target).contiguous()
    if target.is_contiguous():
        return _transfer.call_boxed(keys, target, source, non_blocking)
    return target.copy_(source.to(target.device, non_blocking=non_blocking))


def install():
    with warnings.catch_warnings(action="ignore"):  # that kernels are being overridden
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            space, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            if space != "aten" or packet in _OWN or not hasattr(torch.ops.aten, packet):
                continue
            op = getattr(getattr(torch.ops.aten, packet), overload or "default", None)
            if op is not None and not op.is_view:
                _library.impl(op, partial(_operator, op), "PrivateUse1", allow_override=True)
        _library.impl("copy_", _copy, "PrivateUse1", with_keyset=True, allow_override=True)

"""A rank's model from its config alone. Each weight has its shape and dtype, and no memory."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from ..._ops.weights import Weight
from ..architecture import skeleton_of
from ..parallel import check_divides, is_split
from . import experts, rounding
from .arranging import arrange
from .lazy import Held, Lazy
from .modules import QuantizedExperts, frozen, quantized_twin
from .quantizing import checked_twin, choose
from .readers import Checkpoint
from .readers.files import Stored
from .readers.parts import blocks
from .readers.projections import Coding, Expected, Projection, Scales


def _unread(*_: slice) -> NoReturn:
    raise RuntimeError("a mock-up has no files")


def _projection(name: str, outputs: int, inputs: int, coding: Coding) -> Projection:
    group = coding.group or inputs
    scales = Scales(_unread, coding.scale_dtype, (outputs, blocks(inputs, group)), 1, group)
    order = partial(torch.arange, inputs) if coding.has_order else None
    return Projection(name, coding.format, outputs, inputs, _unread, scales, order)


def _matrices(name: str, module: Any) -> Iterator[tuple[str, list[str], int, int]]:
    """Each of its weights, with the names, outputs and inputs of the projections in that."""
    if quantized_twin(module) is not QuantizedExperts:
        yield f"{name}.weight", [name], module.out_features, module.in_features
        return
    for stack, names in experts.stacks(name, len(module.down_proj)).items():
        _, rows, inputs = getattr(module, stack).shape
        yield f"{name}.{stack}", [*chain.from_iterable(names)], rows // len(names[0]), inputs


def _checkpoint(skeleton: Any, coded: Expected | int | None) -> Checkpoint:
    state, projections = skeleton.state_dict(), dict[str, Projection]()
    chosen = choose(skeleton, (), lm_head=callable(coded))
    for name, module in chosen.items() if coded else ():
        for weight, names, outputs, inputs in _matrices(name, module):
            if isinstance(coded, int):
                checked_twin(name, module, form := rounding.format_with(coded))
                scale = rounding.blank(state[weight], form, skeleton.dtype).scale
                assert scale is not None
                coding: Coding | None = Coding(form, scale.dtype, inputs // scale.shape[-1])
            else:
                coding = coded and coded(names[0])
            if coding:
                del state[weight]
                projections |= {x: _projection(x, outputs, inputs, coding) for x in names}
    if skeleton.config.tie_word_embeddings:
        state.pop("lm_head.weight", None)
    tensors = {n: Stored(n, x.dtype, tuple(x.shape), Path(), 0) for n, x in state.items()}
    return Checkpoint(Path(), projections, tensors)


@contextmanager
def _meshes(ranks: int) -> Iterator[Any]:
    """As transformers makes them, but on no card, and with ranks that exist only in name."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers.distributed.utils import TransformersDeviceMesh

    def mesh(*names: str) -> Any:
        names = ("pp", "dp_replicate", *names)
        return init_device_mesh("cpu", (1, 1, 1, ranks), mesh_dim_names=names)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield TransformersDeviceMesh(mesh("fsdp", "tp"), mesh("efsdp", "ep"))
    finally:
        dist.destroy_process_group()


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_split(tensor) else tensor


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _fill(model: nn.Module) -> None:
    """Replaces the meta tensors, which `patch` declines."""
    wide = model._get_dtype_plan(model.dtype)  # type: ignore[operator]
    for owner, module in model.named_modules():
        for name, like in (*module._parameters.items(), *module._buffers.items()):
            if like is None:
                continue
            is_wide = like.is_floating_point() and any(x in f"{owner}.{name}" for x in wide)
            own: Any = _zeros(local(like).shape, torch.float32 if is_wide else like.dtype)
            if is_split(split := like):
                whole = {"shape": like.shape, "stride": like.stride()}
                own = type(like).from_local(own, split.device_mesh, split.placements, **whole)
            setattr(module, name, frozen(own) if name in module._parameters else own)


def _beside(held: Held, share: Sequence[int]) -> dict[str, Lazy]:
    """Of the rank that has the most scales: a share that cuts a group has smaller ones."""
    (*rows, width), whole = share, held.values().shape[-1]
    starts = range(0, whole, width)
    found = (held.beside(*map(slice, rows), slice(x, x + width)) for x in starts)
    return max(found, key=lambda parts: math.prod(parts["_scale"].shape))


@contextmanager
def mock_up(
    config: Any, coded: Expected | int | None, split: Any, **arguments: Any
) -> Iterator[Any]:
    """With the largest share of each weight. `arguments` are `from_config`'s.

    `coded` says how a checkpoint holds each projection, or is the bits that `quantize` is given.
    `split` is a DistributedConfig or None.
    """
    if split is not None:
        check_divides(config, split)
    model = skeleton_of(copy.deepcopy(config), **arguments)
    quantized = arrange(_checkpoint(model, coded), model, split).quantized
    for name, weights in quantized.items():
        blanks = {}
        for weight, held in weights.items():
            values = held.values()
            codes = torch.empty(values.shape, dtype=values.dtype, device="meta")
            blanks[weight] = Weight(held.first.format, codes)
        twin: Any = quantized_twin(module := model.get_submodule(name))
        twin.hold(module, blanks)
    head = model.get_output_embeddings()
    head.weight = frozen(head.weight.detach())  # a plan splits it apart from a tied embedding
    with nullcontext() if split is None else _meshes(split.tp_size) as meshes:
        if split is not None:
            model = model.maybe_distribute_model(model, split, meshes)
        _fill(model)
        for name, weights in quantized.items():
            module = model.get_submodule(name)
            for weight, held in weights.items():
                for suffix, lazy in _beside(held, local(getattr(module, weight)).shape).items():
                    setattr(module, weight + suffix, frozen(_zeros(lazy.shape, lazy.dtype)))
        if model.config.tie_word_embeddings:
            head.weight = model.get_input_embeddings().weight
        yield model.eval()

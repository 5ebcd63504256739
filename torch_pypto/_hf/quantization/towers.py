"""The tensors of a checkpoint with a vision tower, as transformers names them and lays them out."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .readers import Checkpoint
from .readers.files import State, Stored


class _Converted(Stored):
    """It has the model's shape, which is not that in the file."""

    part: Callable[..., Tensor]

    def read(self, *index: slice) -> Tensor:
        return self.part(*index)


def _converted(stored: Stored, shape: torch.Size, read: Callable[..., Tensor]) -> Stored:
    found = _Converted(*stored._replace(shape=tuple(shape)))
    found.part = read
    return found


def _transposed(stack: Stored, *index: slice) -> Tensor:
    """Reads only the experts that are asked for, where transformers' converter would read all."""
    experts, rows, columns = (*index, *[slice(None)] * 3)[:3]
    return stack.read(experts, columns, rows).mT.contiguous()


def _split(name: str, stored: Stored, rule: Any, pattern: str, skeleton: Any) -> dict[str, Stored]:
    """The tensors that one of transformers' converters makes of this one."""

    def convert(tensor: Tensor) -> State:
        own = copy.deepcopy(rule)
        own.add_tensor(name, stored.name, pattern, lambda: tensor)
        return own.convert(name, model=skeleton, config=skeleton.config)

    def read(target: str, *index: slice) -> Tensor:
        return convert(stored.read())[target][index].contiguous()

    parts = convert(torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
    return {x: _converted(stored, like.shape, partial(read, x)) for x, like in parts.items()}


def as_the_model_has_it(checkpoint: Checkpoint, skeleton: Any) -> Checkpoint:
    """Experts that are stored apart stay apart."""
    if not any("language_model." in name for name in checkpoint.tensors):
        return checkpoint
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, wanted = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    splits = {
        rule.source_patterns[0]: rule
        for rule in rules
        if isinstance(rule, WeightConverter) and len(rule.target_patterns) > 1
    }

    def renamed(name: str) -> tuple[str, str | None]:
        return rename_source_key(name, renamings, [*splits.values()], "model", wanted)

    def tensors() -> Iterator[tuple[str, Stored]]:
        for old, stored in checkpoint.tensors.items():
            name, pattern = renamed(old)
            like = wanted.get(name)
            is_stack = like is not None and like.dim() == 3 and ".experts." in name
            if pattern is not None:
                yield from _split(name, stored, splits[pattern], pattern, skeleton).items()
            elif is_stack and like.shape != stored.shape == like.mT.shape:  # as Qwen3-VL's are
                yield name, _converted(stored, like.shape, partial(_transposed, stored))
            else:
                yield name, stored

    projections = {
        renamed(f"{name}.weight")[0].removesuffix(".weight"): projection
        for name, projection in checkpoint.projections.items()
    }
    return checkpoint._replace(projections=projections, tensors=dict(tensors()))

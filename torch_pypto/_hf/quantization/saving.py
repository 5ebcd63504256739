"""Writes a quantised model as a compressed-tensors checkpoint: all of it, or nothing."""

import copy
import inspect
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack
from transformers import PreTrainedModel

from ..._ops.weights import FLOAT, FORMATS, Weight, expert
from ..parallel import is_split
from . import experts, writing
from .modules import QuantizedExperts, QuantizedLinear, quantized_twin
from .readers.files import State
from .staging import check_is_free, staged

# Those of `save_pretrained` that leave the files' names and format as readers expect them.
_OPTIONS = ("is_main_process", "max_shard_size", "state_dict", "token")


def _options(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`save_pretrained`'s arguments after the folder, by name."""
    signature = inspect.signature(PreTrainedModel.save_pretrained)
    given = signature.bind(model, "", *args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    defaults = {"safe_serialization": True} | {
        n: p.default for n, p in signature.parameters.items()
    }
    for name, value in list(given.items())[2:]:
        if name == "push_to_hub" and value:
            raise ValueError("save a quantised model first, and then upload the folder")
        if name not in _OPTIONS and value != defaults.get(name):
            raise ValueError(f"a quantised model cannot be saved with {name}={value!r}")
    return {name: given[name] for name in _OPTIONS if given.get(name) is not None}


def _check_fits_the_format(model: Any, state: State) -> None:
    if any(map(is_split, model.parameters())):
        raise ValueError("a quantised model that is split over ranks cannot be saved")
    own = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
    if own != {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}:
        raise ValueError("state_dict must have all the tensors of a quantised model, as they are")
    if not model.can_generate() and any(type(each) is QuantizedExperts for each in model.modules()):
        raise ValueError("quantised experts load only in a causal language model: save all of it")
    with torch.device("meta"):
        known = type(model)(copy.deepcopy(model.config)).state_dict()
    for name in state:
        if name.endswith(".bias") and name not in known:
            raise writing.added_bias(name)


def _alias(view: Tensor) -> Tensor:
    """transformers would copy all tensors that share a storage, and so hold the experts twice."""
    return from_dlpack(view) if view.is_cpu else view


def _take(state: State, module: nn.Module, owner: str, name: str) -> Weight:
    form = FORMATS[getattr(module, f"{name}_format", FLOAT.name)]
    scale, order = (state.pop(f"{owner}.{name}_{part}", None) for part in ("scale", "order"))
    return Weight(form, state.pop(f"{owner}.{name}"), scale, None, order)


def _take_matrices(model: nn.Module, state: State) -> Iterator[tuple[str, Weight]]:
    """Removes the quantised projections and all experts, and yields each expert's apart."""
    for name, module in model.named_modules():
        if type(module) is QuantizedLinear:
            yield name, _take(state, module, name, "weight")
        elif QuantizedExperts in (type(module), quantized_twin(module)):
            for stack, names in experts.stacks(name, len(state[f"{name}.down_proj"])).items():
                whole = _take(state, module, name, stack)
                for index, parts in enumerate(names):
                    for part, weight in writing.split(parts, expert(whole, index)):
                        yield part, weight.map(_alias)


def _save(model: Any, folder: Path, state_dict: State | None = None, **options: Any) -> None:
    """The options are `save_pretrained`'s."""
    writing.check_can_write()
    check_is_free(folder)
    state = model.state_dict() if state_dict is None else dict(state_dict)
    _check_fits_the_format(model, state)
    schemes = {}
    for name, weight in _take_matrices(model, state):
        if weight.format is FLOAT:
            state[f"{name}.weight"] = weight.values
            continue
        if other := writing.unwritable(weight):
            raise ValueError(
                f"{name} has {other}, which cannot be saved: keep the checkpoint that it came "
                "from, or convert that with `torch-pypto quantize`"
            )
        schemes[name] = writing.scheme_of(weight)
        state |= writing.stored(name, weight)
    with staged(folder) as hidden:
        try:
            # config.json names the modules as transformers does, and so must the files.
            model._float_class.save_pretrained(
                model, hidden, state_dict=state, save_original_format=False, **options
            )
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"the weights could not be written: {error}") from None
        writing.describe(hidden, schemes, writing.matrices(model))


def _new(architecture: type) -> object:
    return object.__new__(_quantized_class(architecture))


@cache
def _quantized_class(architecture: type) -> type:
    """A subclass, since a method stored on the model would keep its weights alive in a cycle."""

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> None:
        """Writes a compressed-tensors checkpoint, to a folder that holds no checkpoint yet."""
        options = _options(self, *args, **kwargs)
        is_main = options.pop("is_main_process", True)
        if is_main and getattr(self, "should_save_on_this_rank", bool)(True):
            _save(self, Path(save_directory), **options)

    members = {
        "save_pretrained": save_pretrained,
        "_float_class": architecture,
        "__reduce_ex__": lambda self, _: (_new, (architecture,), self.__getstate__()),
        "__module__": architecture.__module__,  # transformers looks a model up by its class's name
    }
    return type(architecture.__name__, (architecture,), members)


def save_as_quantized_from_now_on(model: Any) -> None:
    """The model, and each part of it that can be saved on its own."""
    for part in model.modules():
        if hasattr(part, "save_pretrained"):
            part.__class__ = _quantized_class(getattr(part, "_float_class", part.__class__))

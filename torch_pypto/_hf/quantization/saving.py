"""Writes an int8 model as a compressed-tensors checkpoint: all of it, or nothing."""

import copy
import inspect
import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel

from ..parallel import is_split
from . import experts
from .modules import QuantizedExperts, QuantizedLinear, quantized_twin, stays_float
from .readers.files import State
from .staging import check_is_free, staged

# Those of `save_pretrained` that leave the files' names and format as readers expect them.
_OPTIONS = ("is_main_process", "max_shard_size", "state_dict", "token")


def check_can_save(folder: Path) -> None:
    if find_spec("compressed_tensors") is None:
        raise ImportError(
            "saving an int8 model needs compressed-tensors: install torch_pypto's `quantize` extra"
        )
    check_is_free(folder)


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
            raise ValueError("save an int8 model first, and then upload the folder")
        if name not in _OPTIONS and value != defaults.get(name):
            raise ValueError(f"an int8 model cannot be saved with {name}={value!r}")
    return {name: given[name] for name in _OPTIONS if given.get(name) is not None}


def _check_fits_the_format(model: Any, state: State) -> None:
    if any(map(is_split, model.parameters())):
        raise ValueError("an int8 model that is split over ranks cannot be saved")
    own = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
    if own != {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}:
        raise ValueError("state_dict must have all the tensors of an int8 model, as they are")
    if not model.can_generate() and any(type(each) is QuantizedExperts for each in model.modules()):
        raise ValueError("int8 experts load only in a causal language model: save the whole model")
    with torch.device("meta"):
        known = type(model)(copy.deepcopy(model.config)).state_dict()
    for name in state:
        if name.endswith(".bias") and name not in known:
            raise ValueError(
                f"{name} cannot be saved: the architecture has no such bias, so that readers of "
                "compressed-tensors would drop it"
            )


def _in_floating_point(model: nn.Module) -> Iterator[str]:
    """What a reader would take for a Linear."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) or stays_float(name):
            yield name
        elif quantized_twin(module) is QuantizedExperts:
            yield from experts.projections(name, len(module.get_parameter("down_proj")))


def write(model: Any, folder: Path, **options: Any) -> None:
    """The options are `save_pretrained`'s."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    state = options.pop("state_dict", None)
    _check_fits_the_format(model, state := model.state_dict() if state is None else dict(state))
    # To vLLM, the LM head is not a Linear.
    head = ["re:.*lm_head"] if type(model.get_output_embeddings()) is QuantizedLinear else []
    config = QuantizationConfig(
        config_groups={"group_0": preset_name_to_scheme("W8A8", ["Linear", *head])},
        ignore=list(_in_floating_point(model)),
        format="int-quantized",
        quantization_status="compressed",
    )
    try:
        state = experts.unstacked(model, state)
        model._float_class.save_pretrained(model, folder, state_dict=state, **options)
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"the weights could not be written: {error}") from None
    ModelCompressor(quantization_config=config).update_config(folder)


def _new(architecture: type) -> object:
    return object.__new__(_int8_class(architecture))


@cache
def _int8_class(architecture: type) -> type:
    """A subclass, since a method stored on the model would keep its weights alive in a cycle."""

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> None:
        """Writes a compressed-tensors checkpoint, to a folder that holds no checkpoint yet."""
        options = _options(self, *args, **kwargs)
        is_main = options.pop("is_main_process", True)
        if is_main and getattr(self, "should_save_on_this_rank", bool)(True):
            check_can_save(Path(save_directory))
            with staged(Path(save_directory)) as folder:
                write(self, folder, **options)

    members = {
        "save_pretrained": save_pretrained,
        "_float_class": architecture,
        "__reduce_ex__": lambda self, _: (_new, (architecture,), self.__getstate__()),
        "__module__": architecture.__module__,  # transformers looks a model up by its class's name
    }
    return type(architecture.__name__, (architecture,), members)


def save_as_int8_from_now_on(model: Any) -> None:
    """The model, and each part of it that can be saved on its own."""
    for part in model.modules():
        if hasattr(part, "save_pretrained"):
            part.__class__ = _int8_class(getattr(part, "_float_class", part.__class__))

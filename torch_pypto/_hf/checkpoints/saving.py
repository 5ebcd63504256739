"""Writes an int8 model as a compressed-tensors checkpoint: all of it, or nothing."""

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from ..int8 import Int8Experts, Int8Linear, int8_twin, stays_float
from . import experts

_CONFIG = "config.json"


def check_can_save(folder: Path) -> None:
    if find_spec("compressed_tensors") is None:
        raise ImportError(
            "saving an int8 model needs compressed-tensors: install torch_pypto's `quantize` extra"
        )
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    if held := [*folder.glob(_CONFIG), *folder.glob("*.safetensors")]:
        raise FileExistsError(
            f"{folder} already holds a checkpoint ({held[0].name}), and none is overwritten"
        )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose files move to `folder` if the block completes."""
    check_can_save(folder)
    with ExitStack() as undo:
        if not folder.exists():
            folder.mkdir(parents=True)
            undo.callback(folder.rmdir)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            yield Path(name)
            # Without its config, no reader takes the folder for a checkpoint.
            for path in sorted(Path(name).iterdir(), key=lambda path: path.name == _CONFIG):
                if not (target := folder / path.name).exists():
                    undo.callback(target.unlink, missing_ok=True)
                path.replace(target)
            undo.pop_all()


def _check_fits_the_format(model: Any) -> None:
    with torch.device("meta"):
        known = type(model)(copy.deepcopy(model.config)).state_dict()
    for name in model.state_dict():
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
        elif int8_twin(module) is Int8Experts:
            yield from experts.projections(name, len(module.get_parameter("down_proj")))


def write(model: Any, folder: Path, *args: Any, **kwargs: Any) -> None:
    """The arguments are `save_pretrained`'s."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    _check_fits_the_format(model)
    # To vLLM, the LM head is not a Linear.
    head = ["re:.*lm_head"] if type(model.get_output_embeddings()) is Int8Linear else []
    config = QuantizationConfig(
        config_groups={"group_0": preset_name_to_scheme("W8A8", ["Linear", *head])},
        ignore=list(_in_floating_point(model)),
        format="int-quantized",
        quantization_status="compressed",
    )
    if any(type(module) is Int8Experts for module in model.modules()):
        kwargs["state_dict"] = experts.unstacked(model)
    try:
        model._float_class.save_pretrained(model, folder, *args, **kwargs)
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
        if kwargs.get("push_to_hub"):
            raise ValueError("save an int8 model first, and then upload the folder")
        with staged(Path(save_directory)) as folder:
            write(self, folder, *args, **kwargs)

    members = {
        "save_pretrained": save_pretrained,
        "_float_class": architecture,
        "__reduce_ex__": lambda self, _: (_new, (architecture,), self.__getstate__()),
        "__module__": architecture.__module__,  # transformers looks a model up by its class's name
    }
    return type(architecture.__name__, (architecture,), members)


def save_as_int8_from_now_on(model: Any) -> None:
    model.__class__ = _int8_class(getattr(model, "_float_class", model.__class__))

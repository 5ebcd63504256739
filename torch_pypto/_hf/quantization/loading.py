"""`from_pretrained`"""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils.hub import cached_file

from ..._runtime.choice import check_name
from .. import compat
from ..parallel import check_divides
from ..patch import patch
from . import building
from .readers import compressed_tensors, modelslim
from .readers.files import State, only, read_json, read_tensors
from .saving import save_as_int8_from_now_on

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


class Source:
    """A local folder, or the folder of the Hub's cache that stands for a name."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name, self.subfolder = name, arguments.get("subfolder") or ""
        self.hub = {key: arguments[key] for key in _HUB_ARGUMENTS if key in arguments}

    def find(self, file: str) -> Path | None:
        found = cached_file(
            self.name,
            file,
            subfolder=self.subfolder,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub,
        )
        return Path(found) if found else None

    def download(self) -> None:
        if not os.path.isdir(self.name):
            patterns = [os.path.join(self.subfolder, each) for each in ("*.json", "*.safetensors")]
            snapshot_download(self.name, allow_patterns=patterns, **self.hub)


def _int8_tensors(source: Source, config: Path) -> State | None:
    """None for a checkpoint that is not quantised."""
    folder, scheme = config.parent, read_json(config).get("quantization_config")
    listed = source.find(modelslim.DESCRIPTION) or only(folder, modelslim.DESCRIPTIONS)
    if listed:
        scheme = read_json(listed)
    elif not scheme:
        return None
    is_modelslim = listed or "model_quant_type" in scheme
    if is_modelslim:
        other = modelslim.unsupported(scheme)
    elif (method := scheme.get("quant_method")) == compressed_tensors.METHOD:
        other = compressed_tensors.unsupported(scheme)
    else:
        other = str(method or "a method that config.json does not name")
    if other is not None:
        raise ValueError(
            f"{source.name} is quantised with {other}, and torch_pypto reads only int8 W8A8, "
            "from compressed-tensors or msModelSlim"
        )
    if not compat.LOADS_INT8:
        raise ImportError(f"{source.name} is an int8 checkpoint, which needs transformers 5")
    source.download()
    return modelslim.read(folder, scheme) if is_modelslim else compressed_tensors.read(folder)


def _load_int8(name: str, folder: Path, state: State, arguments: dict[str, Any]) -> Any:
    if (variant := arguments.get("variant")) is not None:
        raise ValueError(f"{name} is an int8 checkpoint, which has no variant {variant!r}")
    for key in (*_HUB_ARGUMENTS, "subfolder", "use_safetensors"):
        arguments.pop(key, None)
    trust, dtype = arguments.pop("trust_remote_code"), arguments.pop("dtype")
    if (config := arguments.pop("config", None)) is None:
        config, arguments = AutoConfig.from_pretrained(
            folder, trust_remote_code=trust, return_unused_kwargs=True, **arguments
        )
    model = building.build(config, state, trust, dtype=dtype, **arguments)
    model.name_or_path = model.config.name_or_path = name
    if "generation_config" not in arguments and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    save_as_int8_from_now_on(model)
    return model


def load(name_or_folder: str | os.PathLike[str], **arguments: Any) -> Any:
    """`from_pretrained` without the patch."""
    name = os.fspath(name_or_folder)
    dtype = arguments.pop("torch_dtype", "auto")
    arguments = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False} | arguments
    source = Source(name, arguments)
    config = source.find("config.json")
    if config and (split := arguments.get("distributed_config")) is not None:
        trust = arguments["trust_remote_code"]
        check_divides(AutoConfig.from_pretrained(config.parent, trust_remote_code=trust), split)
    state = _int8_tensors(source, config) if config else None
    try:
        if config and state is not None:
            return _load_int8(name, config.parent, state, arguments)
        return AutoModelForCausalLM.from_pretrained(name, **arguments)
    except KeyError as error:
        if not config or error.args != (read_json(config).get("hidden_act"),):
            raise
        raise ValueError(f"{config} has hidden_act {error}, unknown to transformers") from None
    except SafetensorError as error:
        if config:
            read_tensors(config.parent, "model")  # which says which file it is
        raise ValueError(f"a weights file of {name} is damaged or cut short: {error}") from None


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    executor: str = "auto",
    strict: bool = False,
    mode: str | None = None,
    **arguments: Any,
) -> Any:
    """Loads a causal language model from a plain or a W8A8 checkpoint, and returns it patched.

    `executor`, `strict` and `mode` are `patch`'s. The other arguments are transformers'.
    """
    check_name(executor)
    return patch(load(name_or_folder, **arguments), executor, strict, mode)

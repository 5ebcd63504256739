"""`from_pretrained`"""

import os
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PretrainedConfig
from transformers.utils import logging
from transformers.utils.hub import cached_file

from ..._runtime.choice import check_name
from .. import compat
from ..architecture import auto_class
from ..parallel import check_divides
from ..patch import patch
from . import building, drafts
from .readers import Checkpoint, Scheme, check_no_codes, modelslim, open_checkpoint, scheme_of
from .readers.files import list_tensors, read_json, shards
from .saving import save_as_quantized_from_now_on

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

    def scheme(self) -> Scheme | None:
        """None unless it is quantised. No weights are downloaded."""
        if (config := self.find("config.json")) is None:
            return None
        self.find(modelslim.DESCRIPTION)
        return scheme_of(config.parent, self.name)

    def open(self) -> Checkpoint | None:
        """None unless it is quantised. Its scheme is checked before its weights are downloaded."""
        if (scheme := self.scheme()) is None or (config := self.find("config.json")) is None:
            return None
        self.download()
        return open_checkpoint(config.parent, scheme)


def _load_quantized(name: str, checkpoint: Checkpoint, arguments: dict[str, Any]) -> Any:
    if not compat.LOADS_INT8:
        raise ImportError(f"{name} is a quantised checkpoint, which needs transformers 5")
    if (variant := arguments.get("variant")) is not None:
        raise ValueError(f"{name} is a quantised checkpoint, which has no variant {variant!r}")
    folder = checkpoint.folder
    for key in (*_HUB_ARGUMENTS, "subfolder", "use_safetensors"):
        arguments.pop(key, None)
    trust, dtype = arguments.pop("trust_remote_code"), arguments.pop("dtype")
    if (config := arguments.pop("config", None)) is None:
        config, arguments = AutoConfig.from_pretrained(
            folder, trust_remote_code=trust, return_unused_kwargs=True, **arguments
        )
    model = building.build(config, checkpoint, trust, dtype=dtype, **arguments)
    model.name_or_path = model.config.name_or_path = name
    if "generation_config" not in arguments and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    vars(model)[drafts.FOLDER] = folder.absolute()
    save_as_quantized_from_now_on(model)
    return model


def _load_whole(kind: Any, name: str, arguments: dict[str, Any]) -> Any:
    """transformers would log a table, and leave what is missing random."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, report = kind.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **arguments
        )
    finally:
        logging.set_verbosity(verbosity)
    if missing := report["missing_keys"]:
        raise ValueError(f"the checkpoint {name} has no {min(missing)}")
    if wrong := [x if isinstance(x, str) else x[0] for x in report["mismatched_keys"]]:
        raise ValueError(f"{min(wrong)} of {name} has another shape than config.json gives it")
    if extra := report["unexpected_keys"]:
        warnings.warn(f"{name} has tensors that are left out, such as {min(extra)}", stacklevel=2)
    return model


def _load_plain(name: str, folder: Path | None, arguments: dict[str, Any], whole: bool) -> Any:
    def check() -> None:
        if folder and arguments.get("variant") is None and shards(folder, "model"):
            check_no_codes(list_tensors(folder, "model"))

    if is_local := os.path.isdir(name):
        check()
    kind = AutoModelForCausalLM
    if folder:  # an adapter's has no config
        trust = arguments["trust_remote_code"]
        if not isinstance(config := arguments.get("config"), PretrainedConfig):
            hub = Source(name, arguments).hub | {"subfolder": arguments.get("subfolder") or ""}
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust, **hub)
        kind = auto_class(config)
    model = _load_whole(kind, name, arguments) if whole else kind.from_pretrained(name, **arguments)
    if not is_local:  # only now are the files here
        check()
    return model


def load(name_or_folder: str | os.PathLike[str], *, whole: bool = False, **arguments: Any) -> Any:
    """`from_pretrained` without the patch. With `whole`, no weight may be left random."""
    name = os.fspath(name_or_folder)
    dtype = arguments.pop("torch_dtype", "auto")
    arguments = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False} | arguments
    source = Source(name, arguments)
    config = source.find("config.json")
    if config and (split := arguments.get("distributed_config")) is not None:
        trust = arguments["trust_remote_code"]
        check_divides(AutoConfig.from_pretrained(config.parent, trust_remote_code=trust), split)
    try:
        if checkpoint := source.open():
            return _load_quantized(name, checkpoint, arguments)
        return _load_plain(name, config and config.parent, arguments, whole)
    except KeyError as error:
        if not config or error.args != (read_json(config).get("hidden_act"),):
            raise
        raise ValueError(f"{config} has hidden_act {error}, unknown to transformers") from None
    except SafetensorError as error:
        if config:
            list_tensors(config.parent, "model")  # which says which file it is
        raise ValueError(f"a weights file of {name} is damaged or cut short: {error}") from None


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    executor: str = "auto",
    strict: bool = False,
    mode: str | None = None,
    **arguments: Any,
) -> Any:
    """Loads a causal language model from a plain or quantised checkpoint, and returns it patched.

    `executor`, `strict` and `mode` are `patch`'s. The other arguments are transformers'.
    """
    check_name(executor)
    return patch(load(name_or_folder, **arguments), executor, strict, mode)

"""Which class a checkpoint loads as, and where in a model its text decoder is."""

from typing import Any

import torch
import transformers
from torch import nn

from .families import FAMILY_OF_MODEL_TYPE


def auto_class(config: Any) -> Any:
    """A known decoder is loaded with its vision tower, which the causal class would leave out."""
    text = config.get_text_config()
    if (
        text is not config
        and text.model_type in FAMILY_OF_MODEL_TYPE
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not any(name.endswith("ForCausalLM") for name in config.architectures or ())
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def skeleton_of(config: Any, **arguments: Any) -> Any:
    """The float model on the meta device. `config` loses its quantization_config."""
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    with torch.device("meta"):
        return auto_class(config).from_config(config, **arguments)


def path_to_decoder(model: Any) -> list[nn.Module]:
    """The modules that a call of the model passes through, from itself to its text decoder."""
    base = model.base_model
    inner = base._modules.get("language_model")
    return [model, base] if inner is None else [model, base, inner]


def decoder_of(model: Any) -> Any:
    return path_to_decoder(model)[-1]

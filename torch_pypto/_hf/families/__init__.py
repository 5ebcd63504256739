"""The decoders that `patch` knows. Each family's module reads its layers into op arguments."""

from torch import nn

from ..._ops.families import modules_in
from .blocks import Decoder

_KNOWN = [(name, x) for name, module in modules_in(__name__).items() for x in module.DECODERS]
DECODERS: dict[str, Decoder] = {decoder.name: decoder for _, decoder in _KNOWN}
FAMILY_OF_MODEL_TYPE: dict[str, str] = {decoder.model_type: name for name, decoder in _KNOWN}


def is_known_decoder(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ in DECODERS and kind.__module__.startswith("transformers.models.")

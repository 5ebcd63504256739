"""Has transformers build a model around int8 tensors, so that the float model never exists."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._ops.weights import INT8, Weight
from ..parallel import is_split
from . import experts
from .modules import (
    BiasedRMSNorm,
    QuantizedExperts,
    QuantizedLinear,
    frozen,
    quantized_twin,
    stays_float,
)
from .readers.files import State
from .readers.projections import int8_projections

_METHOD = "torch_pypto"


@register_quantization_config(_METHOD)
class _Changes(QuantizationConfigMixin):
    """The modules that are int8, and those with a bias that the architecture lacks."""

    def __init__(self, int8: list[str], biased: list[str], **_: Any) -> None:
        self.quant_method: Any = _METHOD
        self.int8, self.biased = int8, biased


def _blank(weight: Tensor) -> Weight:
    scale = weight.new_empty(*weight.shape[:-1], 1, dtype=torch.float32)
    return Weight(INT8, weight.to(torch.int8), scale)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        changes: Any = self.quantization_config
        for name in changes.biased:
            module = model.get_submodule(name)
            if type(module) is nn.Linear:
                module.bias = frozen(module.weight.new_empty(module.out_features))
            else:
                model.set_submodule(name, BiasedRMSNorm(module))
        for module in map(model.get_submodule, changes.int8):
            (quantized_twin(module) or QuantizedLinear).convert(module, _blank)
        # The scales of experts are split over ranks as their weights are.
        plan = getattr(model, "_ep_plan", None) or {}
        for name in dict(model.named_parameters()):
            rule = re.sub(r"\.\d+\.", ".*.", name)  # one that names a layer is ignored
            if style := plan.get(rule.removesuffix("_scale")):
                plan[rule] = style

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for module in list[Any](model.modules()):
            # A plan that splits a weight's columns does so to its one column of scales too.
            scale: Any = module.weight_scale if type(module) is QuantizedLinear else None
            if scale is not None and is_split(scale) and scale.placements[0].is_shard(1):
                module.weight_scale = frozen(scale.full_tensor())
        self.remove_quantization_config(model)  # as `quantize` leaves a model
        return model


def _added_biases(skeleton: nn.Module, state: State) -> list[str]:
    """Removes those that are zero: msModelSlim gives one to every norm."""
    found = []
    for name, module in skeleton.named_modules():
        takes_one = type(module) is nn.Linear or hasattr(module, "variance_epsilon")
        if takes_one and getattr(module, "bias", None) is None and f"{name}.bias" in state:
            if state[f"{name}.bias"].any():
                found.append(name)
            else:
                del state[f"{name}.bias"]
    return found


def _drop_ignored(skeleton: Any, state: State) -> None:
    """Such as DeepSeek's layer for multi-token prediction."""
    for pattern in skeleton._keys_to_ignore_on_load_unexpected or ():
        for name in [name for name in state if re.search(pattern, name)]:
            del state[name]


def _widen(state: State, projection: str) -> None:
    codes, scale = state[f"{projection}.weight"], state.pop(f"{projection}.weight_scale")
    state[f"{projection}.weight"] = codes * scale


def _int8_modules(skeleton: nn.Module, state: State) -> list[str]:
    """Brings the tensors to the form that these modules take."""
    modules, int8, found = dict(skeleton.named_modules()), set(int8_projections(state)), []
    for name in sorted({experts.owner(name) or name for name in int8}):
        twin = quantized_twin(modules.get(name))
        if stays_float(name):
            _widen(state, name)
            continue
        if twin is None:
            raise ValueError(f"{name} is int8, and is neither a torch.nn.Linear nor experts")
        if twin is QuantizedExperts:
            count = len(modules[name].get_parameter("down_proj"))
            if others := set(experts.projections(name, count)) - int8:
                raise ValueError(f"{min(others)} is missing or not int8, unlike the other experts")
            experts.stack_scales(state, name, count)
        found.append(name)
    return found


def _check_shapes(skeleton: nn.Module, state: State) -> None:
    for name, wanted in skeleton.state_dict().items():
        if name in state and state[name].shape != wanted.shape:
            shapes = list(state[name].shape), list(wanted.shape)
            raise ValueError("{} is {}, and config.json makes it {}".format(name, *shapes))


def _untie_if_stored_apart(config: Any, skeleton: Any, state: State) -> None:
    names = {module: f"{name}.weight" for name, module in skeleton.named_modules()}
    ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    embedding, head = (state.get(names.get(module, "")) for module in ends)
    if config.tie_word_embeddings and embedding is not None and head is not None:
        config.tie_word_embeddings = head.dtype == embedding.dtype and head.equal(embedding)


def build(config: Any, state: State, trust_remote_code: bool, **arguments: Any) -> Any:
    """`arguments` are those of transformers' `from_pretrained`."""
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    _drop_ignored(skeleton, state)
    int8 = _int8_modules(skeleton, state)
    _check_shapes(skeleton, state)
    _untie_if_stored_apart(config, skeleton, state)
    config.quantization_config = _Changes(int8, _added_biases(skeleton, state)).to_dict()
    model, report = type(skeleton).from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True, **arguments
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"the checkpoint has no {min(missing)}")
    if unexpected := report["unexpected_keys"]:
        raise ValueError(f"the checkpoint has {min(unexpected)}, which is no part of a W8A8 model")
    return model.requires_grad_(False)

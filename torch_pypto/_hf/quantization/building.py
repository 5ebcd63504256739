"""Has transformers build a model around a checkpoint's codes, so that no float model exists."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._ops.weights import FORMATS, Weight
from ..architecture import skeleton_of
from .arranging import arrange
from .lazy import Held, Lazy
from .modules import BiasedRMSNorm, QuantizedLinear, frozen, quantized_twin
from .readers import Checkpoint
from .readers.files import DTYPES, State
from .towers import as_the_model_has_it

_METHOD = "torch_pypto"


class _Blank(NamedTuple):
    """A Weight without its data, in terms that a config can hold."""

    format: str
    tensors: list[
        tuple[str, list[int]]
    ]  # the dtype and shape of values, and of any scale and order

    def weight(self) -> Weight:
        values, *rest = (torch.empty(s, dtype=DTYPES[d], device="meta") for d, s in self.tensors)
        scale, order = (*rest, None, None)[:2]
        return Weight(FORMATS[self.format], values, scale, None, order)


@register_quantization_config(_METHOD)
class _Changes(QuantizationConfigMixin):
    """The modules that are quantised, and those with a bias that the architecture lacks."""

    def __init__(self, blanks: dict[str, dict[str, _Blank]], biased: list[str], **_: Any) -> None:
        self.quant_method: Any = _METHOD
        self.blanks, self.biased = blanks, biased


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
        for name, blanks in changes.blanks.items():
            module = model.get_submodule(name)
            weights = {weight: _Blank(*blank).weight() for weight, blank in blanks.items()}
            (quantized_twin(module) or QuantizedLinear).hold(module, weights)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.remove_quantization_config(model)  # as `quantize` leaves a model
        return model


def _split_of(arguments: dict[str, Any]) -> Any:
    """The DistributedConfig, if it gives a rank a part of some weights."""
    split = arguments.get("distributed_config")
    plan = {name: arguments.get(name) for name in ("tp_plan", "tp_size")}
    if split is None and not any(plan.values()):
        return None
    from transformers.distributed.configuration_utils import DistributedConfig

    if not isinstance(split, DistributedConfig):
        split = DistributedConfig.from_dict(plan if split is None else split)
    if split.tp_size == split.ep_size == 1:
        return None
    if split.dp_size > 1:
        raise ValueError("a quantised checkpoint cannot be split with FSDP as well as by a plan")
    return split


class _Share:
    """The part of a weight that a plan gives this rank, as known once its codes are asked for.

    A plan would split scales and orders along a weight's axes, which are not theirs. So they are
    read with the codes, and given to the module afterwards.
    """

    def __init__(self, name: str, held: Held) -> None:
        self._name, self._held, self._whole = name, held, held.values()
        self._beside: State = {}  # stays empty if the module is in another stage of a pipeline

    def values(self) -> Lazy:
        return Lazy(self._whole.shape, self._whole.dtype, self._read)

    def _read(self, *index: slice) -> Tensor:
        if self._beside:
            raise ValueError(
                f"the plan gives a rank several pieces of {self._name}, which is quantised"
            )
        self._beside = {suffix: lazy[...] for suffix, lazy in self._held.beside(*index).items()}
        return self._whole.read(*index)

    def complete(self, model: nn.Module) -> None:
        owner, _, weight = self._name.rpartition(".")
        while self._beside:
            module, (suffix, tensor) = model.get_submodule(owner), self._beside.popitem()
            setattr(module, weight + suffix, frozen(tensor.to(getattr(module, weight).device)))


def _release_freed_memory() -> None:
    """glibc keeps the holes that reading leaves between the weights, a tenth of their size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def build(config: Any, checkpoint: Checkpoint, trust_remote_code: bool, **arguments: Any) -> Any:
    """`arguments` are those of transformers' `from_pretrained`."""
    if config.dtype is None:
        floats = (stored for stored in checkpoint.tensors.values() if stored.is_float)
        config.dtype = next((stored.dtype for stored in floats if len(stored.shape) == 2), None)
    skeleton = skeleton_of(config, trust_remote_code=trust_remote_code)
    split = _split_of(arguments)
    state, quantized, biased = arrange(as_the_model_has_it(checkpoint, skeleton), skeleton, split)
    if split is None:
        checkpoint.check_scales()
    config, blanks = skeleton.config, {name: dict[str, _Blank]() for name in quantized}
    shares = []
    for name, weights in quantized.items():
        for weight, held in weights.items():
            if split is None:
                parts = {"": held.values()} | held.beside()
            else:
                shares.append(share := _Share(f"{name}.{weight}", held))
                parts = {"": share.values()}
            state |= {f"{name}.{weight}{suffix}": lazy for suffix, lazy in parts.items()}
            tensors = [(lazy.get_dtype(), lazy.get_shape()) for lazy in parts.values()]
            blanks[name][weight] = _Blank(held.first.format.name, tensors)
    config.quantization_config = _Changes(blanks, biased).to_dict()
    model, report = type(skeleton).from_pretrained(
        None, config=config, state_dict=dict(state), output_loading_info=True, **arguments
    )
    if wrong := {*report["missing_keys"], *report["unexpected_keys"]}:
        raise ValueError(f"transformers did not load {min(wrong)}")
    for share in shares:
        share.complete(model)
    _release_freed_memory()
    return model.requires_grad_(False)

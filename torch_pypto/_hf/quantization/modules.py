"""The modules of a quantised model, which `patch` and the backend fuse like their float twins."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..._ops.reference import swiglu
from ..._ops.weights import FLOAT, FORMATS, Weight
from . import wrappers


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class QuantizedModule(nn.Module):
    """Each of `WEIGHTS` holds codes. The rest of that Weight is under its name and a suffix."""

    WEIGHTS: ClassVar[tuple[str, ...]]
    _hf_quantized_needs_local_tp = True  # split over ranks, it is given each rank's own tensors

    @classmethod
    def convert(cls, module: nn.Module, encode: Callable[[Tensor], Weight]) -> None:
        """Changes a float module in place, so that its hooks and whatever refers to it remain."""
        cls.hold(module, {name: encode(module.get_parameter(name)) for name in cls.WEIGHTS})

    @classmethod
    def hold(cls, module: nn.Module, weights: dict[str, Weight]) -> None:
        for name, weight in weights.items():
            setattr(module, f"{name}_format", weight.format.name)
            parts = {"": weight.values, "_scale": weight.scale, "_order": weight.order}
            for suffix, tensor in parts.items():
                module.register_parameter(name + suffix, None if tensor is None else frozen(tensor))
        module.__class__ = cls

    def _save_to_state_dict(self, *args: Any) -> None:
        """A float model that holds this module would write its codes as if they were weights."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_qualname == "PreTrainedModel.save_pretrained":
                raise ValueError(
                    "only a part of this model was quantised or loaded as int8: call "
                    "torch_pypto.quantize on the whole model, and save that"
                )
        super()._save_to_state_dict(*args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the model leaves the scales as they are."""
        before = [getattr(self, f"{name}_scale").data for name in self.WEIGHTS]
        super()._apply(fn, recurse)
        for name, scale in zip(self.WEIGHTS, before, strict=True):
            if (after := getattr(self, f"{name}_scale")).dtype != scale.dtype:
                after.data = scale.to(after.device)
        return self


@nn.modules.module.register_module_module_registration_hook
def _on_wrapping(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(module, QuantizedModule):
        wrappers.guard(owner, module)


class QuantizedLinear(QuantizedModule, nn.Linear):
    """In int8, its tensors have the names and shapes of compressed-tensors'.

    It is an `nn.Linear`, so that PEFT finds and wraps it.
    """

    WEIGHTS = ("weight",)
    weight: nn.Parameter
    weight_scale: nn.Parameter
    weight_order: nn.Parameter | None
    weight_format: str

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        bias = None if self.bias is None else self.bias.to(input.dtype)  # differs under autocast
        rest = self.weight_format, self.weight_order
        out = torch.ops.pypto.int8_linear.default(
            rows, self.weight, self.weight_scale, bias, "auto", *rest
        )
        return out.view(*input.shape[:-1], out.shape[1])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight_format}"

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` on a module that has this. DoRA needs the weight's norms."""
        return self.weight

    def dequantize(self) -> Tensor:
        weight = weight_of(self)
        return weight.format.decode(weight)


def weight_of(module: Any) -> Weight:
    """Of an `nn.Linear` or a `QuantizedLinear`."""
    if isinstance(module, QuantizedLinear):
        rest = module.weight_scale, module.bias, module.weight_order
        return Weight(FORMATS[module.weight_format], module.weight, *rest)
    return Weight(FLOAT, module.weight, None, module.bias)


@torch.library.custom_op("_torch_pypto::quantized_experts", mutates_args=())
def quantized_experts(
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    formats: str,
    first: list[Tensor | None],
    second: list[Tensor | None],
    limit: float | None,
) -> Tensor:
    """What experts run when no larger op has taken them in. One node, for the backend.

    `first` and `second` are each a stack's values, scale and order, and `formats` names both.
    """

    def project(x: Tensor, form: str, stack: list[Tensor | None], expert: int) -> Tensor:
        values, scale, *rest = (None if each is None else each[expert] for each in stack)
        return torch.ops.pypto.int8_linear.default(x, values, scale, None, "auto", form, *rest)

    assert first[0] is not None
    (in_format, out_format), out = formats.split(), torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen[chosen < len(first[0])].unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = project(hidden[tokens], in_format, first, expert).chunk(2, 1)
        result = project(swiglu(gate, up, limit), out_format, second, expert)
        out.index_add_(0, tokens, result.float() * weights[tokens, places, None])
    return out.to(hidden.dtype)


quantized_experts.register_fake(lambda hidden, *rest: torch.empty_like(hidden))


class QuantizedExperts(QuantizedModule):
    """transformers' stacked experts."""

    WEIGHTS = ("gate_up_proj", "down_proj")
    limit: float | None = None

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        return quantized_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            f"{self.gate_up_proj_format} {self.down_proj_format}",
            [
                self.gate_up_proj,
                self.gate_up_proj_scale,
                self.gate_up_proj_order,
            ],
            [self.down_proj, self.down_proj_scale, self.down_proj_order],
            self.limit,
        )


def quantized_twin(module: nn.Module | None) -> type[QuantizedModule] | None:
    """What a module in floating point can be converted to."""
    kind = type(module)
    if kind.__module__.startswith("transformers.") and kind.__name__.endswith("Experts"):
        return QuantizedExperts
    return QuantizedLinear if kind is nn.Linear else None


def stays_float(name: str) -> bool:
    """Routers and the indexer's head weights make choices, and attention absorbs kv_b_proj.

    The ops also take DeepSeek V4's grouped output projection and its compressors only as floats.
    The gates of Gated DeltaNet and of a shared expert have few rows, and the state's decay
    compounds an error in them.
    """
    compressors = (f".{x}.{y}_proj" for x in ("compressor", "indexer") for y in ("kv", "gate"))
    gates = ".gate", ".in_proj_a", ".in_proj_b", ".in_proj_ba", ".shared_expert_gate"
    return name.endswith((*gates, ".weights_proj", ".kv_b_proj", ".o_a_proj", *compressors))


class BiasedRMSNorm(nn.Module):
    """The bias centres each channel of the activations, so that they quantise better."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = norm.weight, norm.variance_epsilon
        self.bias = frozen(torch.zeros_like(norm.weight))

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.float()
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
        return (x * self.weight + self.bias).to(hidden_states.dtype)


def check_no_codes_as_floats(model: nn.Module) -> None:
    """transformers casts an int8 tensor to the model's dtype if it knows no better, silently."""
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or type(weight := module.weight) is not nn.Parameter:
            continue
        if weight.is_floating_point() and not weight.is_meta:
            rows = weight.detach()[:4].float()
            if 32 <= rows.abs().max() <= 128 and torch.equal(rows, rows.round()):
                raise ValueError(
                    f"{name} holds int8 codes that were loaded as {weight.dtype}, without their "
                    "scales: load the checkpoint with torch_pypto.from_pretrained"
                )

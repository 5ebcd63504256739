"""The modules of an int8 model, which `patch` and the backend fuse like their float twins."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Int8Linear(nn.Module):
    """weight: int8 [out, in]; weight_scale: fp32 [out, 1]. The names are compressed-tensors'."""

    in_features: int
    out_features: int
    weight: nn.Parameter
    weight_scale: nn.Parameter
    bias: nn.Parameter | None

    @classmethod
    def convert(cls, linear: nn.Module, codes: Tensor, scale: Tensor) -> None:
        """Changes an nn.Linear in place, so that its hooks and whatever refers to it remain."""
        linear.weight, linear.weight_scale = frozen(codes), frozen(scale)
        linear.__class__ = cls

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        bias = None if self.bias is None else self.bias.to(input.dtype)  # differs under autocast
        out = torch.ops.pypto.int8_linear.default(rows, self.weight, self.weight_scale, bias)
        return out.view(*input.shape[:-1], out.shape[1])

    def extra_repr(self) -> str:
        return nn.Linear.extra_repr(self)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the model leaves the scale in fp32."""
        scale = self.weight_scale.data
        super()._apply(fn, recurse)
        if self.weight_scale.dtype != scale.dtype:
            self.weight_scale.data = scale.to(self.weight_scale.device)
        return self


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

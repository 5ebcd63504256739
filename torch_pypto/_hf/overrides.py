"""The methods that `patch` puts on a model's modules."""

import inspect
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._contracts.checks import MODEL_DTYPES
from .._contracts.hyper import HYPER_HEAD
from .._errors import DeclinedError
from . import sharding
from .families import classes_of, hyper
from .plan import Layer
from .reading import Reading, only_moves_inputs
from .settings import Settings
from .step import Step

_MOST_HEAD_ROWS = 256  # beyond it, fp32 logits would cost more memory than fusing saves time


def _is_inference(x: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and x.dtype in MODEL_DTYPES
        and not x.is_meta
        and not torch.is_autocast_enabled(x.device.type)
    )


class Override:
    """Stands in a module's `__dict__` for one method.

    It refers to the module weakly, so that dropping a model frees its weights at once, and it
    follows the module through `deepcopy` and pickling.
    """

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module, settings: Settings, displaced: Any = None) -> None:
        self.module: Any = weakref.ref(module)
        self.settings = settings
        self.displaced = displaced  # what another library had put there

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(), self.settings, self.displaced)

    @property
    def __signature__(self) -> inspect.Signature:
        module = self.module()
        return inspect.signature(getattr(type(module), self.method).__get__(module))

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        if self.displaced is not None:
            return self.displaced(*args, **kwargs)
        module = self.module()
        return getattr(type(module), self.method)(module, *args, **kwargs)


class LayerForward(Override):
    def __call__(
        self, *args: Any, pypto_step: tuple[Step, dict[int, Layer]] | None = None, **kwargs: Any
    ) -> Any:
        if pypto_step is not None:
            step, fused = pypto_step
            if (layer := fused.get(id(self))) is not None:
                return step(layer, args[0], kwargs)
        return self.plain(*args, **kwargs)


class HeadForward(Override):
    def __call__(self, input: Tensor) -> Tensor:
        module = self.module()
        weight, scale, bias = module.weight, module._parameters.get("weight_scale"), module.bias
        split = None
        if self.displaced is not None and sharding.is_gathered(module, self.displaced):
            split = sharding.Split()
            weight, scale, bias = (
                x if x is None else split.local(x) for x in (weight, scale, bias)
            )
        elif self.displaced is not None and only_moves_inputs(module, self.displaced):
            input = input.to(weight.device)
        elif self.displaced is not None or type(weight) is not nn.Parameter:
            return self.plain(input)
        if (
            not _is_inference(input)
            or input.device != weight.device
            or (scale is None and input.dtype != weight.dtype)
            or input.numel() > _MOST_HEAD_ROWS * input.shape[-1]
        ):
            return self.plain(input)
        rows = input.reshape(-1, input.shape[-1])
        logits = self.settings.call(
            torch.ops.pypto.lm_head.default, rows, weight, None, bias, 0.0, after=(scale,)
        ).to(input.dtype)
        logits = logits if split is None else split.gather(logits)
        return logits.view(*input.shape[:-1], logits.shape[1])


class HyperHeadForward(Override):
    def __init__(self, module: nn.Module, settings: Settings, displaced: Any = None) -> None:
        super().__init__(module, settings, displaced)
        self.classes = classes_of(type(module), "HyperHead")

    def __call__(self, x: Tensor) -> Tensor:
        if self.displaced is not None or not _is_inference(x):
            return self.plain(x)
        try:
            named = hyper.head(Reading(self.classes, x.dtype, None), self.module())
        except DeclinedError as declined:
            self.settings.refuse([declined.refusal])
            return self.plain(x)
        args = HYPER_HEAD.positional({**named, "streams": x.flatten(0, 1)})
        return self.settings.call(HYPER_HEAD.op, *args[:-1]).unflatten(0, x.shape[:2])

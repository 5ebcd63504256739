"""The methods that `patch` puts on a model's modules."""

import inspect
import weakref
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from .. import _replay
from .._contracts.checks import MODEL_DTYPES
from .._errors import Reason, Refusal
from .._executors.host_queue import deferred
from .._sharing import one_step
from . import compat
from .batching_step import BatchingStep
from .cache import PagedCache
from .compiled_step import CompiledStep
from .dense_step import DenseStep
from .layers import LayerReader, Weights
from .paged_step import PagedStep
from .replayed_step import ReplayedStep
from .settings import Settings
from .step import Step

_MOST_HEAD_ROWS = 256  # beyond it, fp32 logits would cost more memory than fusing saves time
_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")  # transformers hands on any 4-D mask unread
_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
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
        self, *args: Any, pypto_step: tuple[Step, dict[int, Weights]] | None = None, **kwargs: Any
    ) -> Any:
        if pypto_step is not None:
            step, fused = pypto_step
            if (weights := fused.get(id(self))) is not None:
                return step(
                    weights, args[0], kwargs["position_embeddings"], kwargs["attention_mask"]
                )
        return self.plain(*args, **kwargs)


class DecoderForward(Override):
    """Decides for each layer whether it fuses, then lets the model's own forward call them."""

    def __init__(self, module: nn.Module, settings: Settings, displaced: Any = None) -> None:
        super().__init__(module, settings, displaced)
        self.reader = LayerReader(type(module))
        self.names = list(inspect.signature(type(module).forward).parameters)[1:]
        self.replayers: dict[torch.device, _replay.Replayer] = {}

    def read_layers(self, like: Tensor) -> dict[int, Weights | Refusal]:
        found: dict[int, Weights | Refusal] = {}
        for layer in self.module().layers._modules.values():
            forward = layer.__dict__.get("forward")
            if type(forward) is LayerForward and forward.displaced is None:
                found[id(forward)] = self.reader(layer, like)
            else:
                what = (
                    "is offloaded or dispatched"
                    if hasattr(layer, "_hf_hook")
                    else "was replaced or wrapped"
                )
                found[id(layer)] = Refusal(Reason.MODULE, f"a decoder layer {what}")
        return found

    def _only_chains_layers(self) -> bool:
        """Whether nothing reads a layer's result before the last layer has been called."""
        if torch.compiler.is_compiling() or self.displaced is not None:
            return False
        decoder = self.module()
        layers = decoder.layers._modules.values()
        hooks = (hook for layer in layers for hook in layer._forward_hooks.values())
        return len(layers) <= decoder.config.num_hidden_layers and all(
            map(compat.is_capturing_hook, hooks)
        )

    def _refusal(self, like: Tensor, kwargs: dict[str, Any]) -> Refusal | None:
        """What keeps every layer from fusing."""
        config = self.module().config
        if torch.is_grad_enabled():
            return Refusal(
                Reason.GRADIENT, "gradients are enabled: outside training, use torch.no_grad()"
            )
        if like.dtype not in MODEL_DTYPES or like.is_meta:
            return Refusal(Reason.DTYPE, f"the model is {like.dtype} on {like.device}")
        if torch.is_autocast_enabled(like.device.type):
            return Refusal(Reason.DTYPE, "autocast is enabled")
        if kwargs.get("output_attentions", config.output_attentions):
            return Refusal(Reason.ESCAPE, "output_attentions needs weights that the ops never form")
        if kwargs.get("is_causal", config.__dict__.get("is_causal")) is False:
            return Refusal(Reason.MASK, "attention is not causal")
        if _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1]:
            return Refusal(Reason.MODULE, "a hook is registered for all modules")
        return None

    def _step(self, batch: int, each: int, kwargs: dict[str, Any]) -> Step:
        cache, mask = compat.given_cache(kwargs), kwargs.get("attention_mask")
        if isinstance(cache, PagedCache):
            eager = ReplayedStep if self.settings.replays else PagedStep
            kind = CompiledStep if torch.compiler.is_compiling() else eager
            return kind(self.settings, batch, each, cache, mask)
        if compat.is_batching_cache(cache):
            return BatchingStep(self.settings, each, cache, kwargs)
        config, use_cache = self.module().config, kwargs.get("use_cache")
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            kwargs.pop(compat.OLD_CACHE, None)
            cache = kwargs[compat.CACHE] = DynamicCache(config=config)
        return DenseStep(self.settings, batch, each, cache, config, mask)

    def _ask_for_replay(self, step: Step, layers: list[Weights], device: torch.device) -> None:
        if isinstance(step, CompiledStep):
            self.settings.refuse([_replay.refusal(_replay.PAGED_AND_COMPILED)])
        elif torch.compiler.is_compiling():
            return  # the mode of torch.compile decides
        elif not isinstance(step, ReplayedStep):
            self.settings.refuse([_replay.refusal("the cache is not a PagedCache")])
        elif not layers or not self._only_chains_layers():
            self.settings.refuse([_replay.refusal("a layer is not fused, or has a hook")])
        else:
            if device not in self.replayers:
                self.replayers[device] = _replay.Replayer(device)
            step.chain(layers, self.replayers[device])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(self.names, args, strict=False))
        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens: Any = ids if embeds is None else embeds
        if (
            (ids is None) == (embeds is None)
            or tokens.dim() != (2 if embeds is None else 3)
            or not tokens.numel()
        ):
            return self.plain(**kwargs)  # which says what is wrong
        like = self.module().embed_tokens.weight if embeds is None else embeds
        if refusal := self._refusal(like, kwargs):
            self.settings.refuse([refusal])
            return self.plain(**kwargs)

        step = self._step(tokens.shape[0], tokens.shape[1], kwargs)
        fused, refusals = {}, []
        for key, found in self.read_layers(like).items():
            if isinstance(found, Refusal):
                refusals.append(found)
            elif refusal := step.declines(found):
                refusals.append(refusal)
            else:
                fused[key] = found
        if refusals:
            self.settings.refuse(refusals)
        elif not step.needs_mask:
            kwargs["attention_mask"] = _NO_MASK
        completed = False
        try:
            step.begin()
            if step.each == 1 and like.is_cpu and not refusals and self._only_chains_layers():
                step.last = next(reversed(fused.values()))
                with step.lock, deferred():
                    out = self.plain(**kwargs, pypto_step=(step, fused))
            else:
                if self.settings.replays and step.each == 1 and not like.is_cpu:
                    self._ask_for_replay(step, [] if refusals else [*fused.values()], like.device)
                with nullcontext() if torch.compiler.is_compiling() else one_step():
                    out = self.plain(**kwargs, pypto_step=(step, fused))
            completed = True
        finally:
            step.end(completed)
        return out


class HeadForward(Override):
    def __call__(self, input: Tensor) -> Tensor:
        module = self.module()
        weight, scale = module.weight, module._parameters.get("weight_scale")
        if (
            self.displaced is not None
            or torch.is_grad_enabled()
            or type(weight) is not nn.Parameter
            or input.device != weight.device
            or (scale is None and input.dtype != weight.dtype)
            or input.dtype not in MODEL_DTYPES
            or input.is_meta
            or torch.is_autocast_enabled(input.device.type)
            or input.numel() > _MOST_HEAD_ROWS * input.shape[-1]
        ):
            return self.plain(input)
        rows = input.reshape(-1, input.shape[-1])
        logits = self.settings.call(
            torch.ops.pypto.lm_head.default, rows, weight, None, module.bias, 0.0, after=(scale,)
        )
        return logits.to(input.dtype).view(*input.shape[:-1], weight.shape[0])


class PrepareCache(Override):
    """Gives `generate` a PagedCache wherever it would have made its default one."""

    method = "_prepare_cache_for_generation"

    def __call__(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_default = (
            compat.given_cache(model_kwargs) is None
            and generation_config.cache_implementation is None
        )
        result = self.plain(generation_config, model_kwargs, *args, **kwargs)
        decoder = self.module().base_model
        forward = decoder.__dict__.get("forward")
        if (
            is_default
            and type(model_kwargs.get(compat.CACHE)) is DynamicCache
            and isinstance(forward, DecoderForward)
        ):
            layers = forward.read_layers(decoder.embed_tokens.weight).values()
            # A layer that is not fused would copy its keys out of the pages at every step.
            if (
                all(isinstance(found, Weights) for found in layers)
                and not generation_config.output_attentions
            ):
                model_kwargs[compat.CACHE] = PagedCache()
        return result

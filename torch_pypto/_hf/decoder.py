"""A patched decoder: decides at each step which layers fuse, and on what kind of cache."""

import inspect
import weakref
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from .. import _replay
from .._contracts.checks import MODEL_DTYPES
from .._errors import DeclinedError, FusionError, Reason, Refusal
from .._executors.host_queue import deferred
from .._host import Watch
from .._sharing import one_step
from . import compat, handles
from .batching_step import BatchingStep
from .cache import PagedCache
from .chained_step import ChainedStep
from .compiled_step import CompiledStep
from .dense_step import DenseStep
from .families import FAMILIES, classes_of
from .overrides import LayerForward, Override
from .paged_step import PagedStep
from .plan import Layer
from .reading import Reading, only_moves_inputs
from .replayed_step import ReplayedStep
from .settings import Settings
from .step import Step

_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")  # transformers hands on any 4-D mask unread
_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)


class _Plan(NamedTuple):
    """`layers` are those that can fuse, by the id of their LayerForward.

    `is_chain` says that all do, on one device and rank, and that nothing looks at their results.
    """

    layers: dict[int, Layer]
    refusals: list[Refusal]
    is_chain: bool


class DecoderForward(Override):
    """Lets the model's own forward call the layers, and tells each what to run."""

    def __init__(self, module: nn.Module, settings: Settings, displaced: Any = None) -> None:
        super().__init__(module, settings, displaced)
        self.family, self.classes = (
            FAMILIES[type(module).__name__],
            classes_of(type(module), "Model"),
        )
        self.names = list(inspect.signature(type(module).forward).parameters)[1:]
        self.replayers: dict[torch.device, _replay.Replayer] = {}
        self.handle = handles.new(self)
        # A plan holds weights, which may be replaced at any time, so it goes when its cache does.
        self._plans = weakref.WeakKeyDictionary[Any, tuple[object, Watch, _Plan]]()

    def _read_layer(self, r: Reading, layer: Any) -> Layer:
        forward = layer.__dict__.get("forward")
        if r.watch is not None:
            r.watch.module(layer)
        is_own = type(layer) is self.classes["DecoderLayer"]
        if not is_own or type(forward) is not LayerForward:
            raise DeclinedError(Reason.MODULE, "a decoder layer was replaced or wrapped")
        if forward.displaced is not None and not only_moves_inputs(layer, forward.displaced):
            what = "is offloaded" if hasattr(layer, "_hf_hook") else "has its own forward"
            raise DeclinedError(Reason.MODULE, f"a decoder layer {what}")
        if layer._forward_pre_hooks:
            raise DeclinedError(Reason.MODULE, "a decoder layer has a hook")
        return self.family.read(r, layer)

    def read(self, dtype: torch.dtype, watch: Watch | None = None) -> _Plan:
        decoder, layers, refusals = self.module(), {}, []
        modules = list(decoder.layers._modules.values())
        for module in modules:
            try:
                found = self._read_layer(Reading(self.classes, dtype, watch), module)
                layers[id(module.__dict__["forward"])] = found
            except DeclinedError as declined:
                refusals.append(declined.refusal)
        is_chain = (
            watch is not None
            and not refusals
            and self.displaced is None
            and len(modules) <= decoder.config.num_hidden_layers
            and len({layer.device for layer in layers.values()}) == 1
            and not any(layer.is_split for layer in layers.values())
            and all(compat.is_capturing_hook(h) for m in modules for h in m._forward_hooks.values())
        )
        return _Plan(layers, refusals, is_chain)

    def _plan(self, cache: Any, dtype: torch.dtype) -> _Plan:
        if torch.compiler.is_compiling():
            return self.read(dtype)
        key = (
            dtype,
            self.module().embed_tokens.weight.device,
            *self.module().layers._modules.values(),
        )
        known = None if cache is None else self._plans.get(cache)
        if known is None or known[0] != key or not known[1].is_unchanged():
            watch = Watch()
            known = key, watch, self.read(dtype, watch)
            if cache is not None:
                self._plans[cache] = known
        return known[2]

    def layer_for(self, step: PagedStep, index: int, dtype: torch.dtype) -> Layer:
        """For a compiled graph, which has found that this layer fuses."""
        if step.layers is None:
            plan = self._plan(step.cache, dtype)
            step.layers = {layer.index: layer for layer in plan.layers.values()}
        if index not in step.layers:
            raise FusionError(f"layer {index} has changed since it was compiled, and cannot fuse")
        return step.layers[index]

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
        if kwargs.get("output_router_logits", config.__dict__.get("output_router_logits")):
            return Refusal(Reason.ESCAPE, "output_router_logits needs what the ops do not return")
        # generate_batch says so too, and means that its own mask is causal already.
        is_batching = compat.is_batching_cache(compat.given_cache(kwargs))
        if kwargs.get("is_causal", config.__dict__.get("is_causal")) is False and not is_batching:
            return Refusal(Reason.MASK, "attention is not causal")
        if _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1]:
            return Refusal(Reason.MODULE, "a hook is registered for all modules")
        return None

    def _cache(self, plan: _Plan, kwargs: dict[str, Any]) -> Any:
        """The cache of a call that brings none. The model gets it only if it is to return it."""
        config, use_cache = self.module().config, kwargs.get("use_cache")
        cache: Any = None
        if self.family.mask_key and not plan.refusals and not torch.compiler.is_compiling():
            cache = PagedCache()
        if config.use_cache if use_cache is None else use_cache:
            kwargs.pop(compat.OLD_CACHE, None)
            cache = kwargs[compat.CACHE] = DynamicCache(config=config) if cache is None else cache
        return cache

    def _step(self, batch: int, each: int, cache: Any, kwargs: dict[str, Any]) -> Step:
        mask = kwargs.get("attention_mask")
        if isinstance(cache, PagedCache):
            if torch.compiler.is_compiling():
                return CompiledStep(self.settings, batch, each, cache, mask, self.handle)
            kind = ReplayedStep if self.settings.replays else ChainedStep
            return kind(self.settings, batch, each, cache, mask)
        if compat.is_batching_cache(cache):
            return BatchingStep(self.settings, each, cache, kwargs)
        return DenseStep(self.settings, batch, each, cache, self.module().config, mask)

    def _ask_for_replay(self, step: Step, chain: list[Layer], device: torch.device) -> None:
        if isinstance(step, CompiledStep):
            self.settings.refuse([_replay.refusal(_replay.PAGED_AND_COMPILED)])
        elif torch.compiler.is_compiling():
            return  # the mode of torch.compile decides
        elif not isinstance(step, ReplayedStep):
            self.settings.refuse([_replay.refusal("the cache is not a PagedCache")])
        elif not chain:
            why = "a layer is not fused, has a hook, or is spread over devices"
            self.settings.refuse([_replay.refusal(why)])
        else:
            if device not in self.replayers:
                self.replayers[device] = _replay.Replayer(device)
            step.replay(chain, self.replayers[device])

    def _check_all_fuse(self, cache: Any, refusals: list[Refusal]) -> None:
        if self.family.mask_key and isinstance(cache, PagedCache):
            raise ValueError(
                f"a PagedCache holds this model only while all its layers fuse, and {refusals[0]}: "
                "use a DynamicCache"
            )

    def _no_mask(self, step: PagedStep, layers: dict[int, Layer], like: Tensor) -> Any:
        """What keeps the model from building a mask that no layer would read."""
        if (key := self.family.mask_key) is None:
            return _NO_MASK
        # A model that compresses takes positions from these counts, unless it is given them.
        if any(layer.entry_rope is not None for layer in layers.values()):
            return {key: step.upload_counts(like.device)}
        return {} if any(layer.window for layer in layers.values()) else {key: None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(self.names, args, strict=False))
        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens: Any = ids if embeds is None else embeds
        cache = compat.given_cache(kwargs)
        if (
            (ids is None) == (embeds is None)
            or tokens.dim() != (2 if embeds is None else 3)
            or not tokens.numel()
            or compat.is_probe_cache(cache)
        ):
            return self.plain(**kwargs)  # which says what is wrong
        like = self.module().embed_tokens.weight if embeds is None else embeds
        if refusal := self._refusal(like, kwargs):
            self.settings.refuse([refusal])
            self._check_all_fuse(cache, [refusal])
            return self.plain(**kwargs)

        plan = self._plan(cache, like.dtype)
        cache = self._cache(plan, kwargs) if cache is None else cache
        step = self._step(tokens.shape[0], tokens.shape[1], cache, kwargs)
        fused, refusals = {}, list(plan.refusals)
        for key, layer in plan.layers.items():
            if refusal := step.declines(layer):
                refusals.append(refusal)
            else:
                fused[key] = layer
        if refusals:
            self.settings.refuse(refusals)
            self._check_all_fuse(cache, refusals)
        chain = list(fused.values()) if plan.is_chain and not refusals else []
        completed = False
        try:
            step.begin()
            if not refusals and isinstance(step, PagedStep):
                kwargs["attention_mask"] = self._no_mask(step, fused, like)
            if step.each == 1 and chain and chain[0].device.type == "cpu":
                step.chain(chain)
                with step.lock, deferred():
                    out = self.plain(**kwargs, pypto_step=(step, fused))
            else:
                if self.settings.replays and step.each == 1 and not like.is_cpu:
                    self._ask_for_replay(step, chain, like.device)
                with nullcontext() if torch.compiler.is_compiling() else one_step():
                    out = self.plain(**kwargs, pypto_step=(step, fused))
            completed = True
        finally:
            step.end(completed)
        return out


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
            cache, like = PagedCache(), decoder.embed_tokens.weight
            asked = model_kwargs | {"output_attentions": generation_config.output_attentions}
            # A layer that is not fused would copy its keys out of the pages at every step.
            if not forward._refusal(like, asked) and not forward._plan(cache, like.dtype).refusals:
                model_kwargs[compat.CACHE] = cache
        return result

"""A patched decoder: decides at each call how its step is run.

transformers' own `forward` always runs. It is given one of three things to call:

- One stand-in for all the layers, where nothing can look between them.
- The layers, which share a step that is planned from the decoder's arguments.
- The layers, each of which makes a step of what it is given, or runs unfused.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ..._runtime import replay
from ..._runtime.errors import Refusal
from .. import compat
from ..cache import PagedCache
from ..families import DECODERS
from . import compiled, masks, passes, plan, refusals, replayed
from .overrides import LayerForward, Override
from .passes import DecoderCall, ForwardPass
from .plan import Plan
from .settings import Settings

_NO_MASK = torch.empty(0, 0, 0, 0, device="cpu")  # transformers hands on any 4-D mask unread


class _AllLayers:
    def __init__(self, run: ForwardPass, first: nn.Module) -> None:
        self.run = run
        self.attention_type = first.__dict__.get("attention_type")  # older transformers asks

    def __call__(self, hidden: Tensor, **kwargs: Any) -> Any:
        return self.run.returned(self.run.layers(0, len(self.run.plan.members), hidden, kwargs))


class DecoderForward(Override):
    def __init__(self, module: nn.Module, settings: Settings, kind: type, displaced: Any) -> None:
        super().__init__(module, settings, kind, displaced)
        self.counts_key = DECODERS[kind.__name__].counts_key
        self.replayers: dict[torch.device, replay.Replayer] = {}

    def read(self, dtype: torch.dtype) -> Plan:
        return plan.read(self.module(), self.displaced, dtype, LayerForward)

    def read_for_tracing(self, dtype: torch.dtype) -> Plan:
        found = self.read(dtype)
        found.watch.module(self.module())
        return found

    def state(self) -> tuple[object, ...]:
        """A watch on the decoder would hold it, and so its weights, as long as a cache lives."""
        decoder = self.module()
        held = (each for each in decoder.__dict__.values() if each is not self)
        return type(decoder), sys.intern(str(self.like().device)), *held

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = compat.parameters(type(self.module()))
        if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
            return self.plain(*args, **kwargs)
        kwargs.update({names[i]: arg for i, arg in enumerate(args)})
        if torch.compiler.is_compiling():
            return self._forward(kwargs)
        if (run := kwargs.pop("pypto_step", None)) is not None:  # the model has planned the step
            return self._through(run, kwargs)
        return self._eagerly(kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eagerly(self, kwargs: dict[str, Any]) -> Any:
        cache = compat.given_cache(kwargs)
        if not isinstance(cache, PagedCache):
            return self._forward(kwargs)
        restore = cache.checkpoint()
        try:
            return self._forward(kwargs)
        except BaseException:
            restore()
            raise

    def _forward(self, kwargs: dict[str, Any]) -> Any:
        run = self.planned(kwargs)
        if run is None:
            return self.plain(**kwargs)  # which says what is wrong
        if isinstance(run, list):
            embeds = kwargs.get("inputs_embeds")
            return self._by_layer(run, kwargs["input_ids"] if embeds is None else embeds, kwargs)
        out = self._through(run, kwargs)
        run.finish()
        return out

    def planned(
        self, kwargs: dict[str, Any], is_models: bool = False
    ) -> ForwardPass | list[Refusal] | None:
        """The call's pass, or why each layer is on its own, or None for a call that is malformed.

        `is_models` says that the whole model's call is to be replayed, with all that it returns.
        """
        decoder, cache = self.module(), compat.given_cache(kwargs)
        ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        tokens: Any = ids if embeds is None else embeds
        if (
            (ids is None) == (embeds is None)
            or tokens.dim() != (2 if embeds is None else 3)
            or not tokens.numel()
            or compat.is_probe_cache(cache)
        ):
            return None
        like = self.like() if embeds is None else embeds
        refusal = refusals.of_context(like) if embeds is None else refusals.of_input(like)
        if refusal:
            return [refusal]
        use_cache = kwargs.get("use_cache")
        use_cache = decoder.config.use_cache if use_cache is None else use_cache
        own = self._own_cache(use_cache) if cache is None else cache
        found: Plan | None = self.current(own, like.dtype)
        if found is None:  # each layer says whether that concerns it
            return [refusals.CHANGED] if self.counts_key else []
        if refusal := refusals.of_arguments(decoder.config, kwargs, found.words):
            return [refusal]

        call = DecoderCall(
            own,
            tokens.shape[0],
            tokens.shape[1],
            cache is None and not use_cache,
            kwargs.get("attention_mask"),
            kwargs,
        )
        run = passes.obstacle(found, call) or self._pass(found, call, is_models)
        if isinstance(run, Refusal):
            # The layers of the other families can do without a planned step.
            more = [run] if self.counts_key else passes.cache_refusals(found, own)
            if more and isinstance(own, PagedCache):
                more = [run]  # on its pages, they would not arise
            return [*found.refusals, *more]
        return run

    def _through(self, run: ForwardPass, kwargs: dict[str, Any]) -> Any:
        """transformers' `forward`, with that pass for its layers."""
        decoder, call = self.module(), run.call
        if compat.given_cache(kwargs) is None and not call.is_cacheless:
            kwargs.pop(compat.OLD_CACHE, None)
            kwargs[compat.CACHE] = call.cache
        if not run.plan.is_hooked:
            kwargs["attention_mask"] = self._no_mask(run.plan, call, kwargs)
        if not run.is_closed or torch.compiler.is_compiling():
            return self.plain(**kwargs, pypto_step=run)
        # The same attributes and children, and so the same embedding, RoPE and norm.
        view = object.__new__(type(decoder))
        vars(view).update(vars(decoder), layers=[_AllLayers(run, decoder.layers[0])])
        return type(decoder).forward(view, **kwargs)

    def like(self) -> Tensor:
        """A tensor with the dtype and device of the embeddings."""
        decoder = self.module()
        weight = getattr(decoder.embed_tokens, "weight", None)
        return weight if isinstance(weight, Tensor) else next(decoder.parameters())

    def _own_cache(self, use_cache: bool) -> Any:
        """For a call that brings none. The model gets it only if it is to return it."""
        if self.counts_key and not torch.compiler.is_compiling():
            return PagedCache()
        return DynamicCache(config=self.module().config) if use_cache else None

    def _by_layer(self, refused: list[Refusal], tokens: Tensor, kwargs: dict[str, Any]) -> Any:
        cache = compat.given_cache(kwargs)
        if isinstance(cache, PagedCache) and torch.compiler.is_compiling():
            return self._eagerly(kwargs)
        self.settings.refuse(refused)
        if self.settings.replays and tokens.shape[1] == 1 and not tokens.is_cpu:
            self._refuse_replay(cache)
        if isinstance(cache, PagedCache):
            masks.check_padding_stays_hidden(kwargs.get("attention_mask"), cache, tokens.shape[1])
            config = self.module().config
            cache.check_layer_count(config.num_hidden_layers)
            has_states = "linear_attention" in (getattr(config, "layer_types", None) or ())
            cache.unpaged(config if self.counts_key or has_states else None)
        return self.plain(**kwargs)

    def _pass(self, found: Plan, call: DecoderCall, is_models: bool) -> ForwardPass | Refusal:
        decoder, kwargs = self.module(), call.kwargs
        wants_states = kwargs.get("output_hidden_states", decoder.config.output_hidden_states)
        # Qwen3-VL adds an image's features to the results of its first layers.
        is_seen = wants_states or kwargs.get("deepstack_visual_embeds") is not None
        is_own = not found.is_hooked and self.displaced is None
        is_closed, rope = is_own and not is_seen, decoder.rotary_emb
        is_paged, device = isinstance(call.cache, PagedCache), found.layout[0].device
        if self.settings.replays and device.type != "cpu":
            can_replay = is_paged and not torch.compiler.is_compiling()
            can_replay = can_replay and (is_closed or (is_own and is_models))
            if can_replay and replayed.suits(found, call, decoder):
                if device not in self.replayers:
                    self.replayers[device] = replay.Replayer(device)
                kind = partial(replayed.ReplayedPass, self.replayers[device])
                return passes.on_pages(self.settings, found, call, is_closed, rope, kind)
            if call.count == 1:
                self._refuse_replay(call.cache)
        if not is_paged:
            return ForwardPass(self.settings, found, call, is_closed)
        if torch.compiler.is_compiling():
            return compiled.CompiledPass(self.settings, found, call, is_closed, self.handle)
        return passes.on_pages(self.settings, found, call, is_closed, rope)

    def _refuse_replay(self, cache: Any) -> None:
        if not isinstance(cache, PagedCache):
            why = None if torch.compiler.is_compiling() else "the cache is not a PagedCache"
        elif torch.compiler.is_compiling():
            why = replay.PAGED_AND_COMPILED
        else:
            why = (
                "a layer is not fused, has a hook, is spread over devices without HCCL or NCCL, "
                "or gives output_hidden_states to code of your own"
            )
        self.settings.refuse([replay.refusal(why)] if why else [])

    def _no_mask(self, found: Plan, call: DecoderCall, kwargs: dict[str, Any]) -> Any:
        """What keeps the model from building a mask that no layer would read."""
        if self.counts_key is None:
            return _NO_MASK
        if not any(group.layer.rate for group in found.groups):
            return {} if found.layout[0].window else {self.counts_key: None}
        if kwargs.get("position_ids") is not None:
            return {}
        # A model that compresses takes its positions from the running count of real tokens.
        past, mask, embeds = call.cache.get_seq_length(), call.mask, kwargs.get("inputs_embeds")
        device = (self.like() if embeds is None else embeds).device
        if mask is None:
            counts = torch.arange(past + 1, past + call.count + 1, device=device)[None]
        else:
            counts = mask[:, : past + call.count].to(device).cumsum(1, dtype=torch.long)
        return {self.counts_key: counts}

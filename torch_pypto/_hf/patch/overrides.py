"""The methods that `patch` puts on a model's modules, other than the decoder's."""

import inspect
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from ..._host import Watch
from ..._ops.families.deepseek_v4 import HYPER_HEAD
from ..._runtime import program
from ..._runtime.choice import preferred
from ..._runtime.errors import Reason, Refusal
from .. import compat, handles, parallel, provenance
from ..cache import PagedCache
from ..families import DECODERS, deepseek_v4
from ..families.reading import Reading, only_moves_inputs
from ..quantization.modules import QuantizedLinear, weight_of
from . import masks, metadata, plan, refusals, step, tracing
from .settings import Settings

_MOST_HEAD_ROWS = 256  # beyond it, fp32 logits would cost more memory than fusing saves time


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _read_while_tracing(handle: Tensor, dtype: torch.dtype) -> None:
    """Dynamo runs this as it traces, and does not trace it."""
    override = handles.find(handle)
    known = override.traced.get(dtype)
    if known is None or not known.watch.is_unchanged:
        override.traced = {dtype: override.read_for_tracing(dtype)}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _will_change(handle: Tensor, dtype: torch.dtype) -> bool:
    return tracing.will_change(handles.find(handle).traced[dtype].watch)


class Override:
    """Stands in a module's `__dict__` for one method.

    It refers to the module weakly, so that dropping a model frees its weights at once, and it
    follows the module through `deepcopy` and pickling. `kind` is the class of the model's decoder.
    """

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module, settings: Settings, kind: type, displaced: Any) -> None:
        self.module: Any = weakref.ref(module)
        self.settings, self.kind = settings, kind
        self.displaced = displaced  # what another library had put there
        self.handle = handles.new(self)
        self.traced: dict[torch.dtype, Any] = {}
        # A plan holds weights, which may be replaced at any time, so it goes when its cache does.
        self._plans = weakref.WeakKeyDictionary[Any, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(), self.settings, self.kind, self.displaced)

    @property
    def __signature__(self) -> inspect.Signature:
        module = self.module()
        return inspect.signature(getattr(type(module), self.method).__get__(module))

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        if self.displaced is not None:
            return self.displaced(*args, **kwargs)
        module = self.module()
        return getattr(type(module), self.method)(module, *args, **kwargs)

    def read(self, dtype: torch.dtype) -> Any:
        """What it knows of its module, with the `watch` that says for how long."""
        raise NotImplementedError

    def read_for_tracing(self, dtype: torch.dtype) -> Any:
        return self.read(dtype)

    def state(self) -> tuple[object, ...]:
        """What a reading depends on beyond its watch, compared by identity."""
        return ()

    def current(self, holder: Any, dtype: torch.dtype) -> Any:
        """`read(dtype)`, which is kept for as long as it is true and `holder` lives.

        None in a graph that has changed the module: it cannot be read until the graph has run.
        """
        if torch.compiler.is_compiling():
            _read_while_tracing(self.handle, dtype)
            found = self.traced[dtype]
            if not found.watch.is_unchanged:  # asking makes it a guard of the graph
                raise RuntimeError("the model changed while it was being traced")
            is_stale = torch.compiler.is_dynamo_compiling() and _will_change(self.handle, dtype)
            return None if is_stale else found
        state = dtype, *self.state()
        can_hold = isinstance(holder, Cache | Override) or compat.is_batching_cache(holder)
        known, found = self._plans.get(holder, ((), None)) if can_hold else ((), None)
        if len(known) != len(state) or not all(a is b for a, b in zip(known, state, strict=True)):
            found = None
        if found is None or not found.watch.is_unchanged:
            found = self.read(dtype)
            if can_hold:
                self._plans[holder] = state, found
        return found


class LayerForward(Override):
    """A layer is part of the step that its decoder has planned, or else a step of its own.

    That one assumes nothing of its caller: it takes the mask, tables and cache that it is given.
    """

    def read(self, dtype: torch.dtype) -> plan.LayerPlan:
        return plan.read_layer(self.kind, self.module(), self.displaced, dtype)

    def __call__(self, *args: Any, pypto_step: Any = None, **kwargs: Any) -> Any:
        if pypto_step is not None and (out := pypto_step.layer(self, args, kwargs)) is not None:
            return pypto_step.returned(out)
        names = compat.parameters(type(self.module()))[: len(args)]
        named = {**kwargs, **{name: args[i] for i, name in enumerate(names)}}
        hidden, cache = named.pop("hidden_states", None), compat.given_cache(named)
        if isinstance(cache, PagedCache) and not hasattr(self.module(), "linear_attn"):
            index = getattr(getattr(self.module(), "self_attn", None), "layer_idx", 0)
            masks.check_padding_stays_hidden(
                named.get("attention_mask"), cache, hidden.shape[1], index
            )
        if DECODERS[self.kind.__name__].counts_key is not None:  # it needs a planned step
            self.settings.refuse([] if pypto_step is None else [refusals.CHANGED])
        elif not compat.is_probe_cache(cache):
            if isinstance(out := self._alone(hidden, named), Tensor):
                return out
            self.settings.refuse([out])
        return self.plain(*args, **kwargs)

    def _alone(self, hidden: Any, kwargs: dict[str, Any]) -> Tensor | Refusal:
        if refusal := refusals.of_input(hidden):
            return refusal
        cache, mask = compat.given_cache(kwargs), kwargs.get("attention_mask")
        if (found := self.current(cache, hidden.dtype)) is None:
            return refusals.CHANGED
        layer, refusal, watch, words = found
        if layer is None:
            return refusal
        is_batching = compat.is_batching_cache(cache)
        if hidden.shape[2:] != layer.shape or not hidden.numel():
            return Refusal(Reason.PATTERN, "a layer's input is not as its decoder's")
        config = None if layer.layout.states else self.module().self_attn.config
        if refusal := (
            refusals.of_arguments(config, kwargs, words)
            or refusals.of_cache(cache, layer)
            or (None if is_batching else refusals.of_mask(mask, layer, *hidden.shape[:2]))
        ):
            return refusal
        if not layer.takes(kwargs.get("position_embeddings")):
            return Refusal(Reason.PATTERN, "a layer's RoPE tables are not as its decoder's")
        groups, tokens = [plan.Group(layer)], metadata.Tokens.of(hidden, kwargs)
        if is_batching:
            planned = metadata.batching(groups, tokens, cache, kwargs)
        else:
            if isinstance(cache, PagedCache):
                cache = cache.unpaged_for(layer.index, tokens.batch, tokens.count)
                if layer.layout.states and (refusal := refusals.of_cache(cache, layer)):
                    return refusal
            planned = metadata.unpaged(groups, tokens, cache, [mask])
        return step.run(self.settings, planned, [plan.Member(layer, 0, watch, self)], hidden)


class _Head(NamedTuple):
    args: list[Any] | None
    refusal: Refusal | None
    watch: Watch


class HeadForward(Override):
    def read(self, dtype: torch.dtype) -> _Head:
        """It looks its weights up at each call, and so holds none."""
        codes = [provenance.of_class(kind, "forward") for kind in (nn.Linear, QuantizedLinear)]
        _, refusal = plan.attempt(lambda: [code.check() for code in codes])
        return _Head(None, refusal, plan.watching((), codes))

    def __call__(self, input: Tensor) -> Tensor:
        module = self.module()
        kind: type = type(module)
        if kind not in (nn.Linear, QuantizedLinear) or refusals.of_input(input):
            return self.plain(input)
        found = self.current(self, input.dtype)
        if refusal := refusals.CHANGED if found is None else found.refusal:
            self.settings.refuse([refusal])
            return self.plain(input)
        weight, split = weight_of(module), None
        if self.displaced is not None and parallel.is_gathered(module, self.displaced):
            split = parallel.Split()
            weight = weight.map(lambda x: split.local(x) if parallel.is_split(x) else x)
        elif self.displaced is not None and only_moves_inputs(module, self.displaced):
            input = input.to(weight.values.device)
        elif self.displaced is not None or type(weight.values) is not nn.Parameter:
            return self.plain(input)
        values, bias = weight.values, weight.bias
        if (
            input.device != values.device
            or values.layout is not torch.strided
            or values.dtype != (weight.format.dtype or input.dtype)
            or (bias is not None and (bias.shape, bias.dtype) != (values.shape[:1], input.dtype))
            or not 0 < input.numel() <= _MOST_HEAD_ROWS * input.shape[-1]
        ):
            return self.plain(input)
        executor = preferred(self.settings.executor, input.device)
        args = [input.reshape(-1, input.shape[-1]), values, None, bias, 0.0, executor, weight.scale]
        args += [None, weight.format.name, weight.order] if weight.format.is_named else []
        run = program.trace if torch.compiler.is_compiling() else program.run
        logits = run([program.Call("lm_head", args)], self.settings.launch)[0].to(input.dtype)
        logits = logits if split is None else parallel.gather(split.group, logits.shape[1:], logits)
        return logits.view(*input.shape[:-1], logits.shape[1])


class HyperHeadForward(Override):
    def read(self, dtype: torch.dtype) -> _Head:
        r = Reading(self.kind, dtype)
        named, refusal = plan.attempt(lambda: deepseek_v4.head(r, self.module()))
        args = None if named is None else list(HYPER_HEAD.positional(named))
        return _Head(args, refusal, plan.watching([r.watch], r.codes))

    def __call__(self, x: Tensor) -> Tensor:
        if self.displaced is not None or refusals.of_input(x) or x.dim() != 4:
            return self.plain(x)
        found = self.current(self, x.dtype)
        if refusal := refusals.CHANGED if found is None else found.refusal:
            self.settings.refuse([refusal])
            return self.plain(x)
        args = [x.flatten(0, 1), *found.args[1:]]
        op = torch.ops.pypto.hyper_head.default
        return self.settings.launch(op, "hyper_head", args).unflatten(0, x.shape[:2])

"""With `mode="reduce-overhead"`, a whole model's step is one graph, from token ids to logits.

It captures transformers' own `forward`. A replay runs none of that code, so all of it must be
known, as a fused layer's is. Where it is not, the model runs and only its layers are replayed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat, provenance
from ..architecture import path_to_decoder
from ..cache import PagedCache
from ..families.reading import has_hook
from ..quantization.modules import BiasedRMSNorm, QuantizedLinear
from . import replayed
from .decoder import DecoderForward
from .overrides import Override

_PASSED_ON = ("input_ids", "position_ids", "use_cache", "return_dict", "output_hidden_states")
_PLANNED_FROM = (
    *("attention_mask", "cache_position", compat.CACHE, compat.OLD_CACHE),
    *("output_attentions", "output_router_logits"),
)
# A model with a vision tower reads these only for images, or to make positions.
_FOR_POSITIONS = ("image_grid_thw", "video_grid_thw", "mm_token_type_ids")
_KNOWN = {*_PASSED_ON, *_PLANNED_FROM, *_FOR_POSITIONS, "logits_to_keep"}
_LEAVES = nn.Embedding, nn.Linear, QuantizedLinear, BiasedRMSNorm
_DECORATORS_READ = "return_dict", "use_cache", "output_hidden_states", "tie_last_hidden_states"


def _own_code(module: nn.Module) -> provenance.Code | None:
    """What a call of the module runs, hooks apart, if that is all its package's own."""
    forward, kind = vars(module).get("forward"), type(module)
    if isinstance(forward, Override):
        is_own = forward.displaced is None
    else:
        is_own = provenance.has_own_forward(module)
    if not is_own or not kind.__module__.startswith(("transformers.", "torch.", "torch_pypto.")):
        return None
    code = provenance.of_class(kind, "forward")
    return None if code.replaced or code.methods & vars(module).keys() - {"forward"} else code


def _is_called_plainly(module: nn.Module) -> bool:
    return not has_hook(module) and module._compiled_call_impl is None


def _read(module: Any, code: provenance.Code) -> Iterator[tuple[str, object]]:
    for name in (*sorted(code.attributes), *(f"config.{each}" for each in _DECORATORS_READ)):
        own = name.removeprefix("config.")
        yield name, vars(module).get(name) if own == name else getattr(module.config, own, None)


def _around_layers(path: list[Any], home: str, device: torch.device) -> list[Any] | None:
    """All that the modules around the layers depend on, or None if a graph cannot hold them."""
    model, decoder, held = path[0], path[-1], list[Any]()
    for module in path:
        if (code := _own_code(module)) is None:
            return None
        held.append(replayed.settings(_read(module, code)))
    ends = [each for name, each in decoder.named_children() if name != "layers"]
    for module in (inner for each in (*ends, model.lm_head) for inner in each.modules()):
        kind = type(module)
        is_known = (kind in _LEAVES or kind.__module__ == home) and _own_code(module)
        if not is_known or not _is_called_plainly(module) or getattr(module, "max_norm", None):
            return None
        held += [kind.__name__, *replayed.state_of(module)]
    tensors = [each for each in held if isinstance(each, Tensor)]
    is_plain = all(type(x) in (Tensor, nn.Parameter) and x.device == device for x in tensors)
    is_plain &= all(map(_is_called_plainly, path[1:]))
    return held if is_plain and replayed.is_fixed(decoder.rotary_emb, device) else None


def _is_a_step(given: dict[str, Any], has_tower: bool) -> bool:
    ids, positions = given.get("input_ids"), given.get("position_ids")
    return (
        isinstance(compat.given_cache(given), PagedCache)
        and given.keys() <= _KNOWN
        and type(ids) is Tensor
        and ids.dim() == 2
        and ids.shape[1] <= replayed.MOST_TOKENS
        and not ids.is_cpu
        and type(given.get("logits_to_keep", 0)) is int
        and (not has_tower if positions is None else positions.device == ids.device)
    )


class ModelForward(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        out = None if torch.compiler.is_compiling() else self._replayed(args, kwargs)
        return self.plain(*args, **kwargs) if out is None else out

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _replayed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None, with the cache as it was, unless the call is one graph."""
        model = self.module()
        named, path = (
            dict(zip(compat.parameters(type(model)), args, strict=False)),
            path_to_decoder(model),
        )
        given = {name: value for name, value in (named | kwargs).items() if value is not None}
        forward = vars(path[-1]).get("forward")
        if (
            len(named | kwargs) != len(args) + len(kwargs)
            or type(forward) is not DecoderForward
            or not hasattr(model, "lm_head")
            or not _is_a_step(given, len(path) > 2)
            or (held := _around_layers(path, self.kind.__module__, given["input_ids"].device))
            is None
        ):
            return None
        cache = compat.given_cache(given)
        restore, out = cache.checkpoint(), None
        try:
            planning = {
                name: given[name] for name in (*_PASSED_ON, *_PLANNED_FROM) if name in given
            }
            if isinstance(run := forward.planned(planning, True), replayed.ReplayedPass):
                results = self._replay(run, given, held)
                run.finish()
                out = results
        finally:
            if out is None:
                restore()
        return out

    def _replay(self, run: replayed.ReplayedPass, given: dict[str, Any], held: list[Any]) -> Any:
        def step(arguments: dict[str, Any]) -> Any:
            if "position_ids" not in arguments:
                arguments["position_ids"] = run.positions()
            return self.plain(**arguments, **{compat.CACHE: run.call.cache}, pypto_step=run)

        names = *_PASSED_ON, "logits_to_keep", "output_attentions", "output_router_logits"
        # Older transformers returns the offsets of an image's positions with each step.
        passed = run.call.cache, getattr(self.module().base_model, "rope_deltas", None)
        return run.replay(
            step, {name: given[name] for name in names if name in given}, held, passed
        )

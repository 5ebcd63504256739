"""What is known of a model: which layers fuse, and whether a step can be planned as a whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ..._host import Watch
from ..._runtime.errors import DeclinedError, Reason, Refusal
from .. import compat, provenance
from ..cache.layout import Layout
from ..families import DECODERS, implementations
from ..families.layer import Layer
from ..families.reading import OFFLOADED, Reading, has_hook, only_moves_inputs
from ..provenance import Code

T = TypeVar("T")


class LayerPlan(NamedTuple):
    """`layer`, or why there is none, for as long as `watch` is unchanged.

    `words` has every keyword argument that the layer's own code might read.
    """

    layer: Layer | None
    refusal: Refusal | None
    watch: Watch
    words: frozenset[str]


class Group(NamedTuple):
    """Layers that take the same paging. `layer` is the first, and `mask_key` names their mask."""

    layer: Layer
    window: int = 0
    mask_key: str | None = None


class Member(NamedTuple):
    """`forward` is what `patch` put on the layer's module."""

    layer: Layer
    group: int
    watch: Watch
    forward: object


@dataclass(frozen=True, eq=False)
class Plan:
    """`refusals` are those of single layers.

    Without an `obstacle`, all layers fuse and the first gets the decoder's own arguments.
    Then a step is planned from the decoder's arguments, and `members` has the layers in order.
    `is_hooked` says that other code runs between them, or before them, and `shows_arguments`
    that it is given their keyword arguments.
    """

    watch: Watch
    words: frozenset[str]
    refusals: list[Refusal]
    obstacle: Refusal | None
    members: list[Member]
    groups: list[Group]
    layout: Layout
    is_hooked: bool
    shows_arguments: bool
    takes_mrope: bool  # position_ids may have a leading axis

    @property
    def implementation(self) -> str:
        """Of attention, which a recurrent layer lacks."""
        return max([group.layer.implementation for group in self.groups])

    @property
    def has_states(self) -> bool:
        return any(group.layer.layout.states for group in self.groups)


def attempt(read: Callable[[], T]) -> tuple[T | None, Refusal | None]:
    try:
        return read(), None
    except DeclinedError as declined:
        return None, declined.refusal
    except (LookupError, AttributeError, TypeError, ArithmeticError) as error:
        return None, Refusal(
            Reason.MODULE,
            f"a module is not built as transformers builds it, and reading it raised {error!r}",
        )


def watching(watches: Iterable[Watch], codes: Iterable[Code]) -> Watch:
    watch = Watch()
    for each in (*watches, *(code.watch for code in codes)):
        watch.include(each)
    return watch


def _words(codes: Iterable[Code]) -> frozenset[str]:
    return frozenset[str]().union(*(code.words for code in codes))


def _read_layer(r: Reading, kind: type, module: Any, displaced: Any) -> Layer:
    r.watch.module(module)
    if not r.is_a(module, "DecoderLayer"):
        raise DeclinedError(Reason.MODULE, "a decoder layer was replaced or wrapped")
    if displaced is not None and not only_moves_inputs(module, displaced):
        what = OFFLOADED if hasattr(module, "_hf_hook") else "has its own forward"
        raise DeclinedError(Reason.MODULE, f"a decoder layer {what}")
    r.enter(module)
    layer = DECODERS[kind.__name__].read(r, module)
    r.finish()
    return layer


def read_layer(kind: type, module: nn.Module, displaced: Any, dtype: torch.dtype) -> LayerPlan:
    """Of a layer on its own. `kind` is its decoder's class."""
    r = Reading(kind, dtype)
    found = attempt(lambda: _read_layer(r, kind, module, displaced))
    return LayerPlan(*found, watching([r.watch], r.codes), _words(r.codes))


def _mask_kind(r: Reading, decoder: Any, module: Any, index: int) -> tuple[int, str | None]:
    """The window of the mask that the decoder gives this layer, and its name among several."""
    key, is_sliding = None, r.reads(decoder, "config.sliding_window")
    if r.reads(decoder, "has_sliding_layers"):
        key = compat.layer_type(decoder.config, module, index)
        is_sliding = key == "sliding_attention" and r.value(decoder, "has_sliding_layers")
        if not is_sliding and key != "full_attention":
            raise DeclinedError(Reason.MASK, f"the decoder makes no mask for {key}")
        r.ignore(decoder, "has_sliding_layers", "config.layer_types")
    elif r.reads(decoder, "hc_head"):
        is_sliding = True
        r.ignore(decoder, "hc_head", "config.hc_mult", "config.layer_types")
    elif "block_type" in vars(module):
        r.ignore(decoder, "config.layer_types")
        if (key := decoder.config.layer_types[index]) != module.block_type:
            raise DeclinedError(Reason.MASK, f"a {module.block_type} layer gets the mask of {key}")
    elif r.reads(decoder, "config.layer_types"):
        r.ignore(decoder, "config.layer_types")
        is_sliding = (key := decoder.config.layer_types[index]) == "sliding_attention"
        if not is_sliding and key != "full_attention":
            raise DeclinedError(Reason.MASK, f"the decoder makes no mask for {key}")
    window = r.value(decoder, "config.sliding_window") if is_sliding else None
    if window is not None and not (isinstance(window, int) and window > 0):
        raise DeclinedError(Reason.MASK, f"sliding_window is {window}")
    return window or 0, key


def _shows_arguments(module: Any) -> bool:
    return bool(module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs)


def _group(r: Reading, decoder: Any, module: Any, layer: Layer, index: int) -> Group:
    window, key = _mask_kind(r, decoder, module, index)
    # A layer that can be a step of its own takes whatever a hook makes of its arguments.
    is_alone = not (layer.layout.needs_pages or layer.shares_choice) and _shows_arguments(module)
    if is_alone or (index == 0 and module._forward_pre_hooks_with_kwargs):
        raise DeclinedError(
            Reason.MODULE,
            "a decoder layer has a hook that takes its arguments: register it without with_kwargs",
        )
    if module._compiled_call_impl is not None:
        raise DeclinedError(
            Reason.MODULE,
            "a decoder layer is compiled on its own: compile the whole model, or none of it",
        )
    if index == 0 and layer.shares_choice and not layer.chooses:
        raise DeclinedError(Reason.PATTERN, "the first layer has no indexer")
    if layer.index != index:
        raise DeclinedError(Reason.CACHE, f"layer {index} has the layer_idx {layer.index}")
    if layer.implementation not in ("", r.value(decoder, "config._attn_implementation")):
        raise DeclinedError(
            Reason.MASK,
            "a layer's attention is not the one that masks are made for: "
            "change it with set_attn_implementation",
        )
    is_flash = layer.implementation in implementations.FLASH
    if (layer.layout.window or window) != window or (is_flash and layer.own_window != window):
        raise DeclinedError(Reason.MASK, "a layer's window is not that of its mask")
    return Group(layer, window, key)


def _runs_own_code(r: Reading, module: nn.Module, kind: type | str) -> bool:
    """Of a module that a step calls, so that its attributes may be anything."""
    r.watch.type(module)
    r.watch.entry(vars(module), "forward")
    r.watch.contents(module._forward_hooks)
    r.watch.contents(module._forward_pre_hooks)
    if not r.is_a(module, kind):
        return False
    r.codes.add(code := provenance.of_class(type(module), "forward"))
    is_own = provenance.has_own_forward(module) or only_moves_inputs(module, module.forward)
    return is_own and not code.replaced and not has_hook(module)


def _groups(
    r: Reading, decoder: Any, displaced: Any, modules: list[Any], layers: list[Layer]
) -> list[Group]:
    """One for each layer, unless the decoder does more between them than a planned step knows."""
    if displaced is not None and not only_moves_inputs(decoder, displaced):
        raise DeclinedError(Reason.MODULE, "the decoder has its own forward")
    if not r.is_a(decoder, "Model") or type(decoder.layers) is not nn.ModuleList or not layers:
        raise DeclinedError(Reason.MODULE, "the decoder or its list of layers was replaced")
    r.depend_on(provenance.of_class(type(decoder), "forward"), decoder)
    if not _runs_own_code(r, r.rope, "RotaryEmbedding"):
        raise DeclinedError(Reason.MODULE, "rotary_emb was replaced or has a hook")
    r.ignore(decoder, "layers", "rotary_emb", "embed_tokens", "norm", "config.num_hidden_layers")
    for code in implementations.mask(r.value(decoder, "config._attn_implementation"), r.watch):
        r.depend_on(code)
    pairs = enumerate(zip(modules, layers, strict=True))
    groups = [_group(r, decoder, module, layer, index) for index, (module, layer) in pairs]
    r.finish()
    return groups


def read(decoder: Any, displaced: Any, dtype: torch.dtype, layer_forward: Any) -> Plan:
    """The plan holds neither the decoder nor its `__dict__`, which the caller must watch."""
    kind, config = type(decoder), decoder.config
    whole = Reading(kind, dtype, decoder.rotary_emb)
    layer_types = getattr(config, "layer_types", None)
    for each in (vars(config), decoder._modules, *[layer_types] * isinstance(layer_types, list)):
        whole.watch.contents(each)
    whole.watch.module(decoder.layers)
    modules = list(decoder.layers)
    if "config.num_hidden_layers" in provenance.of_class(kind, "forward").attributes:
        modules = modules[: config.num_hidden_layers]
    readings, layers, refusals = [], [], []
    for module in modules:
        readings.append(r := Reading(kind, dtype, decoder.rotary_emb))
        forward: Any = module.__dict__.get("forward")
        if type(forward) is layer_forward:
            layer, refusal = attempt(lambda: _read_layer(r, kind, module, forward.displaced))  # noqa: B023
        else:
            r.watch.module(module)
            layer, refusal = None, Refusal(Reason.MODULE, "a decoder layer was replaced or wrapped")
        layers += [layer] if layer else []
        refusals += [refusal] if refusal else []
    found, obstacle = None, next(iter(refusals), None)
    if not refusals:
        found, obstacle = attempt(lambda: _groups(whole, decoder, displaced, modules, layers))
    is_hooked = not _runs_own_code(whole, decoder.embed_tokens, nn.Embedding)
    is_hooked |= any(map(has_hook, modules))

    members, groups, places = list[Member](), list[Group](), dict[object, int]()
    for group, r, module in zip(found, readings, modules, strict=True) if found else ():
        layer = group.layer
        history = [spec.history for spec in layer.layout.specs[:1]]
        key = (
            *group[1:],
            layer.layout.device,
            layer.rope,
            layer.halves_of_rope,
            layer.rate,
            *history,
        )
        if key not in places:
            places[key] = len(groups)
            groups.append(group)
        members.append(Member(layer, places[key], watching([r.watch], r.codes), module.forward))
    codes = whole.codes.union(*(r.codes for r in readings))
    watch = watching((r.watch for r in (whole, *readings)), codes)
    layout = tuple(member.layer.layout for member in members)
    flags = is_hooked, any(map(_shows_arguments, modules)), hasattr(whole.rope, "mrope_section")
    return Plan(watch, _words(codes), refusals, obstacle, members, groups, layout, *flags)

"""Decides which of a checkpoint's tensors each module gets, and names the first that is wrong."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.activations import ACT2CLS
from transformers.utils.logging import tqdm

from ..._ops.weights import FLOAT
from . import experts
from .lazy import Held, Lazy, float_stack
from .modules import QuantizedExperts, quantized_twin, stays_float
from .readers import Checkpoint
from .readers.files import State, Stored, Tensors
from .readers.projections import Projection

Projections = dict[str, Projection]
_COMPARED_ROWS = 1024


class Arrangement(NamedTuple):
    floats: dict[str, Lazy]  # by tensor
    quantized: dict[str, dict[str, Held]]  # by module and weight
    biased: list[str]  # modules with a bias that the architecture lacks


def _check_shape(name: str, shape: Iterable[int], wanted: Iterable[int]) -> None:
    if [*shape] != [*wanted]:
        raise ValueError(f"{name} is {[*shape]}, and config.json makes it {[*wanted]}")


def _kind(part: Projection | Stored | None) -> tuple[object, ...]:
    if isinstance(part, Projection):
        return part.format, part.scales.dtype, part.scales.columns
    return (part and FLOAT,)


def _check_experts(
    name: str, module: nn.Module, projections: Projections, tensors: Tensors
) -> None:
    """They are all in floating point or all quantised, and those of a stack in one way."""
    for stack, names in experts.stacks(name, len(module.get_parameter("down_proj"))).items():
        _, rows, inputs = module.get_parameter(stack).shape
        parts = {x: projections.get(x) or tensors.get(f"{x}.weight") for ns in names for x in ns}
        kind = next((_kind(part) for part in parts.values() if part), (FLOAT,))
        for each, part in parts.items():
            if part is None or _kind(part) != kind:
                raise ValueError(f"{each} is missing or not {kind[0]}, unlike the other experts")
            shape = part.shape if isinstance(part, Stored) else (part.outputs, part.inputs)
            _check_shape(part.name, shape, (rows // len(names[0]), inputs))
    if (f"{name}.0.up_proj" in projections) != (f"{name}.0.down_proj" in projections):
        raise ValueError(f"{name} have a projection in floating point, and one that is quantised")


def _folded(projections: Projections, tensors: Container[str]) -> Projections:
    """An MLP's inner width may be in any order, so it takes that of its last projection's codes."""
    result = dict(projections)
    for name, down in projections.items():
        mlp, _, last = name.rpartition(".")
        before = f"{mlp}.gate_proj", f"{mlp}.up_proj"
        can_move = all(x in projections and f"{x}.bias" not in tensors for x in before)
        if last == "down_proj" and down.order and can_move:
            result[name] = replace(down, has_sorted_inputs=True)
            result |= {x: replace(projections[x], row_order=down.order) for x in before}
    return result


def _held(name: str, module: nn.Module, projections: Projections) -> dict[str, Held]:
    if name in projections:
        return {"weight": Held([[projections[name]]], False)}
    stacks = experts.stacks(name, len(module.get_parameter("down_proj")))
    found = {k: [[projections[x] for x in ns] for ns in names] for k, names in stacks.items()}
    if type(activation := module.act_fn) is not ACT2CLS["silu"]:
        raise ValueError(f"{name} use {type(activation).__name__}, and quantised experts use SiLU")
    for gate, up in found["gate_up_proj"]:
        if (gate.order or up.order) and not torch.equal(gate.weight_order(), up.weight_order()):
            raise ValueError(f"{gate.name} and {up.name} differ in their act-order")
    return {stack: Held(parts, True) for stack, parts in found.items()}


def _column_shares(skeleton: Any, split: Any) -> dict[str, int]:
    """Among how many ranks the modules of each pattern share their inputs."""
    if split is None or split.tp_plan == {}:
        return {}
    plan = skeleton.tp_plan | (split.tp_plan if isinstance(split.tp_plan, dict) else {})
    return {rule: split.tp_size for rule, style in plan.items() if "rowwise" in style}


def _stays_codes(name: str, held: Held, shares: dict[str, int], skeleton: nn.Module) -> bool:
    first, layer = held.first, name.partition(".self_attn.")[0]
    ranks = next((ranks for rule, ranks in shares.items() if fnmatchcase(name, rule)), 1)
    # With act-order, a rank's inputs are scattered over the groups. The op for attention with
    # hyper-connections has no room in its schema for an order.
    if held.has_order and (ranks > 1 or hasattr(skeleton.get_submodule(layer), "attn_hc")):
        return False
    share = -(-first.inputs // ranks)
    parts = (slice(start, start + share) for start in range(0, first.inputs, share))
    return not stays_float(name) and all(map(first.fits, parts))


def _untie_if_stored_apart(
    skeleton: Any, projections: Projections, tensors: dict[str, Lazy]
) -> set[str]:
    """Returns the tensors that the checkpoint need not have."""
    names = {module: name for name, module in skeleton.named_modules()}
    ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    first, last = (names.get(module, "") for module in ends)
    embedding, head = tensors.get(f"{first}.weight"), tensors.get(f"{last}.weight")
    is_tied = getattr(skeleton.config, "tie_word_embeddings", False) and last not in projections
    if is_tied and embedding and head:
        rows = (slice(x, x + _COMPARED_ROWS) for x in range(0, head.shape[0], _COMPARED_ROWS))
        is_tied = all(head.read(part).equal(embedding.read(part)) for part in rows)
    skeleton.config.tie_word_embeddings = is_tied
    unneeded = {f"{last if embedding else first}.weight"} if is_tied else set()
    for name in unneeded:
        tensors.pop(name, None)
    return unneeded


def _takes_a_bias(module: nn.Module | None) -> bool:
    is_norm = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    return is_norm or type(module) is nn.Linear


def _used(checkpoint: Checkpoint, skeleton: Any, wanted: State) -> Checkpoint:
    """msModelSlim gives a bias of zeros to every norm, and AutoGPTQ to every projection."""
    ignored = re.compile("|".join(skeleton._keys_to_ignore_on_load_unexpected or ()) or "^$").search

    def is_used(name: str, stored: Stored) -> bool:
        is_zero = name not in wanted and name.endswith(".bias") and not stored.read().any()
        return not is_zero and not ignored(name)

    return checkpoint._replace(
        projections={name: x for name, x in checkpoint.projections.items() if not ignored(name)},
        tensors={name: x for name, x in checkpoint.tensors.items() if is_used(name, x)},
    )


def _check_projection(name: str, found: Projection, module: Any) -> None:
    if not hasattr(module, "weight"):
        raise ValueError(f"the checkpoint has {found.name}, which is no part of the model")
    if not stays_float(name) and type(module) is not nn.Linear:
        raise ValueError(f"{name} is {found.format}, and is neither a torch.nn.Linear nor experts")
    _check_shape(found.name, (found.outputs, found.inputs), module.weight.shape)


def _checked(name: str, stored: Stored, wanted: State, modules: dict[str, Any]) -> Lazy:
    owner, _, part = name.rpartition(".")
    if name in wanted:
        like = wanted[name]
    elif part == "bias" and _takes_a_bias(modules.get(owner)):
        like = modules[owner].weight.new_empty(len(modules[owner].weight))
    else:
        raise ValueError(f"the checkpoint has {stored.name}, which is no part of the model")
    _check_shape(stored.name, stored.shape, like.shape)
    if stored.is_float != like.is_floating_point():
        raise ValueError(f"{stored.name} is {stored.dtype}, and the model's is {like.dtype}")
    return Lazy(stored.shape, stored.dtype if stored.is_float else like.dtype, stored.read)


def _implied_biases(projections: Projections, wanted: State) -> Iterator[tuple[str, Lazy]]:
    implied = [(name, found, found.bias) for name, found in projections.items() if found.bias]
    for name, found, read in tqdm(implied, desc="Finding biases", leave=False) if implied else ():
        if (bias := read()) is None and f"{name}.bias" in wanted:
            bias = torch.zeros(found.outputs)
        if bias is not None and f"{name}.weight" not in wanted:
            raise ValueError(f"{found.name} has a bias, and experts take none")
        if bias is not None:
            yield f"{name}.bias", Lazy(bias.shape, bias.dtype, bias.__getitem__)


def arrange(checkpoint: Checkpoint, skeleton: Any, split: Any) -> Arrangement:
    """`skeleton` is the float model on the meta device, and `split` a DistributedConfig or None."""
    modules, wanted = dict(skeleton.named_modules()), skeleton.state_dict()
    _, projections, tensors = checkpoint = _used(checkpoint, skeleton, wanted)
    floats, owners = {}, {name: name for name in projections}
    for name, module in modules.items():
        if quantized_twin(module) is QuantizedExperts and f"{name}.down_proj" not in tensors:
            _check_experts(name, module, projections, tensors)
            for stack, names in experts.stacks(name, len(module.down_proj)).items():
                if names[0][0] in projections:
                    owners |= {each: name for parts in names for each in parts}
                else:
                    parts = [[tensors.pop(f"{x}.weight") for x in each] for each in names]
                    floats[f"{name}.{stack}"] = float_stack(parts)
    for name, found in projections.items():
        if owners[name] == name:
            _check_projection(name, found, modules.get(name))
    floats |= {name: _checked(name, stored, wanted, modules) for name, stored in tensors.items()}
    given = _untie_if_stored_apart(skeleton, projections, floats) | floats.keys()
    given |= {
        f"{x}.{part}" for x in owners.values() for part in ("weight", *QuantizedExperts.WEIGHTS)
    }
    given |= {f"{name}.bias" for name, found in projections.items() if found.bias}
    if missing := wanted.keys() - given:
        raise ValueError(f"the checkpoint has no {min(missing)}")

    floats.update(_implied_biases(projections, wanted))
    biased = [name.removesuffix(".bias") for name in floats if name not in wanted]
    projections, shares = _folded(projections, floats), _column_shares(skeleton, split)
    quantized = {}
    for name in dict.fromkeys(owners.values()):
        weights = _held(name, modules[name], projections)
        if all(_stays_codes(name, held, shares, skeleton) for held in weights.values()):
            quantized[name] = weights
        else:
            floats |= {f"{name}.{weight}": held.matrix() for weight, held in weights.items()}
    return Arrangement(floats, quantized, biased)

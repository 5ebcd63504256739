"""Reads compressed-tensors' W8A8, as llmcompressor writes it."""

from pathlib import Path
from typing import Any

from . import projections
from .files import State, read_tensors

METHOD = "compressed-tensors"
_FORMATS = ("int-quantized", "naive-quantized", "mixed-precision")


def _scheme_name(group: dict[str, Any]) -> str:
    def side(arguments: dict[str, Any] | None) -> str:
        if not arguments:
            return "16"
        return ("FP" if arguments.get("type") == "float" else "") + str(
            arguments.get("num_bits", 8)
        )

    weights, inputs = side(group.get("weights")), side(group.get("input_activations"))
    return weights if weights == inputs and weights.startswith("FP") else f"W{weights}A{inputs}"


def unsupported(config: dict[str, Any]) -> str | None:
    """What `quantization_config` describes, unless it is W8A8."""
    for key, group in (config.get("config_groups") or {}).items():
        is_preset = not isinstance(group, dict)  # a preset's name, with a list of targets
        if (name := key.upper() if is_preset else _scheme_name(group)) not in ("W8A8", "INT8"):
            return name
        if is_preset:
            continue
        if (strategy := group["weights"].get("strategy")) not in ("channel", "tensor", None):
            return f"W8A8 with a weight scale for each {strategy}"
        if group.get("output_activations"):
            return "W8A8 with quantised outputs"
    if config.get("format") not in _FORMATS:
        return f"the format {config.get('format')}"
    if config.get("kv_cache_scheme"):
        return "a quantised KV cache"
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the format {sparse}"
    for group in (config.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not each["location"].startswith("weight_") for each in group["apply"]):
            return f"a {group['type']} transform at run time"
    return None


def read(folder: Path) -> State:
    state = read_tensors(folder, "model")
    for name in projections.int8_projections(state):
        projections.set_scale(state, name, projections.take(state, name, "weight_scale"))
        projections.drop_zero_point(state, name, "weight_zero_point")
        # Activations get a scale for each token at run time, also where a static one is stored.
        projections.drop(state, name, "input_scale", "input_zero_point")
    return state

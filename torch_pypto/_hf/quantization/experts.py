"""A checkpoint has each expert's projections apart, where transformers' model stacks them."""

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def stacks(name: str, count: int) -> dict[str, list[list[str]]]:
    """For each stack and each expert, the projections whose rows it holds."""
    return {
        stack: [[f"{name}.{expert}.{part}" for part in parts] for expert in range(count)]
        for stack, parts in PARTS.items()
    }

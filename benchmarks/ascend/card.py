"""Times whole decode steps on a card, with random weights."""

from typing import Any

import torch
import transformers

from torch_pypto._tools.simulate.families.gqa import Gqa
from torch_pypto._tools.simulate.workload import Shape, Step

from ..host import pytorch
from ..host.timing import Contender, interleave

CONTENDERS = ("ascend", "ascend-cann", "eager")
_WARM_UPS = 3  # compile, capture, replay


def can_measure(shape: Shape, step: Step) -> bool:
    """Whether the case is a whole Qwen3 model in bf16."""
    return type(shape) is Gqa and not shape.gated and step == Step(step.batch, step.context)


def _model(shape: Any) -> Any:
    widths = shape.widths
    config = transformers.Qwen3Config(
        hidden_size=widths.hidden,
        intermediate_size=widths.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=widths.heads,
        num_key_value_heads=widths.kv_heads,
        head_dim=widths.head_dim,
        vocab_size=widths.vocab,
    )
    with torch.device("npu", torch.get_device_module("npu").current_device()):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _milliseconds(name: str, model: Any, step: Step, rounds: int) -> float:
    """A step counts until its logits exist. One contender's cache is on the card at a time."""
    way, wait = "eager" if name == "eager" else "patch", torch.get_device_module("npu").synchronize
    inner = pytorch.decoder(way, model, step.batch, step.context, "reduce-overhead", name)
    contender = Contender(lambda: (inner.run(), wait()), lambda: (inner.reset(), wait()))
    for _ in range(_WARM_UPS):
        contender.seconds()
    return interleave({name: contender}, rounds, name, repeats=1).quartiles_ms(name)[1]


@torch.no_grad()
def measure(shape: Shape, step: Step, rounds: int) -> list[str]:
    """The median time of each of CONTENDERS, in ms."""
    try:
        model = _model(shape)
        return [f"{_milliseconds(name, model, step, rounds):.1f}" for name in CONTENDERS]
    except torch.OutOfMemoryError:
        return ["out of memory"] * len(CONTENDERS)

"""Times a layer's kernels and whole decode steps on a card, with random weights."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from torch_pypto._executors.ascend.launch import launch
from torch_pypto._executors.ascend.lowering import Kernel
from torch_pypto._executors.ascend.npu import card
from torch_pypto._tools.simulate.families.gqa import Gqa
from torch_pypto._tools.simulate.workload import Shape, Step

from ..host import pytorch
from ..host.timing import Contender, interleave

CONTENDERS = ("ascend", "ascend-cann", "eager")
_WARM_UPS = 3  # compile, capture, replay
_LAUNCHES = 8  # in one graph, so that neither Python nor the wait counts for much


def _is_whole(shape: Shape, step: Step) -> bool:
    """Whether the case is a whole Qwen3 model in bf16."""
    return type(shape) is Gqa and not shape.gated and step == Step(step.batch, step.context)


def _filled(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A workload keeps only its indices."""
    if tensor.is_meta and name == "real":  # or else no token would choose an expert
        tensor = torch.ones_like(tensor, device="cpu")
    elif tensor.is_meta and tensor.is_floating_point():
        tensor = torch.empty_like(tensor, device="cpu").uniform_(-0.05, 0.05)
    elif tensor.is_meta:
        tensor = torch.empty_like(tensor, device="cpu").random_(0, 127)
    return tensor.to(device)


def _microseconds(kernel: Kernel, rounds: int) -> float:
    npu = torch.get_device_module("npu")
    device = torch.device("npu", npu.current_device())
    tensors = {name: _filled(name, each, device) for name, each in kernel.tensors.items()}
    kernel = Kernel(replace(kernel.spec, cube_cores=card.cube_cores(device)), tensors)
    launch(kernel, device, card.chip(device))
    with npu.graph(graph := npu.NPUGraph()):
        for _ in range(_LAUNCHES):
            launch(kernel, device, card.chip(device))
    name, replay = kernel.spec.op, Contender(lambda: (graph.replay(), npu.synchronize()))
    return interleave({name: replay}, rounds, name, 1).quartiles_ms(name)[1] * 1e3 / _LAUNCHES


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
    """The median time of a layer's kernels in µs, then of each of CONTENDERS in ms."""
    workload = shape.workload(step)
    kernels = [kernel for each in (workload, *workload.others) for kernel in each.kernels]
    found = [" + ".join(f"{_microseconds(kernel, rounds):.0f}" for kernel in kernels)]
    if not _is_whole(shape, step):
        return found + [""] * len(CONTENDERS)
    try:
        model = _model(shape)
        return found + [f"{_milliseconds(name, model, step, rounds):.1f}" for name in CONTENDERS]
    except torch.OutOfMemoryError:
        return found + ["out of memory"] * len(CONTENDERS)

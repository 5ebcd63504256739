"""Measures decode on this machine beside its peers: python -m benchmarks.host"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_pypto
from torch_pypto._tools.explain import table

from . import generating, pytorch
from .timing import Contender, Times, interleave

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODE = {"batch1": (1, 128), "batch16": (16, 128), "long": (1, 4096)}
CASES = (*DECODE, "int8", "lora", "growth", "prefill", "generate", "compile", "memory")
CASES += ("sampling", "token")
CONTENDERS = ("patch", "backend", "llama.cpp", "inductor", "eager")
PEERS = ("bf16", "int8", "llama.cpp", "onnxruntime", "inductor", "eager")


def demo_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.bfloat16)


def show(title: str, times: Times, size: int | None = None) -> None:
    peers = [name for name in PEERS if name in times.rounds]
    rows: list[list[object]] = [
        ["", "ms", "quartiles", *(["GB/s", "x read", "share of read"] if size else [])]
    ]
    rows[0] += [f"speed-up on {peer}" for peer in peers]
    for name in times.rounds:
        low, median, high = times.quartiles_ms(name)
        rows.append([name, f"{median:.1f}", f"{low:.1f}-{high:.1f}"])
        if size and (ratio := times.ratio(name, "read")):
            rows[-1] += [f"{size / median / 1e6:.1f}", f"{ratio:.2f}", f"{1 / ratio:.0%}"]
        rows[-1] += [f"{times.ratio(peer, name):.2f}" for peer in peers]
    print(title, *table(rows), "", sep="\n", flush=True)


def best_llama(
    loaded: Any, batch: int, context: int, new: int = 1, has_experts: bool = False
) -> Contender:
    """With or without its flash attention, whichever is faster here."""
    from . import llama

    both = {
        str(flash): llama.stepper(loaded, batch, context, new, has_experts, flash)
        for flash in (False, True)
    }
    times = interleave(both, 2, "llama.cpp's options", 1 if new > 1 else 3)
    return both[min(both, key=lambda name: times.quartiles_ms(name)[1])]


def streamed(model: Any, batch: int, context: int) -> list[torch.Tensor]:
    """What a step has to read: the LM head, the layers and their caches."""
    shape, layers = pytorch.cache_shape(model, batch, context), model.config.num_hidden_layers
    caches = [torch.ones(shape, dtype=model.dtype) for _ in range(2 * layers)]
    return [*model.lm_head.parameters(), *model.model.layers.parameters(), *caches]


def decode_cases(model: Any, options: argparse.Namespace, folder: Path) -> dict[str, Times]:
    results, loaded = {}, None
    for batch, context in (DECODE[case] for case in options.cases if case in DECODE):
        torch.compiler.reset()
        title = f"batch {batch}, context {context:,}"
        tensors = streamed(model, batch, context)
        contenders = {"read": pytorch.reader(tensors, folder)}
        for name in options.contenders:
            print(f"preparing {name}", file=sys.stderr)
            if name == "llama.cpp":
                from . import llama

                loaded = loaded or llama.load(model, folder)
                contenders[name] = best_llama(loaded, batch, context)
            else:
                contenders[name] = pytorch.decoder(name, model, batch, context)
        results[title] = interleave(contenders, options.rounds, title)
        show(f"Qwen3-0.6B's shape, {title}", results[title], sum(t.nbytes for t in tensors))
    return results


def int8_case(model: Any, options: argparse.Namespace, folder: Path) -> None:
    """With an int8 LM head, beside `patch` in bf16 and llama.cpp in Q8_0."""
    torch.compiler.reset()
    batch, context = DECODE["batch1"]
    int8 = torch_pypto.quantize(pytorch.twin(model), lm_head=True)
    names = [name for name in options.contenders if name in ("patch", "backend")]
    tensors = streamed(int8, batch, context)
    contenders = {"read": pytorch.reader(tensors, folder)}
    contenders |= {name: pytorch.decoder(name, int8, batch, context) for name in names}
    contenders["bf16"] = pytorch.decoder("patch", model, batch, context)
    if "llama.cpp" in options.contenders:
        from . import llama

        contenders["llama.cpp"] = best_llama(llama.load(model, folder, "Q8_0"), batch, context)
    title = f"Qwen3-0.6B's shape in int8, batch {batch}, context {context}"
    show(title, interleave(contenders, options.rounds, "int8"), sum(t.nbytes for t in tensors))


def lora_case(model: Any, options: argparse.Namespace) -> None:
    """With an unmerged adapter on every projection, over the same model without one."""
    int8 = torch_pypto.quantize(pytorch.twin(model), lm_head=True)
    rows: list[list[object]] = [["", "", "base, ms", "with LoRA, ms", "ratio"]]
    for label, base, case in (
        ("bf16", model, "batch1"),
        ("bf16", model, "batch16"),
        ("int8", int8, "batch1"),
    ):
        pair = {"base": base, "lora": pytorch.with_lora(base)}
        for name in (each for each in options.contenders if each in ("patch", "backend")):
            torch.compiler.reset()
            steps = {key: pytorch.decoder(name, each, *DECODE[case]) for key, each in pair.items()}
            times = interleave(steps, options.rounds, "lora")
            medians = [f"{times.quartiles_ms(key)[1]:.1f}" for key in pair]
            rows.append([f"{label}, {case}", name, *medians, f"{times.ratio('lora', 'base'):.2f}"])
    print("Qwen3-0.6B's shape with an fp32 adapter of rank 16", *table(rows), "", sep="\n")


def growth_case(model: Any, rounds: int) -> None:
    """Equal steps of context should add equal times."""
    steps = {f"{n:,}": pytorch.decoder("patch", model, 1, n) for n in (1024, 5632, 10240)}
    show("Qwen3-0.6B's shape through patch, by context", interleave(steps, rounds, "growth"))


def fresh(*arguments: str) -> float:
    command = [sys.executable, "-m", f"{__package__}.fresh", *arguments]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def other_cases(model: Any, options: argparse.Namespace) -> None:
    names = [name for name in options.contenders if name in ("patch", "backend", "eager")]
    if "prefill" in options.cases:
        torch.compiler.reset()
        contenders = {name: pytorch.prefiller(name, model, 512) for name in names}
        times = interleave(contenders, max(options.rounds // 3, 2), "prefill", 1)
        show("Qwen3-0.6B's shape, a 512-token prefill", times)
    if "generate" in options.cases:
        torch.compiler.reset()
        small = demo_model()
        contenders = {name: pytorch.generator(name, small, 64) for name in names}
        times = interleave(contenders, options.rounds, "generate", 1)
        show("SmolLM2-135M, generate() of 64 tokens", times)
    if "compile" in options.cases:
        pairs = [(fresh("compile", "pypto"), fresh("compile", "eager")) for _ in range(3)]
        ours, eager = map(statistics.median, zip(*pairs, strict=True))
        print(f'First compiled step: {ours:.1f} s, {ours / eager:.2f} x backend="eager"')
    for name in ("patch", "backend", "dynamo") if "memory" in options.cases else ():
        print(f"Peak memory through {name}: {fresh('memory', name):.3f} x weights plus cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, help="where to draw the decode cases")
    options = parser.parse_args()
    if "llama.cpp" in options.contenders and not (find_spec("llama_cpp") and find_spec("gguf")):
        parser.error("llama.cpp needs llama-cpp-python and gguf: see docs/performance.md")
    model = pytorch.random_model()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        results = decode_cases(model, options, Path(folder))
        if "int8" in options.cases:
            int8_case(model, options, Path(folder))
        if "lora" in options.cases:
            lora_case(model, options)
        if "sampling" in options.cases:
            generating.sampling_case(model, options.rounds)
        if "token" in options.cases:
            generating.token_case(demo_model(), options.rounds, Path(folder))
        if "growth" in options.cases:
            growth_case(model, options.rounds)
        other_cases(model, options)
    if options.chart and results:
        from .chart import draw

        threads = torch.get_num_threads()
        caption = f"Measured ms a decode step: Qwen3-0.6B's shape, bf16, {threads} threads"
        draw(results, caption, options.chart)


if __name__ == "__main__":
    main()

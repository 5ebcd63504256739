"""Prices full-size layers with PyPTO's cost model: python -m benchmarks.ascend"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import torch

from torch_pypto._runtime.timeline import Level
from torch_pypto._tools.explain import table
from torch_pypto._tools.simulate.families import PRESETS
from torch_pypto._tools.simulate.pricing import simulate
from torch_pypto._tools.simulate.quantization import in_format
from torch_pypto._tools.simulate.workload import Step
from torch_pypto._tools.swimlane import files


class Case(NamedTuple):
    model: str
    step: Step
    target: float | None = None  # cycles over the floor
    capped: bool = False  # the target is for cycles with no stage under its floor

    @property
    def name(self) -> str:
        words = self.step.quantization.name.split() if self.step.quantization else []
        extras = "".join(f"-{word}" for word in words if word[-1].isdigit())
        extras += "-unfused" * self.step.unfused
        extras += f"-tp{self.step.tp}" * (self.step.tp > 1)
        return f"{self.model}-{self.step.batch}x{self.step.context}{extras}"


CASES = [
    *(
        Case(model, Step(batch, context), target)
        for model in ("qwen3-14b", "qwen3-32b")
        for batch, context, target in ((1, 1024, 1.15), (16, 1024, 1.30), (16, 4096, 1.40))
    ),
    Case("qwen3-14b", Step(1, quantization=in_format("int8")), 1.35),
    Case("qwen3-14b", Step(16, quantization=in_format("int8")), 1.50),
    *(
        Case("qwen3-14b", Step(batch, quantization=in_format(name, group=group)))
        for batch, name, group in (
            (1, "int4", 128),
            (1, "int4", 32),
            (1, "uint4", 128),
            (1, "fp8", 128),
            (16, "int4", 128),
        )
    ),
    Case("qwen3-14b", Step(1, unfused=True)),
    *(Case("qwen3-32b", Step(tp=ranks)) for ranks in (2, 4, 8)),
    *(
        Case(f"qwen3.5-27b-{kind}", Step(batch, 4096), 1.30, capped=True)
        for kind in ("delta", "attention")
        for batch in (1, 16)
    ),
    Case("deepseek-v3.2", Step(16, 4096), 1.8),
    Case("deepseek-v3.2", Step(1, 4096, quantization=in_format("int8"), tp=16)),
    Case("deepseek-v4-hca", Step(4, 8192), 1.8),
    Case("deepseek-v4", Step(4, 8192)),
    Case("deepseek-v4", Step(1, 8192, in_format("fp8", "fp4"), tp=4)),
]


def on_card(cases: list[Case], rounds: int) -> int:
    """Prints a Markdown table."""
    from . import card  # which needs transformers

    if not hasattr(torch, "npu") or not torch.npu.is_available():
        sys.exit("--card needs an Ascend card: `torch-pypto doctor` says what is missing")
    cases = [case for case in cases if card.can_measure(PRESETS[case.model], case.step)]
    if not cases:
        sys.exit("--card measures the cases that are a whole Qwen3 model in bf16")
    print(f"ms a token, measured on an {torch.npu.get_device_name()}, torch {torch.__version__}\n")
    print(f"| Case | {' | '.join(card.CONTENDERS)} |\n|---|{'--:|' * len(card.CONTENDERS)}")
    for case in cases:
        times = card.measure(PRESETS[case.model], case.step, rounds)
        print(f"| {case.name} | {' | '.join(times)} |", flush=True)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'qwen3-14b-1x*'")
    parser.add_argument("--swimlanes", type=Path, help="a folder for each case's swimlane")
    parser.add_argument("--card", action="store_true", help="measure on a card instead")
    parser.add_argument("--rounds", type=int, default=30, help="of --card; at least 2")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    cases = [c for c in CASES if any(fnmatch(c.name, each) for each in options.patterns)]
    if not cases:
        parser.error(f"the cases are {', '.join(case.name for case in CASES)}")
    if options.card:
        return on_card(cases, options.rounds)
    if options.swimlanes:
        options.swimlanes.mkdir(parents=True, exist_ok=True)

    heading = "cycles", "floor", "ratio", "capped", "target", "ms/token", "tasks", "graphs"
    rows: list[list[object]] = [["", *heading]]
    missed = []
    for case in cases:
        found = simulate(PRESETS[case.model].workload(case.step), f"{case.model}, {case.step}")
        stages = ", ".join(f"{stage.name} {stage.cycles:,}" for stage in found.stages)
        print(f"{case.name}: {found.cycles:,} cycles ({stages})", file=sys.stderr)
        if options.swimlanes:
            files.save(found.timeline, Level.CORES, options.swimlanes, case.name)
        ratio, capped = (n / found.floor_cycles for n in (found.cycles, found.capped_cycles))
        figures = f"{found.cycles:,}", f"{found.floor_cycles:,}", f"{ratio:.2f}", f"{capped:.2f}"
        per_token = "" if found.ms_per_token is None else f"{found.ms_per_token:.1f}"
        rows.append([case.name, *figures, case.target or "", per_token, *found.tasks])
        reached = capped if case.capped else ratio
        missed += [case.name] if case.target and reached > case.target else []
    print("Modelled, not measured", *table(rows), *(f"missed: {n}" for n in missed), sep="\n")
    return bool(missed)


sys.exit(main())

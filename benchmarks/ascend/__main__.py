"""Prices full-size layers with PyPTO's cost model: python -m benchmarks.ascend"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import torch

from torch_pypto._executors.ascend.npu.chips import CUBE_CORES, DEFAULT_CHIP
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
    target: float | None = None  # cycles over the floor, with no stage under its own
    chip: str = DEFAULT_CHIP

    @property
    def name(self) -> str:
        words = self.step.quantization.name.split() if self.step.quantization else []
        extras = "".join(f"-{word}" for word in words if word[-1].isdigit())
        extras += "-unfused" * self.step.unfused
        extras += f"-tp{self.step.tp}" * (self.step.tp > 1)
        extras += f"-new{self.step.tokens}" * (self.step.tokens > 1)
        extras += f"-{CUBE_CORES[self.chip]}cores" * (self.chip != DEFAULT_CHIP)
        return f"{self.model}-{self.step.batch}x{self.step.context}{extras}"


_INT8 = in_format("int8")
CASES = [
    Case("qwen3-0.6b", Step(), 2.5),
    Case("qwen3-14b", Step(), 1.15),
    Case("qwen3-14b", Step(16), 1.30),
    Case("qwen3-14b", Step(16, 4096), 1.15),
    Case("qwen3-14b", Step(), 1.15, "Ascend910B4"),
    Case("qwen3-14b", Step(unfused=True)),
    *(Case("qwen3-14b", Step(batch, tokens=9)) for batch in (1, 16)),
    Case("qwen3-14b", Step(tokens=1024), 1.4),
    Case("qwen3-14b", Step(1, quantization=_INT8), 1.2),
    Case("qwen3-14b", Step(16, quantization=_INT8), 1.25),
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
    Case("qwen3-32b", Step(), 1.15),
    Case("qwen3-32b", Step(16), 1.30),
    Case("qwen3-32b", Step(16, 4096), 1.40),
    Case("qwen3-32b", Step(tp=2)),
    Case("qwen3-32b", Step(tp=4), 1.25),
    Case("qwen3-32b", Step(tp=8), 1.5),
    Case("qwen3-30b-a3b", Step(), 1.8),
    Case("qwen3-30b-a3b", Step(16), 1.3),
    *(
        Case(f"qwen3.5-27b-{kind}", Step(batch, 4096), 1.30)
        for kind in ("delta", "attention")
        for batch in (1, 16)
    ),
    Case("deepseek-v3.2", Step(16, 4096), 1.5),
    Case("deepseek-v3.2", Step(1, 4096, _INT8, tp=8), 1.8),
    Case("deepseek-v4-hca", Step(4, 8192), 1.5),
    Case("deepseek-v4", Step(4, 8192)),
    Case("deepseek-v4", Step(1, 8192, in_format("fp8", "fp4"), tp=4)),
]


def on_card(cases: list[Case], rounds: int) -> int:
    """Prints a Markdown table."""
    from . import card  # which needs transformers

    if not hasattr(torch, "npu") or not torch.npu.is_available():
        sys.exit("--card needs an Ascend card: `torch-pypto doctor` says what is missing")
    print(f"Measured on an {torch.npu.get_device_name()}, torch {torch.__version__}\n")
    columns = ["A layer's kernels, µs", *(f"A token, {name}, ms" for name in card.CONTENDERS)]
    print(f"| Case | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for case in (case for case in cases if case.chip == DEFAULT_CHIP):  # the card is what it is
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
        workload = PRESETS[case.model].workload(case.step)
        found = simulate(workload, f"{case.model}, {case.step}", chip=case.chip)
        stages = ", ".join(f"{x.name} {x.cycles:,} of {x.floor_cycles:,}" for x in found.stages)
        print(f"{case.name}: {found.cycles:,} cycles ({stages})", file=sys.stderr)
        if options.swimlanes:
            files.save(found.timeline, Level.CORES, options.swimlanes, case.name)
        ratio, capped = (n / found.floor_cycles for n in (found.cycles, found.capped_cycles))
        figures = f"{found.cycles:,}", f"{found.floor_cycles:,}", f"{ratio:.2f}", f"{capped:.2f}"
        per_token = "" if found.ms_per_token is None else f"{found.ms_per_token:.1f}"
        rows.append([case.name, *figures, case.target or "", per_token, *found.tasks])
        missed += [case.name] if case.target and capped > case.target else []
    print("Modelled, not measured", *table(rows), *(f"missed: {n}" for n in missed), sep="\n")
    return bool(missed)


sys.exit(main())

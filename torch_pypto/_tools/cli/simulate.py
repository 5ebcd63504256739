"""Price one layer's step with PyPTO's cost model of the Ascend A2 and A3."""

import argparse
import json
from pathlib import Path

from ..._executors.ascend.npu.chips import CUBE_CORES, DEFAULT_CHIP
from ..._executors.ascend.pypto.cost_model import Keep
from ..._ops.weights import FLOAT, FORMATS
from ..._runtime.progress import elapsed
from ..._runtime.timeline import Level
from ..explain import table
from ..simulate.families import PRESETS, shape_of
from ..simulate.pricing import Simulation, simulate
from ..simulate.quantization import FP4_GROUP, GROUP, Quantization, in_format, of_checkpoint
from ..simulate.workload import Shape, Step
from ..swimlane import files
from . import loading


def _chip(name: str) -> str:
    """Also as npu-smi writes it, without "Ascend"."""
    for known in CUBE_CORES:
        if name.lower() in (known.lower(), known.lower().removeprefix("ascend")):
            return known
    raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(CUBE_CORES)}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help=f"a folder, a name on the Hugging Face Hub, or one of {', '.join(PRESETS)}"
    )
    parser.add_argument("--batch", type=loading.positive, default=1)
    parser.add_argument("--context", type=loading.positive, default=1024, help="tokens a sequence")
    parser.add_argument(
        "--tokens",
        type=loading.positive,
        default=1,
        metavar="N",
        help="of those, the new ones: a prompt, or a token and its drafts",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=FORMATS,
        help="of the projections, in place of the config's; float is bf16",
    )
    formats.add_argument(
        "--int8", action="store_const", const="int8", dest="format", help="--format int8"
    )
    parser.add_argument("--expert-format", choices=FORMATS, help="of the routed experts alone")
    parser.add_argument(
        "--group",
        type=loading.positive,
        metavar="N",
        help=f"inputs for each scale in those formats; default {GROUP}, or {FP4_GROUP} in fp4",
    )
    parser.add_argument("--unfused", action="store_true", help="launch the stages one by one")
    parser.add_argument(
        "--tp", type=loading.positive, default=1, metavar="N", help="price one of N ranks' shard"
    )
    parser.add_argument(
        "--chip",
        type=_chip,
        default=DEFAULT_CHIP,
        metavar="NAME",
        help=f"one of {', '.join(CUBE_CORES)}; default {DEFAULT_CHIP}",
    )
    parser.add_argument(
        "--swimlane",
        nargs="?",
        type=int,
        choices=[level.value for level in Level],
        const=4,
        default=0,
        metavar="LEVEL",
        help="write a Perfetto trace and a picture. 0: off; 1: core timing; 2: + dispatch and "
        "fan-out; 3: + scheduler phases; 4, or no number: + orchestration phases",
    )
    parser.add_argument(
        "--keep",
        choices=("kernels", "passes"),
        help="keep what PyPTO generates, and with `passes` its graph after each pass too",
    )
    parser.add_argument(
        "--output", type=Path, default=Path("simulation"), help="the folder for those files"
    )


def _asked(options: argparse.Namespace) -> Quantization | None:
    if options.format:
        return in_format(options.format, options.expert_format, options.group)
    if options.expert_format or options.group:
        raise ValueError("--expert-format and --group need --format")
    return None


def _model(name: str, asked: Quantization | None) -> tuple[Shape, Quantization | None]:
    if name.lower() in PRESETS and not Path(name).is_dir():
        return PRESETS[name.lower()], asked
    transformers = loading.import_transformers(name)
    try:
        loading.check_config(name)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise OSError(f"{str(error).rstrip('.')}. The presets are {', '.join(PRESETS)}.") from None
    return shape_of(config), asked or of_checkpoint(name, config)


def _show(result: Simulation) -> None:
    rows: list[list[object]] = [["stage", "cycles", "floor", "ratio"]]
    is_layer = result.workload.whole and not result.workload.others
    total = "layer" if is_layer else "all", result.cycles, result.floor_cycles
    for name, cycles, floor in (*result.stages, total):
        rows.append([name, f"{cycles:>9,}", f"{floor:>9,}", f"{cycles / floor:5.2f}"])
    print(result.timeline.title, "", *table(rows), "", sep="\n")
    print(
        "The model does not cap memory bandwidth. With no stage under its floor: "
        f"{result.capped_cycles:,} cycles, {result.capped_cycles / result.floor_cycles:.2f} x."
    )
    print(f"Tasks: {result.tasks.tasks:,}. Task graphs: {result.tasks.graphs}.")
    if result.ms_per_token is not None:
        print(
            f"Modelled time per token: {result.ms_per_token:.1f} ms "
            f"({result.layers} such layers and the LM head, at up to 1,236 GB/s)."
        )


def run(options: argparse.Namespace) -> int:
    shape, quantization = _model(options.model, _asked(options))
    step = Step(
        options.batch, options.context, quantization, options.unfused, options.tp, options.tokens
    )
    workload, level = shape.workload(step), Level(options.swimlane)
    keep = Keep(options.output / "pypto", options.keep == "passes") if options.keep else None
    if keep is not None and keep.folder.exists():
        raise FileExistsError(f"{keep.folder} is there already: remove it or give another --output")
    if level or keep:
        options.output.mkdir(parents=True, exist_ok=True)
    loading.note("Compiling the layer and running the cost model. A large one takes minutes.")
    with elapsed("At work"):
        title = f"A layer of {options.model}, {step}"
        result = simulate(workload, title, level, keep, options.chip)
    written = files.save(result.timeline, level, options.output, "swimlane") if level else []
    written += [keep.folder] if keep else []
    notes = [*workload.notes, *result.timeline.at(level).notes()]
    if step.tp > 1:
        notes.insert(0, "Communication is left out: a layer also needs its all-reduces.")
    if options.json:
        name = quantization.name if quantization else FLOAT.name
        figures = {"model": options.model, "chip": options.chip, **vars(step)}
        figures |= {"quantization": name, "int8": name == "int8", **result.figures()}
        print(json.dumps(figures | {"files": list(map(str, written)), "notes": notes}))
    else:
        _show(result)
        for line in (*(f"Wrote {path}" for path in written), *notes):
            print(line)
    return 0

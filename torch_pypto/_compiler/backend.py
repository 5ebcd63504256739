"""`torch.compile(model, backend="pypto")`"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.fx import GraphModule

from .._runtime import replay
from .._runtime.choice import check_name
from .._runtime.errors import Reason, Refusal, announce
from . import families
from .graph import nodes
from .passes import replaying, shards
from .passes.matching import Matcher
from .passes.programs import join_ops
from .passes.retrace import retrace
from .passes.rewrite import RefusedError, rewrite


@dataclass(frozen=True)
class Options:
    executor: str = "auto"
    strict: bool = False
    verify: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        valid = {field.name: field.type for field in fields(cls)}
        for name, value in given.items():
            if name not in valid:
                raise ValueError(f"unknown option {name!r}: the options are {', '.join(valid)}")
            if valid[name] is bool and not isinstance(value, bool):
                raise ValueError(f"the option {name} must be True or False and is {value!r}")
        options = cls(**given)
        check_name(options.executor)
        return options


def _needs_gradients(module: GraphModule) -> bool:
    computed = (n.meta.get("example_value") for n in module.graph.nodes if n.op.startswith("call"))
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in computed)


def _fuse(
    module: GraphModule, example_inputs: Sequence[Any], options: Options, refused: dict[str, str]
) -> tuple[GraphModule, list[Refusal]]:
    traced = retrace(module, example_inputs)
    timeline = nodes.Timeline(traced.graph)
    matcher = Matcher(timeline, refused)
    matcher.run(families.match)
    if not matcher.regions:
        # A patched model's graph calls the ops already.
        return module if replaying.device_of(traced) is None else traced, matcher.refusals
    fake_mode = TracingContext.get().fake_mode
    assert fake_mode is not None
    with fake_mode, torch.no_grad():
        dropped = rewrite(traced, timeline, matcher.regions, options.executor, options.verify)
    return traced, matcher.refusals + dropped


def fuse(
    module: GraphModule, example_inputs: Sequence[Any], options: Options
) -> tuple[GraphModule, list[Refusal]]:
    """The graph to run, which is `module` itself if nothing fused, and the refusals."""
    if _needs_gradients(module):
        detail = "the graph needs gradients: call the model under torch.no_grad()"
        return module, [Refusal(Reason.GRADIENT, detail)]
    refused: dict[str, str] = {}
    while True:
        try:
            return _fuse(module, example_inputs, options, refused)
        except RefusedError as error:  # the smaller stages may still fuse
            refused[error.op] = str(error)
        except Exception as error:  # whatever cannot be read can still run as Dynamo left it
            cause = str(error).partition("\n")[0] or type(error).__name__
            return module, [Refusal(Reason.TRACE, f"the graph cannot be retraced: {cause}")]


def _unless_dual(run: Callable[..., Any], module: GraphModule, strict: bool) -> Callable[..., Any]:
    """Dynamo does not trace again when its inputs gain tangents."""

    def call(*args: Any) -> Any:
        if forward_ad._current_level < 0:
            return run(*args)
        announce([Refusal(Reason.GRADIENT, "forward-mode derivatives are in use")], strict)
        return module.forward(*args)

    return call


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    replays = replay.is_asked_by(mode)
    parsed = Options.parse(options or {})
    fused, refusals = fuse(module, example_inputs, parsed)
    if fused is module:
        run = module.forward
    elif (device := replaying.device_of(fused)) is None:
        join_ops(fused, replaying.is_decode_step(fused))
        run = fused.forward
    else:
        run, unreplayed = replaying.on_device(fused, device, example_inputs, replays)
        refusals += unreplayed
    announce(refusals, parsed.strict)
    if fused is module:
        return run
    if shards.are_among(example_inputs):
        return _unless_dual(lambda *args: run(*shards.local(args)), module, parsed.strict)
    return _unless_dual(run, module, parsed.strict)

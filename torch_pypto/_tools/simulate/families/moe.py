"""Qwen's and GLM's mixtures of experts, such as also end a layer of DeepSeek."""

from dataclasses import dataclass, replace
from typing import Any

from ...._executors.ascend.pypto.cost_model import kernel_for
from ...._ops.families.gqa import ATTENTION_BLOCK, ATTENTION_FRONT
from ...._ops.families.moe import MOE_BLOCK, OUTPUT_MOE
from ...._ops.samples.gqa import Widths
from ..workload import Step, Workload, bytes_of
from . import gqa


@dataclass(frozen=True)
class Mixture:
    hidden: int
    experts: int
    top_experts: int
    expert_inner: int
    inner: int = 0  # of the shared expert
    groups: tuple[int, int] | None = None  # the best so many of so many, by sigmoid scores
    by_best: bool = False  # or else by each group's best softmax score
    gated: bool = False  # the shared expert has a gate
    zero_centered: bool = False

    @property
    def needs_ranks(self) -> bool:
        """A card holds only a few layers of so many experts."""
        return self.experts * 3 * self.expert_inner * self.hidden > 3e9

    def after(self, front: Workload, q_width: int, step: Step) -> Workload:
        """`front` ends before the output projection, or on a rank's shard after it."""
        held = step.share(self.experts, "the number of experts")
        sizes = vars(self) | {
            "held": held,
            "inner": step.share(self.inner, "the shared expert's width"),
            "2*expert_inner": 2 * self.expert_inner,
            "q_width": q_width,
            "1": 1,
        }
        top_groups, groups = self.groups or (1, 1)
        optional = ["gate_weight", "up_weight", "down_weight"] if self.inner else []
        optional += ["shared_gate_weight"] if self.gated else []
        is_sigmoid = self.groups is not None and not self.by_best
        contract = MOE_BLOCK if step.tp > 1 else OUTPUT_MOE
        call = step.call(
            contract,
            sizes,
            [*optional, "choice_bias"] if is_sigmoid else optional,
            top_experts=self.top_experts,
            scoring="sigmoid" if is_sigmoid else "softmax",
            normalize=True,
            zero_centered=self.zero_centered,
            ranked_by=1 if self.by_best else 2,
            groups=groups,
            top_groups=top_groups,
        )
        read = min(step.batch * self.top_experts, held)
        routed = bytes_of(call, "experts_in", "experts_out") // held * read
        stage_bytes = dict(front.stage_bytes)
        stage_bytes.setdefault("output", bytes_of(call, "o"))
        stage_bytes["router"] = bytes_of(call, "router")
        stage_bytes["experts"] = routed + bytes_of(call, "gate", "up", "down")
        worst = f"Routing is at its worst: the step reads {read} of the {held} experts held."
        return front._replace(
            kernels=[*front.kernels, kernel_for(contract, call)],
            stage_bytes=stage_bytes,
            notes=(*front.notes, worst),
        )


@dataclass(frozen=True)
class Moe:
    attention: gqa.Gqa
    mixture: Mixture

    def workload(self, step: Step) -> Workload:
        step.require_one_token()
        contracts = (ATTENTION_BLOCK if step.tp > 1 else ATTENTION_FRONT,)
        widths = self.attention.widths
        front = self.attention.front(contracts, step)
        return self.mixture.after(front, widths.heads * widths.head_dim, step)


PRESETS = {
    name: Moe(
        gqa.Gqa(Widths(hidden, heads, 4, 128, 0, 151936), layers),
        Mixture(hidden, 128, 8, inner),
    )
    for name, hidden, heads, inner, layers in (
        ("qwen3-30b-a3b", 2048, 32, 768, 48),
        ("qwen3-235b-a22b", 4096, 64, 1536, 94),
    )
}


def mixture_of(config: Any) -> Mixture:
    sizes = config.num_experts_per_tok, config.moe_intermediate_size
    if not hasattr(config, "n_shared_experts"):  # Qwen's
        inner = getattr(config, "shared_expert_intermediate_size", 0)
        return Mixture(config.hidden_size, config.num_experts, *sizes, inner, gated=bool(inner))
    inner, is_v2 = sizes[1] * config.n_shared_experts, config.model_type == "deepseek_v2"
    groups = config.topk_group or 1, config.n_group or 1
    found = Mixture(config.hidden_size, config.n_routed_experts, *sizes, inner, groups, is_v2)
    return replace(found, groups=None) if is_v2 and config.topk_method == "greedy" else found


def from_config(config: Any) -> Moe:
    """Where only some layers have experts, this is one of those."""
    return Moe(gqa.from_config(config), mixture_of(config))

"""The published models, split by transformers' plans, as a rank's kernels get them.

All weights are views of one buffer that is never touched, and no op is run.
"""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_pypto_kernels.ascend.spec import MOST_ELEMENTS
from transformers.distributed import DistributedConfig

import torch_pypto
from tests.helpers import gated_delta
from tests.helpers.coded import codable
from tests.helpers.models import forced_logits, prompts
from torch_pypto._executors.ascend import sim
from torch_pypto._ops.weights import FP4, FP8, INT8, Weight
from torch_pypto._runtime import dispatch, events
from torch_pypto._tools.simulate.families import PRESETS
from torch_pypto._tools.simulate.quantization import in_format
from torch_pypto._tools.simulate.workload import Step

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

CARD_BYTES = 64e9
YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
COMMON = {
    "vocab_size": 129280,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "qk_rope_head_dim": 64,
    "index_n_heads": 64,
    "index_head_dim": 128,
}
PUBLISHED = {
    "deepseek_v4": {  # V4-Flash
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "num_hash_layers": 3,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "index_topk": 512,
        "sliding_window": 128,
        "num_experts_per_tok": 6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "max_position_embeddings": 1048576,
        "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    },
    "deepseek_v32": {
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_topk": 2048,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "max_position_embeddings": 163840,
        "rope_scaling": YARN | {"factor": 40, "original_max_position_embeddings": 4096},
    },
}
# A format, the inputs that share a scale (0 for a row), and the scales' dtype.
ROWS = INT8, 0, torch.float32
BLOCKS = FP8, 128, torch.float32
V4_BLOCKS, V4_EXPERTS = (FP8, 128, torch.bfloat16), (FP4, 32, torch.bfloat16)
OPS = {
    "deepseek_v4": {"hyper_attention", "hyper_moe_block", "hyper_write", "hyper_head", "lm_head"},
    "deepseek_v32": {"mla_block", "mlp_block", "moe_block", "lm_head"},
}


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


class Untouched:
    def __init__(self):
        self.buffer = torch.empty(2**32, dtype=torch.uint8)

    def tensor(self, shape, dtype, like=None):
        """Split over ranks as `like` is."""
        own = self.buffer.view(dtype)[: torch.Size(shape).numel()].view(shape)
        if not isinstance(like, DTensor):
            return own
        return DTensor.from_local(own, like.device_mesh, like.placements)

    def weight(self, like, form, group, dtype):
        *rows, inputs = local(like).shape
        values = self.tensor([*rows, inputs // form.per_element], form.dtype, like)
        return Weight(form, values, self.tensor([*rows, inputs // (group or inputs)], dtype))


def shard(config, split, projections=None, experts=None):
    """In bf16, unless the projections and the experts have a format."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    quantized, memory = list(codable(model.model)) if projections else [], Untouched()
    for _, module, twin in quantized:
        module.__class__ = twin  # before a plan wraps its forward
    if split is not None:
        plan, _, meshes = model.prepare_distribute_model(split)
        model = model.maybe_distribute_model(model, plan, meshes)
    for name, module, twin in quantized:
        coding = experts if name.endswith(".experts") else projections
        twin.hold(module, {x: memory.weight(getattr(module, x), *coding) for x in twin.WEIGHTS})
    for module in model.modules():
        for name, x in module.named_parameters(recurse=False):
            if local(x).is_meta:
                own = memory.tensor(local(x).shape, x.dtype, x)
                module._parameters[name] = torch.nn.Parameter(own, requires_grad=False)
        for name, x in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(x, device="cpu")
    return model.eval()


@pytest.fixture
def ranks(request):
    """This process is the last of them, and its collectives do nothing."""
    dist.init_process_group(
        "fake", store=FakeStore(), rank=request.param - 1, world_size=request.param
    )
    yield request.param
    dist.destroy_process_group()


def assert_every_op_is_taken(model, ops, ran):
    declined = set()
    assert CARD_BYTES / 2 < sum(local(x).nbytes for x in model.parameters()) < CARD_BYTES

    def ask(launch, run):
        """`sim` has the checks of `ascend`, but for that of the card."""
        contract, _, args = launch
        if reason := sim.declines(contract, contract.bind(args)):
            declined.add(f"{contract.name}: {reason}")
        return dispatch.OPS[contract.name].fake(*args)

    with events.intercept(ask):
        torch_pypto.patch(model, "reference", strict=True)
        forced_logits(model, *prompts(131, 20), 1, torch_pypto.PagedCache())
    assert not declined
    assert {op for op, _ in ran.launches} == ops
    layers = sum(dispatch.OPS[op].contract.ends_layer for op, _ in ran.launches)
    assert layers == 2 * model.config.num_hidden_layers


@pytest.mark.parametrize(
    ("family", "projections", "experts", "ranks"),
    [
        pytest.param("deepseek_v4", V4_BLOCKS, V4_EXPERTS, 4, id="v4"),
        pytest.param("deepseek_v32", BLOCKS, BLOCKS, 16, id="v32"),
        pytest.param("deepseek_v4", ROWS, ROWS, 8, id="v4-int8", marks=thorough),
        pytest.param("deepseek_v32", ROWS, ROWS, 16, id="v32-int8", marks=thorough),
    ],
    indirect=["ranks"],
)
def test_the_kernels_take_every_op(family, projections, experts, ranks, ran):
    config = transformers.AutoConfig.for_model(family, **COMMON | PUBLISHED[family])
    split = DistributedConfig(tp_plan="auto", tp_size=ranks, ep_size=ranks)
    assert_every_op_is_taken(shard(config, split, projections, experts), OPS[family], ran)


@pytest.mark.parametrize(
    ("size", "ranks", "plan", "ops"),
    [
        pytest.param("27b", 1, None, "delta_layer prefill_layer decode_layer", marks=thorough),
        pytest.param(
            *("35b-a3b", 2, "auto", "delta_inputs delta_output attention_block moe_block"),
            marks=thorough,
        ),
        # Its two KV heads allow no more ranks than two, so only its experts are split.
        pytest.param(
            *("397b-a17b", 32, {}, "delta_inputs delta_output attention_block moe_block"),
            marks=thorough,
        ),
    ],
    indirect=["ranks"],
    ids=list(gated_delta.PUBLISHED),
)
def test_the_kernels_take_every_op_of_qwen3_5(size, ranks, plan, ops, ran):
    split = DistributedConfig(tp_plan=plan, tp_size=ranks, ep_size=ranks) if ranks > 1 else None
    model = shard(gated_delta.published(size).get_text_config(), split)
    assert_every_op_is_taken(model, {*ops.split(), "lm_head"}, ran)


@pytest.mark.parametrize(("experts", "banks"), [("fp4", 2), ("int8", 3)])
def test_one_card_takes_all_of_v4s_experts(experts, banks):
    step = Step(batch=64, context=8, quantization=in_format("fp8", experts))
    spec, tensors = PRESETS["deepseek-v4"].workload(step).kernels[-1]
    stacks = [tensors[f"{x.name}_weight"] for x in spec.weights if x.name.startswith("experts_in")]
    assert (spec.op, len(stacks)) == ("hyper_moe", banks)
    assert sum(x.shape[:-1].numel() for x in stacks) == 256 * 2 * 2048
    assert max(x.numel() for x in tensors.values()) <= MOST_ELEMENTS

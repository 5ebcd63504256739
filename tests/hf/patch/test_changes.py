"""A model that was changed gives the changed model's result, whenever that was done."""

import copy
import functools
import inspect
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma import modeling_gemma
from transformers.models.glm import modeling_glm
from transformers.models.qwen3 import modeling_qwen3

from tests.helpers.deepseek import LOOK_ALIKES
from tests.helpers.models import assert_close_in_fp32, prompts, rms
from tests.helpers.twins import (
    FAMILIES,
    WINDOW,
    caches,
    fused_layers,
    generated_logits,
    tiny,
    twins,
    watched,
)
from torch_pypto import FusionError, FusionWarning, patch

IDS, MASK = prompts(19, 14)


def skewed(function):
    """It has the function's name and module, as a careful library's replacement does."""

    @functools.wraps(function)
    def replacement(*args, **kwargs):
        result = function(*args, **kwargs)
        is_float = lambda x: isinstance(x, torch.Tensor) and x.is_floating_point()  # noqa: E731
        if isinstance(result, transformers.utils.ModelOutput):
            return result
        return pytree.tree_map(lambda x: x * 0.9 + 0.01 if is_float(x) else x, result)

    return replacement


class Steps:
    """Two models with a prompt in their caches, so that a change falls between two steps."""

    def __init__(self, family, **config):
        self.models = twins(family, **config)
        self.caches = caches(self.models[1])
        for model, cache in zip(self.models, self.caches, strict=True):
            model(IDS[:, :16], MASK[:, :16], cache=cache)

    def assert_same_after(self, change, what=None):
        """`change(model)` is a context. Returns the record, or None if eager itself fails."""
        logits = []
        for model, cache in reversed(list(zip(self.models, self.caches, strict=True))):
            cache = copy.deepcopy(cache)
            model(IDS[:, 16:17], MASK[:, :17], cache=cache)
            with watched() as record, change(model):
                layers = len(model.model.layers[: model.config.num_hidden_layers])
                try:
                    logits.append(model(IDS[:, 17:], MASK, cache=cache).logits)
                except Exception:
                    if logits:
                        raise
                    return None
        if logits[0].isfinite().all():
            assert (logits[0] - logits[1]).abs().max() <= 1e-4 * rms(logits[0]), what
        if fused_layers(record) < layers:
            assert record.refusals, what
        return record


def _others(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2, value + 1]
    return [value * -2 + 0.5] if isinstance(value, float) else [2]


_LOOK_ALIKES = [pytest.param(each, marks=pytest.mark.thorough) for each in LOOK_ALIKES]


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "deepseek_v32",
        pytest.param("deepseek_v4", marks=pytest.mark.thorough),
        "qwen3_next",
        *_LOOK_ALIKES,
    ],
)
def test_any_attribute_or_setting(family):
    steps, seen, ran = Steps(family, **WINDOW if family == "qwen3" else {}), set(), 0
    plain = steps.models[1]
    owners = {name: module for name, module in plain.named_modules() if ".layers." in name}
    for name, owner in reversed((owners | {"": plain.config}).items()):
        for key, value in vars(owner).items():
            is_scalar = value is None or isinstance(value, int | float)
            if not is_scalar or key.startswith("_") or (type(owner), key) in seen:
                continue
            seen.add((type(owner), key))
            if key == "compress_rate":  # eager would read what lies past its cache's entries
                continue
            for other in _others(value):

                def change(model, name=name, key=key, other=other):
                    target = model.get_submodule(name) if name else model.config
                    return mock.patch.dict(vars(target), {key: other})

                ran += steps.assert_same_after(change, (name, key, other)) is not None
    assert ran > 40


@pytest.mark.parametrize("family", [*FAMILIES, *_LOOK_ALIKES])
def test_any_function_or_method_of_the_modeling_module(family):
    steps, declined = Steps(family), 0
    source = sys.modules[type(steps.models[1]).__module__]
    kinds = {type(module) for module in steps.models[1].model.modules()}
    places = [(kind, name) for kind in kinds for name in vars(kind) if not name.startswith("__")]
    places = [each for each in places if inspect.isfunction(vars(each[0])[each[1]])]
    for name, value in vars(source).items():
        places += [(source, name)] * (inspect.isfunction(value) or isinstance(value, nn.Module))
    for owner, name in sorted(places, key=str):
        change = functools.partial(mock.patch.object, owner, name, skewed(getattr(owner, name)))
        record = steps.assert_same_after(lambda model, change=change: change(), (owner, name))
        declined += bool(record and record.refusals)
    assert declined >= 7


def _edited_source():
    source = inspect.getsource(modeling_qwen3.rotate_half).replace("-x2", "x2")
    scope = dict(vars(modeling_qwen3))
    exec(compile(source, modeling_qwen3.__file__, "exec"), scope)
    return mock.patch.object(modeling_qwen3, "rotate_half", scope["rotate_half"])


@contextmanager
def _another_code_object():
    function = modeling_qwen3.rotate_half
    own, function.__code__ = function.__code__, modeling_glm.rotate_half.__code__
    try:
        yield
    finally:
        function.__code__ = own


def _registered(registry, name):
    return mock.patch.dict(registry._global_mapping, {name: skewed(registry[name])})


def _sees_everything(*args, **kwargs):
    return torch.ones(1, 1, kwargs["q_length"], kwargs["kv_length"], dtype=torch.bool)


class Skewing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (skewed(function) if function is F.linear else function)(*args, **kwargs or {})


_NORM = modeling_qwen3.Qwen3RMSNorm
CODE = {
    "another model's method": lambda: mock.patch.object(
        modeling_qwen3.Qwen3MLP,
        "forward",
        lambda self, x: modeling_gemma.GemmaMLP.forward(self, -x),
    ),
    "another model's function": lambda: mock.patch.object(
        modeling_qwen3, "rotate_half", modeling_glm.rotate_half
    ),
    "a code object": _another_code_object,
    "edited source": _edited_source,
    "__call__": lambda: mock.patch.object(_NORM, "__call__", skewed(_NORM.__call__), create=True),
    "sdpa": lambda: mock.patch.object(
        F, "scaled_dot_product_attention", skewed(F.scaled_dot_product_attention)
    ),
    "silu": lambda: mock.patch.object(F, "silu", F.gelu),
    "a registered attention": lambda: _registered(ALL_ATTENTION_FUNCTIONS, "sdpa"),
    "the cache's update": lambda: mock.patch.object(
        transformers.DynamicLayer, "update", skewed(transformers.DynamicLayer.update)
    ),
    "a mode": Skewing,
}


@pytest.mark.parametrize("when", ["before patch", "after patch", "between steps"])
@pytest.mark.parametrize("what", CODE)
def test_replaced_code_runs_unfused_with_a_reason(what, when):
    if when == "between steps":
        record = Steps("qwen3").assert_same_after(lambda model: CODE[what]())
    else:
        plain, model = tiny("qwen3"), tiny("qwen3")
        generated_logits(patch(model) if when == "after patch" else model, IDS, MASK)
        with CODE[what](), watched() as record:
            model = patch(model) if when == "before patch" else model
            assert_close_in_fp32(*(generated_logits(m, IDS, MASK) for m in (model, plain)))
    assert record.refusals and not fused_layers(record)


def test_a_class_that_was_replaced_before_the_model_was_built():
    class Qwen3RMSNorm(_NORM):
        forward = skewed(_NORM.forward)

    with mock.patch.object(modeling_qwen3, "Qwen3RMSNorm", Qwen3RMSNorm):
        models = twins()
    with pytest.warns(FusionWarning, match="input_layernorm is a"):
        assert_close_in_fp32(*(model(IDS).logits for model in models))


def test_registered_experts():
    with _registered(ALL_EXPERTS_FUNCTIONS, "batched_mm"):
        models = twins("qwen3_moe")
        for model in models:
            model.set_experts_implementation("batched_mm")
        with pytest.warns(FusionWarning, match="experts implementation 'batched_mm' was replaced"):
            assert_close_in_fp32(*(model(IDS).logits for model in models))


def test_a_replaced_mask_function_is_heeded_by_fused_layers(ran):
    with mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, sdpa=_sees_everything):
        assert_close_in_fp32(*(generated_logits(model, IDS, MASK) for model in twins()))
    assert fused_layers(ran) == 6


def test_what_the_code_does_not_read_is_not_applied(ran):
    models = twins("llama")
    for layer in (layer for model in models for layer in model.model.layers):
        layer.self_attn.q_norm, layer.mlp.limit = _NORM(64), 0.01
        layer.input_layernorm.bias = nn.Parameter(torch.ones(96))
        layer.self_attn.sliding_window = 2
    assert_close_in_fp32(*(generated_logits(model, IDS, MASK) for model in models))
    assert fused_layers(ran) == 6


def test_a_tensor_held_as_a_plain_attribute_is_used(ran):
    models = twins()
    for linear in (model.model.layers[0].self_attn.o_proj for model in models):
        del linear.bias
        linear.bias = torch.ones(96)
    assert_close_in_fp32(*(model(IDS).logits for model in models))
    assert fused_layers(ran) == 2


def test_a_missing_attribute_is_not_taken_for_off():
    model = patch(tiny("qwen3_moe"), strict=True)
    del model.model.layers[0].mlp.gate.norm_topk_prob
    with pytest.raises(FusionError, match="has no norm_topk_prob"):
        model(IDS)


def test_a_compressors_own_rope():
    steps = Steps("deepseek_v4")

    def change(model):
        frequencies = model.model.layers[
            1
        ].self_attn.compressor.indexer.rotary_emb.compress_inv_freq
        frequencies.mul_(3)
        return ExitStack()

    assert "RoPE" in steps.assert_same_after(change).refusals[0].detail


@pytest.mark.parametrize(
    "argument", [{"position_bias": torch.randn(1, 1, 19, 19)}, {"is_causal": False}], ids=list
)
def test_an_argument_that_attention_reads(argument):
    with watched() as record:
        assert_close_in_fp32(*(model(IDS, **argument).logits for model in twins()))
    assert record.refusals and not fused_layers(record)


def test_an_argument_that_nothing_reads(ran):
    assert_close_in_fp32(*(model(IDS, token_type_ids=MASK).logits for model in twins()))
    assert fused_layers(ran) == 2


@pytest.mark.parametrize("through", ["patch", "backend"])
def test_forward_mode_derivatives(through):
    plain, tangents = tiny("qwen3", "eager", num_hidden_layers=1), []
    fused = copy.deepcopy(plain)
    fused = patch(fused) if through == "patch" else torch.compile(fused, backend="pypto")
    x = plain.model.embed_tokens(IDS)
    fused(inputs_embeds=x, use_cache=False)
    with pytest.warns(FusionWarning, match="forward-mode"), forward_ad.dual_level():
        for model in (fused, plain):
            out = model(inputs_embeds=forward_ad.make_dual(x, x.flip(1)), use_cache=False)
            tangents.append(forward_ad.unpack_dual(out.logits).tangent)
    assert_close_in_fp32(*tangents)


def test_a_compiled_patched_model_drops_from_an_executor_that_declines(ran):
    model, plain = twins(num_hidden_layers=1)
    compiled = torch.compile(patch(model, "ascend"), backend="eager", fullgraph=True)
    with pytest.warns(FusionWarning, match="the ascend executor cannot run"):
        assert_close_in_fp32(*(m(IDS, use_cache=False).logits for m in (compiled, plain)))
    assert ran.launches == [("prefill_layer", "reference"), ("lm_head", "reference")]


def test_a_compiled_patched_model_notices_replaced_code():
    model, plain = twins(num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for context, layers in [(ExitStack, 1), (CODE["another model's function"], 0), (ExitStack, 1)]:
        with context(), watched() as record:
            assert_close_in_fp32(*(m(IDS, use_cache=False).logits for m in (compiled, plain)))
        assert fused_layers(record) == layers


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek_v3", {"num_experts_per_tok": 6}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 0}),
        ("deepseek_v32", {"index_topk": 0}),
    ],
)
def test_what_the_ops_refuse_runs_as_in_eager(family, config):
    with watched() as record:
        assert_close_in_fp32(*(generated_logits(m, IDS, MASK) for m in twins(family, **config)))
    assert record.refusals


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "name", ["model.layers.1.input_layernorm", "model.layers.0.mlp.up_proj", "lm_head"]
)
def test_a_weight_whose_storage_was_freed_is_an_error(name, steps_before, is_view):
    model, plain = twins()
    cache, module = caches(plain)[0], model.get_submodule(name)
    if is_view:  # as of a flat parameter
        module.weight.data = torch.cat([module.weight] * 2)[len(module.weight) :]
    for _ in range(steps_before):
        model(IDS[:, :1], cache=cache)
    module.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        model(IDS[:, :1], cache=cache)

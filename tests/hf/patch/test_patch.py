"""A patched model is still the model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers.models import (
    CACHE,
    VARIANTS,
    assert_close_in_fp32,
    assert_right,
    forced_logits,
    new_cache,
    prompts,
    rms,
    step,
    tiny,
)
from torch_pypto import FusionError, FusionWarning, PagedCache, explain, patch, unpatch

IDS, MASK = prompts(9, 5, 7)
CACHES = ["paged", "dynamic", "static"]


def twins(executor="auto", **variant):
    return patch(tiny(**variant), executor), tiny(**variant)


def assert_same(model, plain, cache="paged", ids=IDS, mask=MASK, steps=2, forward=None):
    actual = forced_logits(model, ids, mask, steps, cache, forward, forward)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, steps))


def launches(steps, executor="cpu"):
    return step(executor, "prefill_layer") + step(executor) * steps


@pytest.mark.compat
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("lengths", [[20], [20, 5, 17]])
def test_qwen3(cache, attention, lengths, ran):
    assert_same(*twins(attention=attention), cache, *prompts(*lengths), steps=4)
    assert ran.launches == launches(4)


@pytest.mark.parametrize("cache", ["paged", "dynamic"])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_variants(variant, cache, ran):
    assert_same(*twins(**variant), cache, *prompts(20, 9), steps=6)
    assert ran.launches == launches(6)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "cache"), [(torch.bfloat16, "paged"), (torch.float16, "static")])
def test_on_sim(dtype, cache, ran):
    assert_same(*twins("sim", dtype=dtype), cache)
    assert ran.launches == launches(2, "sim")


def test_the_error_does_not_grow_over_64_steps(ran):
    (model, plain), (ids, mask) = twins(dtype=torch.bfloat16), prompts(70, 68)
    error = forced_logits(model, ids, mask, 64, "paged") - forced_logits(
        plain.float(), ids, mask, 64
    )
    assert rms(error[-16:]) <= 1.25 * rms(error[1:17])
    assert ran.launches == launches(64)


@pytest.mark.parametrize("cache", ["paged", "dynamic"])
@pytest.mark.parametrize("variant", [{}, VARIANTS["sliding"]], ids=["full", "sliding"])
def test_a_mask_with_holes(cache, variant, ran):
    ids, mask = prompts(14, 14)
    mask[0, 3:6] = mask[1, 9] = 0
    assert_same(*twins(**variant), cache, ids, mask, steps=3)
    assert ran.launches == launches(3)


def test_right_padding_and_no_cache(ran):
    (model, plain), (ids, mask) = twins(), prompts(9, 4, side="right")
    actual, expected = (m(ids, attention_mask=mask, use_cache=False).logits for m in (model, plain))
    assert_close_in_fp32(actual[mask.bool()], expected[mask.bool()])
    assert ran.launches == launches(0)


def test_patches_the_instance_once_and_unpatch_leaves_nothing(ran):
    model, other = tiny(), tiny()
    before = [set(vars(module)) for module in model.modules()]
    weights = [(name, id(p), p.data_ptr()) for name, p in model.named_parameters()]
    assert patch(patch(model)) is model
    assert_same(model, other)
    assert ran.launches == launches(2)
    assert [(name, id(p), p.data_ptr()) for name, p in model.named_parameters()] == weights
    assert model.state_dict().keys() == other.state_dict().keys()
    assert unpatch(model) is model
    assert [set(vars(module)) for module in model.modules()] == before
    assert torch.equal(model(IDS).logits, other(IDS).logits)


def test_dropping_the_model_frees_its_weights_at_once():
    model = patch(tiny())
    model.generate(IDS, attention_mask=MASK, max_new_tokens=2)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_whose_hook_holds_it_is_collected_while_its_cache_lives():
    model, cache = patch(tiny()), PagedCache()
    model.model.layers[0].register_forward_hook(lambda *call, held=model: None)
    model(IDS, **{CACHE: cache})
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None


def test_save_pretrained_writes_a_plain_checkpoint(tmp_path):
    model, plain = twins()
    model.save_pretrained(tmp_path / "patched")
    plain.save_pretrained(tmp_path / "plain")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path / "patched"))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
        lambda model: model.load_state_dict(tiny(seed=1).state_dict(), assign=True),
        lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(2),
        lambda model: model.model.layers[1].input_layernorm.weight.data.fill_(2),
        lambda model: setattr(model.model.layers[0], "mlp", tiny(seed=1).model.layers[1].mlp),
        lambda model: model.to(torch.float16),
    ],
    ids=["load", "assign", "in place", "data", "module", "to"],
)
def test_changed_weights_are_the_ones_used(change, ran):
    model, plain = twins()
    assert_same(model, plain)
    change(model), change(plain)
    assert_same(model, plain)
    assert ran.launches == launches(2) * 2


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.filterwarnings("ignore::torch_pypto.FusionWarning")
@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (lambda linear: setattr(linear, "weight", torch.nn.Parameter(2 * linear.weight)), 4),
        (lambda linear: setattr(linear.weight, "data", 2 * linear.weight), 4),
        (lambda linear: linear.register_forward_hook(lambda *call: 2 * call[2]), 3),
        (lambda linear: linear.register_forward_pre_hook(lambda _, args: 2 * args[0]), 3),
        (lambda linear: setattr(linear, "forward", lambda x: 2 * x @ linear.weight.T), 3),
        (lambda linear: setattr(linear, "__class__", Doubled), 3),
    ],
    ids=["weight", "data", "hook", "pre-hook", "forward", "class"],
)
def test_a_change_between_two_steps_on_one_cache_is_noticed(change, fused, ran):
    logits = []
    for model, kind in zip(twins(), ["paged", "dynamic"], strict=True):
        cache = {CACHE: new_cache(model, kind, 2)}
        model(IDS[:, -2:-1], **cache)
        change(model.model.layers[1].mlp.up_proj)
        logits.append(model(IDS[:, -1:], **cache).logits)
    assert_close_in_fp32(*logits)
    assert ran.launches.count(("decode_layer", "cpu")) == fused


def test_a_layer_that_stands_twice_runs_twice(ran):
    models = twins(num_hidden_layers=3)
    for model in models:
        model.model.layers[1] = model.model.layers[0]
    actual = models[0](IDS[:, -1:], **{CACHE: PagedCache()})
    assert_close_in_fp32(actual.logits, models[1](IDS[:, -1:]).logits)
    assert ran.launches.count(("decode_layer", "cpu")) == 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(clone, ran):
    model, plain = twins()
    other = clone(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_same(other, plain)
    assert ran.launches == launches(2)


def test_training_is_the_plain_models(ran):
    models = [model.train() for model in twins()]
    with torch.enable_grad(), pytest.warns(FusionWarning, match="gradients are enabled"):
        for model in models:
            model.activation_checkpointing_enable()
            model(IDS, labels=IDS, use_cache=False).loss.backward()
    pairs = zip(*(model.parameters() for model in models), strict=True)
    assert all(torch.equal(a.grad, b.grad) for a, b in pairs)
    assert ran.launches == []


@pytest.mark.parametrize("cache", CACHES)
def test_a_hook_within_a_layer_unfuses_that_layer_while_it_is_there(cache, ran):
    models = twins()
    hooks = [m.model.layers[0].mlp.register_forward_hook(lambda *call: call[2] * 2) for m in models]
    with pytest.warns(FusionWarning, match="mlp has a hook"):
        assert_same(*models, cache)
    assert ran.launches.count(("decode_layer", "cpu")) == 2
    ran.launches.clear()
    for hook in hooks:
        hook.remove()
    assert_same(*models, cache)
    assert ran.launches == launches(2)


def test_a_hook_on_a_layer_reads_and_replaces_its_result(ran):
    models = twins()
    for model in models:
        model.model.layers[0].register_forward_hook(lambda *call: call[2] * 2)
    assert_same(*models)
    assert ran.launches == launches(2)


@pytest.mark.compat
@pytest.mark.parametrize("tokens", [1, 5])
def test_hidden_states_are_returned(tokens, ran):
    outputs = [model(IDS[:, -tokens:], output_hidden_states=True) for model in twins()]
    assert_close_in_fp32(*(torch.stack(out.hidden_states) for out in outputs))
    assert len(ran.launches) == 3


def test_attention_weights_are_returned():
    with pytest.warns(FusionWarning, match="output_attentions"):
        outputs = [model(IDS, output_attentions=True) for model in twins(attention="eager")]
    assert torch.equal(*(torch.stack(out.attentions) for out in outputs))


def test_an_offloaded_layer_runs_as_it_did(tmp_path, ran):
    plain = tiny()
    plain.save_pretrained(tmp_path)
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "off"
    )
    with pytest.warns(FusionWarning, match="offloaded"):
        assert_same(patch(model), plain, "dynamic")
    assert ran.launches.count(("decode_layer", "cpu")) == 2
    assert_same(unpatch(model), plain, "dynamic")


@pytest.mark.parametrize(
    ("variant", "cause"),
    [({"hidden_act": "gelu"}, "act_fn is a .*GELU"), ({"family": "gpt2"}, "GPT2")],
)
def test_a_model_that_cannot_fuse_is_right_and_says_why_once(variant, cause):
    with pytest.warns(FusionWarning, match=cause) as warned:
        assert_same(*twins(**variant), "dynamic")
    assert sum(each.category is FusionWarning for each in warned) == 1
    with pytest.raises(FusionError, match=cause):
        patch(tiny(**variant), strict=True)(IDS)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.input_layernorm, "forward", lambda x: x),
        lambda layer: setattr(layer, "post_attention_layernorm", torch.nn.LayerNorm(96)),
    ],
)
def test_a_norm_that_is_not_the_models_own_is_called(change):
    models = twins()
    for model in models:
        change(model.model.layers[0])
    with pytest.warns(FusionWarning, match="layernorm"):
        assert_same(*models)


def test_an_executor_that_declines_drops_to_the_reference(ran):
    with pytest.warns(FusionWarning, match="sim executor cannot run"):
        assert_same(*twins("sim"))
    assert ran.launches == launches(2, "reference")


def test_wrong_arguments():
    with pytest.raises(TypeError, match="was given a str"):
        patch("Qwen/Qwen3-0.6B")
    with pytest.raises(ValueError, match="executor must be one of"):
        patch(tiny(), "npu")


@pytest.mark.compat
@pytest.mark.parametrize(
    ("cache", "backend"),
    [
        ("paged", "pypto"),
        pytest.param("paged", "aot_eager", marks=pytest.mark.thorough),
        pytest.param("static", "eager", marks=pytest.mark.thorough),
    ],
)
def test_compiles_with_no_graph_break(cache, backend, ran):
    model, plain = twins()
    assert_same(model, plain, cache, forward=torch.compile(model, backend=backend, fullgraph=True))
    assert ran.launches == launches(2)


def test_explain(capsys):
    model = patch(tiny())
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: None)
    report = explain(model, IDS[:, -1:], **{CACHE: new_cache(model, "paged", 0)})
    assert report.fused == (("decode_layer", "cpu", 1), ("lm_head", "cpu", 1))
    assert "module: self_attn has a hook" in capsys.readouterr().out


@pytest.mark.parametrize("through", ["patch", "backend"])
def test_a_profiler_sees_the_ops_of_a_decode_step(through):
    model, (ids, _) = tiny(num_hidden_layers=1), prompts(1)
    fused = patch(model) if through == "patch" else torch.compile(model, backend="pypto")
    unwatched = fused(ids).logits
    with torch.profiler.profile() as profile:
        assert torch.equal(fused(ids).logits, unwatched)
    assert "pypto::decode_layer" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:While compiling")
def test_an_exported_model_keeps_its_ops(ran):
    ids, model = torch.tensor([[5, 6, 7]]), patch(tiny(), strict=True)
    arguments = model, (ids,), {"use_cache": False}
    with pytest.raises(FusionError, match="follows a patched model only with strict=True"):
        torch.export.export(*arguments, strict=False)
    exported = torch.export.export(*arguments, strict=True).module()
    assert_close_in_fp32(exported(ids, use_cache=False).logits, tiny()(ids).logits)
    assert ran.launches == step(op="prefill_layer")

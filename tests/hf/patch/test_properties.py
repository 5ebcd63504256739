"""Seeded draws of models, masks and uses, each compared with eager."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.helpers.gated_delta import FULL, LINEAR
from tests.helpers.models import VOCAB, assert_close_in_fp32
from tests.helpers.twins import (
    COUNTING,
    FAMILIES,
    NEED_CONFIG,
    WINDOW,
    caches,
    fused_layers,
    generated_logits,
    twins,
    watched,
)
from torch_pypto import PagedCache
from torch_pypto._runtime import masks
from torch_pypto._runtime.errors import Reason

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
_GROUPED = [{}, {"num_key_value_heads": 1, "head_dim": 24}, {"attention_bias": True}]
CONFIGS = {
    "qwen3": [*_GROUPED, WINDOW, WINDOW | {"max_window_layers": 0, "sliding_window": 2}],
    "qwen2": [{}, WINDOW],
    "llama": [*_GROUPED, {"mlp_bias": True}, {"sliding_window": 3}],
    "qwen3_moe": [{"norm_topk_prob": False}, WINDOW, {"mlp_only_layers": [0]}],
    "deepseek_v3": [{}, {"q_lora_rank": None, "rope_interleave": False}, {"n_group": 4}],
    "deepseek_v32": [{"index_topk": 4}, {"index_topk": 64}],
    "deepseek_v4": [{}, {"sliding_window": 3, "index_topk": 2}],
    "qwen3_5_text": [{}, {"layer_types": [FULL, LINEAR, LINEAR], "linear_conv_kernel_dim": 2}],
    "qwen3_next": [{}, {"mlp_only_layers": [0, 1], "norm_topk_prob": False}],
}


@functools.cache
def pair(family, attention, config):
    return twins(family, attention, **CONFIGS[family][config])


@st.composite
def models(draw, families=FAMILIES):
    """(family, attention, the index of a config)"""
    family = draw(st.sampled_from(families))
    attention = "eager" if family == "deepseek_v4" else draw(st.sampled_from(["sdpa", "eager"]))
    return family, attention, draw(st.integers(0, len(CONFIGS[family]) - 1))


@st.composite
def batches(draw, rows, columns):
    """Token ids, and a mask in which each row has a token."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    ids = torch.randint(2, VOCAB, (rows, columns), generator=generator)
    mask = torch.ones_like(ids)
    for row in mask:
        side, count = draw(st.sampled_from("-lrh")), draw(st.integers(0, columns - 1))
        places = {"l": torch.arange(columns), "r": torch.arange(columns).flip(0)}
        order = places.get(side, torch.randperm(columns, generator=generator))
        row[order[: count * (side != "-")]] = 0
    return ids, mask


def new_cache(kind, config, columns):
    if kind == "static":
        return transformers.StaticCache(config=config, max_cache_len=columns + 3)
    made = {"paged": PagedCache(page_size=8), "dynamic": transformers.DynamicCache(config=config)}
    return made.get(kind, transformers.DynamicCache() if kind == "bare" else None)


def in_steps(model, ids, mask, stops, cache, **options):
    logits, start = [], 0
    for stop in stops:
        shown = None if mask is None else mask[:, :stop]
        out = model(ids[:, start:stop], shown, cache=cache, use_cache=cache is not None, **options)
        logits.append(out.logits)
        start = stop
    return torch.cat(logits, 1)


def compare(data, entries):
    family, attention, config = drawn = data.draw(models())
    (model, plain), entry = pair(*drawn), data.draw(st.sampled_from(entries))
    columns = data.draw(st.integers(2, 20))
    ids, mask = data.draw(batches(data.draw(st.integers(1, 3)), columns))
    kinds = ["paged", "dynamic", None] + ["static"] * (family not in COUNTING)
    kinds += ["bare"] * (family not in NEED_CONFIG)
    kind = data.draw(st.sampled_from(kinds[entry == "backend" :]))
    stops = sorted({columns, *data.draw(st.sets(st.integers(1, columns), max_size=3 * bool(kind)))})
    options = {"output_hidden_states": entry == "hidden states"}
    if entry == "packed":
        options["position_ids"] = (
            torch.arange(columns) - (torch.arange(columns) * (1 - mask)).cummax(1)[0]
        )
        mask, kind, stops = None, None, [columns]
    if entry == "backend":
        torch.compiler.reset()
        model, stops = torch.compile(plain, backend="pypto"), [columns]
    # A PagedCache keeps all that a DynamicCache with no config does.
    reference = {"paged": "dynamic" if family in NEED_CONFIG else "bare"}.get(kind, kind)

    def run(model, kind):
        if entry == "generate":
            return generated_logits(model, ids, mask)
        hook = model.model.layers[0].register_forward_hook(lambda *call: call[2] * 1.1)
        with hook:
            if entry != "hook":
                hook.remove()
            return in_steps(
                model, ids, mask, stops, new_cache(kind, plain.config, columns), **options
            )

    expected = run(plain, reference)
    limits = {"MOST_ELEMENTS": data.draw(st.sampled_from([1, 1 << 21])), "_LEAST_TOKENS": 3}
    with watched() as record, mock.patch.multiple(masks, **limits):
        actual = run(model, kind)
    is_on_pages = kind == "paged" or (family in COUNTING and kind is None)
    if attention == "eager" and is_on_pages and entry != "generate" and mask is not None:
        actual, expected = (each[mask.cumsum(1) > 0] for each in (actual, expected))
    assert_close_in_fp32(actual, expected)
    if entry == "backend":
        assert record.launches
    elif family in NEED_CONFIG and attention == "eager" and record.refusals:
        assert {each.reason for each in record.refusals} <= {Reason.MASK, Reason.CACHE}
    elif family in COUNTING or (kind == "static" and "sliding_window" in CONFIGS[family][config]):
        assert fused_layers(record) or record.refusals
    else:
        steps = 3 if entry == "generate" else len(stops)
        assert fused_layers(record) >= 2 * steps and not record.refusals


@settings(SEEDED, max_examples=150)
@given(st.data())
def test_patch_gives_eagers_logits(data):
    compare(data, ["call", "generate", "hook", "hidden states", "packed"])


@pytest.mark.slow
@settings(SEEDED, max_examples=3)
@given(st.data())
def test_the_backend_gives_eagers_logits(data):
    compare(data, ["backend"])


class Caches(RuleBasedStateMachine):
    """PagedCaches under a patched model, each beside a DynamicCache under the plain one."""

    @initialize(drawn=models(["qwen3", "deepseek_v3", *COUNTING, "qwen3_5_text"]))
    def begin(self, drawn):
        self.family, self.attention, _ = drawn
        self.models = pair(*drawn)
        self.held = [self.empty(PagedCache(page_size=8))]

    def empty(self, paged):
        return [paged, caches(self.models[1])[1], None]

    def one(self, data, filled=True):
        fitting = [each for each in self.held if not filled or each[2] is not None]
        return fitting[data.draw(st.integers(0, len(fitting) - 1))]

    has_tokens = precondition(lambda self: any(mask is not None for *_, mask in self.held))

    @rule(data=st.data(), tokens=st.sampled_from([1, 1, 2, 9]), how=st.sampled_from("ffffhu"))
    def step(self, data, tokens, how):
        held = self.one(data, filled=False)
        rows = data.draw(st.integers(1, 3)) if held[2] is None else len(held[2])
        ids, new = data.draw(batches(rows, tokens))
        if self.attention == "eager":  # padding that sees nothing is another test's
            new = new.sort(1).values if held[2] is None else torch.ones_like(new)
        held[2], logits = new if held[2] is None else torch.cat([held[2], new], 1), []
        for model, cache in zip(self.models, held[:2], strict=True):
            layer = model.model.layers[1]
            with (
                watched(),
                (layer.mlp if how == "u" else layer).register_forward_hook(
                    lambda *call: call[2] * 1.1
                ) as hook,
            ):
                if how == "f":
                    hook.remove()
                logits.append(model(ids, held[2], cache=cache).logits[new.bool()])
        assert_close_in_fp32(*logits)

    @rule(
        data=st.data(),
        clone=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]),
    )
    def fork(self, data, clone):
        self.held.append([clone(each) for each in self.one(data, filled=False)])

    @precondition(lambda self: len(self.held) > 1)
    @rule(data=st.data())
    def drop(self, data):
        del self.held[data.draw(st.integers(0, len(self.held) - 1))]

    @rule(data=st.data())
    def reset(self, data):
        held = self.one(data, filled=False)
        held[0].reset()
        held[:] = self.empty(held[0])

    @has_tokens
    @rule(data=st.data())
    def crop(self, data):
        held = self.one(data)
        most = min(int((held[2].cumsum(1) > 0).sum(1).min()) - 1, 10)
        if most > 0 and self.family not in (
            "deepseek_v4",
            "qwen3_5_text",
        ):  # whose DynamicCache cannot
            count = data.draw(st.integers(1, most))
            held[0].crop(-count), held[1].crop(-count)
            held[2] = held[2][:, :-count]

    @has_tokens
    @rule(data=st.data())
    def reorder(self, data):
        held = self.one(data)
        rows = torch.tensor(
            data.draw(st.lists(st.integers(0, len(held[2]) - 1), min_size=1, max_size=3))
        )
        held[0].reorder_cache(rows), held[1].reorder_cache(rows)
        held[2] = held[2][rows]

    @has_tokens
    @rule(data=st.data(), index=st.integers(0, 1))
    def read(self, data, index):
        *pair, mask = self.one(data)
        if pair[1].is_linear[index]:
            for name in ("conv_states", "recurrent_states"):
                assert_close_in_fp32(*(getattr(each.layers[index], name)[0] for each in pair))
            return
        for name in ("keys", "values"):
            found = [getattr(cache.layers[index], name).transpose(1, 2) for cache in pair]
            shown = mask[:, -found[1].shape[1] :].bool()
            if shown.any():
                assert_close_in_fp32(*(each[shown] for each in found))

    @has_tokens
    @rule(data=st.data(), index=st.integers(0, 1), in_place=st.booleans())
    def edit(self, data, index, in_place):
        for cache in self.one(data)[:2]:
            layer = cache.layers[index]
            if cache.is_linear[index]:
                layer.recurrent_states[0].mul_(0.5)
            elif in_place:
                layer.keys.data[:, :, -2:] *= 0.5
            else:
                layer.values = layer.values * 0.9

    @rule()
    def count_pages(self):
        tokens = [row.numel() for *_, mask in self.held if mask is not None for row in mask]
        assert self.held[0][0].pages_in_use <= sum(-(-count // 8) for count in tokens)

    @invariant()
    def lengths_agree(self):
        for paged, dynamic, _ in self.held:
            assert paged.get_seq_length() == dynamic.get_seq_length()


def test_a_paged_cache_behaves_as_a_dynamic_cache(ran):
    run_state_machine_as_test(
        Caches, settings=settings(SEEDED, max_examples=60, stateful_step_count=30)
    )
    assert fused_layers(ran) > 100

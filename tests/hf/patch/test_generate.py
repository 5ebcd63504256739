"""All that `generate` does, through a patched model, with eager's results."""

import copy

import pytest
import torch
import transformers

from tests.helpers.models import (
    CACHE,
    VARIANTS,
    assert_close_in_fp32,
    prompts,
    step,
    tiny,
    tokenizer,
)
from torch_pypto import PagedCache, patch

IDS, MASK = prompts(11, 4, 7)
OPTIONS = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}


def both(run, **variant):
    results = []
    for model in (patch(tiny(**variant), strict=True), tiny(**variant)):
        torch.manual_seed(0)
        results.append(run(model))
    return results


def assert_same(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close_in_fp32(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.compat
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "temperature": 0.8},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 3},
        {"prefill_chunk_size": 20},
    ],
    ids=["greedy", "sampling", "beams", "several", "chunked"],
)
@pytest.mark.parametrize("variant", [{}, VARIANTS["sliding"]], ids=["full", "sliding"])
def test_strategies(options, variant, ran):
    results = both(lambda m: m.generate(IDS, attention_mask=MASK, **OPTIONS, **options), **variant)
    assert_same(*results)
    assert isinstance(results[0][CACHE], PagedCache)
    # transformers 4 leaves the last token of a chunked prompt to a decode step.
    late = "prefill_chunk_size" in options and transformers.__version__.startswith("4.")
    assert ran.launches == step(op="prefill_layer") + step() * (11 + late)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"use_cache": False}])
def test_another_cache_or_none_is_honoured(options, ran):
    results = both(lambda model: model.generate(IDS, attention_mask=MASK, **OPTIONS, **options))
    assert_same(*results)
    assert type(results[0].get(CACHE)) is type(results[1].get(CACHE))
    assert len(ran.launches) == 36


def test_one_size_after_another(ran):
    model, plain = patch(tiny()), tiny()
    for lengths, count in [([6], 4), ([100], 40), ([9, 4, 7], 5)]:
        ids, mask = prompts(*lengths)
        options = OPTIONS | {"attention_mask": mask, "max_new_tokens": count}
        assert_same(model.generate(ids, **options), plain.generate(ids, **options))
    assert ran.launches.count(("decode_layer", "cpu")) == 2 * 46


def test_inputs_embeds(ran):
    def run(model):
        embeds = model.get_input_embeddings()(IDS)
        return model.generate(inputs_embeds=embeds, attention_mask=MASK, **OPTIONS)

    assert_same(*both(run))
    assert len(ran.launches) == 36


@pytest.mark.parametrize("kind", ["assistant", "lookup"])
def test_assisted_decoding_checks_several_tokens_in_a_fused_call(kind, ran):
    ids, assistant = IDS[:1, :4].repeat(1, 4), tiny()
    assistant.lm_head.weight.add_(0.02 * torch.randn_like(assistant.lm_head.weight))
    assistant.generation_config.assistant_confidence_threshold = 0.0
    options = (
        {"assistant_model": assistant} if kind == "assistant" else {"prompt_lookup_num_tokens": 3}
    )
    options |= OPTIONS | {"max_new_tokens": 40}
    actual = patch(tiny(), strict=True).generate(ids, **options)
    assert_same(actual, tiny().generate(ids, **OPTIONS | {"max_new_tokens": 40}))
    assert isinstance(actual[CACHE], PagedCache)
    assert ran.launches.count(("prefill_layer", "cpu")) > 2


def test_a_patched_assistant(ran):
    actual = tiny().generate(IDS[:1], assistant_model=patch(tiny(seed=1), strict=True), **OPTIONS)
    assert_same(actual, tiny().generate(IDS[:1], **OPTIONS))
    assert ("prefill_layer", "cpu") in ran.launches


def test_a_chat_reuses_its_cache(ran):
    def run(model):
        first = model.generate(IDS, attention_mask=MASK, **OPTIONS)
        more, shown = prompts(5, 2, 3, seed=1)
        ids = torch.cat([first.sequences, more], 1)
        mask = torch.cat([MASK, MASK.new_ones(3, 12), shown], 1)
        return model.generate(ids, attention_mask=mask, **OPTIONS, **{CACHE: first[CACHE]})

    assert_same(*both(run))
    assert ran.launches == (step(op="prefill_layer") + step() * 11) * 2


def test_copies_of_a_cache_share_a_common_prefix():
    model, plain, (prefix, _) = patch(tiny(), strict=True), tiny(), prompts(42)
    shared, kept = PagedCache(page_size=16), []
    model(prefix, **{CACHE: shared})
    for seed in (1, 2):
        ids = torch.cat([prefix, prompts(3, seed=seed)[0]], 1)
        kept.append(model.generate(ids, **OPTIONS, **{CACHE: copy.deepcopy(shared)}))
        assert_same(kept[-1], plain.generate(ids, **OPTIONS))
    assert shared.pages_in_use == 3 + 2 + 2  # each copy has its own third and fourth page
    kept.clear()
    assert shared.pages_in_use == 3


def test_beams_share_the_prompts_pages():
    model, (ids, _) = patch(tiny(), strict=True), prompts(64)
    cache = PagedCache(page_size=16)
    model.generate(ids, num_beams=4, max_new_tokens=8, **{CACHE: cache})
    assert cache.pages_in_use <= 4 + 4


def test_a_streamer(ran):
    def run(model):
        streamer = transformers.TextIteratorStreamer(tokenizer())
        model.generate(IDS[:1], max_new_tokens=12, streamer=streamer)
        return list(streamer)

    actual, expected = both(run)
    assert actual == expected
    assert len(ran.launches) == 36


def test_a_pipeline(ran):
    def run(model):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer())
        return pipeline(["w5 w9 w17", "w40"], batch_size=2, max_new_tokens=12, do_sample=False)

    actual, expected = both(run)
    assert actual == expected
    assert ran.launches == step(op="prefill_layer") + step() * 11


def test_continuous_batching(ran):
    requests = [prompts(n, seed=n)[0][0].tolist() for n in (70, 3, 33, 18, 41)]
    config = transformers.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=64, max_batch_tokens=48
    )
    results = patch(tiny(), strict=True).generate_batch(
        requests, config, batching, progress_bar=False
    )
    plain = tiny()
    expected = [
        plain.generate(torch.tensor([ids]), max_new_tokens=10)[0, len(ids) :].tolist()
        for ids in requests
    ]
    assert [result.generated_tokens for result in results.values()] == expected
    assert {("prefill_layer", "cpu"), ("decode_layer", "cpu")} <= set(ran.launches)
    assert ran.refusals == []

"""`torch-pypto fit`"""

import json

import pytest
import transformers

from tests.helpers import checkpoints, published, sizes, twins
from tests.helpers.checkpoints import WRITERS
from torch_pypto import quantize
from torch_pypto._hf.quantization.loading import load

thorough = pytest.mark.thorough
_USUAL = {"awq", "gptq_act_order", "compressed_w4a16", "modelslim_w4a8_groups"}
QWEN3_32B = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, None) for family in dict.fromkeys([*twins.FAMILIES, *published.CONFIGS])),
        *(
            pytest.param("qwen3_moe", name, marks=[] if name in _USUAL else thorough)
            for name in sorted(WRITERS.keys() - {"deepseek_v4"})
        ),
        ("deepseek_v32", "fp8_ue8m0"),
        ("deepseek_v4", "deepseek_v4"),
        ("qwen3_5_moe", "fp8"),
        ("kimi_k25", "compressed_w4a16"),
    ],
)
def test_its_bytes_are_a_loaded_models(family, layout, tmp_path):
    sizes.write(family, tmp_path, layout)
    assert sizes.said(tmp_path, 2, 130) == sizes.measured(load(tmp_path), 2, 130)


@pytest.mark.parametrize(("bits", "family"), [(8, "deepseek_v3"), (4, "qwen3_next")])
def test_as_quantize_would_write_it(bits, family, tmp_path):
    sizes.write(family, tmp_path, tie_word_embeddings=True)
    model = quantize(load(tmp_path), bits=bits)
    assert sizes.said(tmp_path, 1, 9, "--bits", bits) == sizes.measured(model, 1, 9)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("fp8", {"modules_to_not_convert": ["model.layers.1.mlp.gate", "self_attn"]}),
        ("gptq", {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}),
        ("compressed_w4a16", {"ignore": ["lm_head", "re:.*self_attn.*"]}),
        ("modelslim_w8a16", {}),
    ],
)
def test_what_a_scheme_leaves_out_is_counted_as_floats(layout, options, tmp_path):
    writer = WRITERS[layout]._replace(scheme=WRITERS[layout].scheme | options)
    checkpoints.write(twins.tiny("qwen3"), tmp_path, writer, skip="attn")
    said, measured = sizes.said(tmp_path, 1, 9), sizes.measured(load(tmp_path), 1, 9)
    assert said == pytest.approx(measured, rel=0.01)  # a scale's dtype is not in the config


def test_the_fewest_ranks_and_the_longest_context_are_the_limits(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_32B | {"num_hidden_layers": 4}))

    def fit(*flags):
        return cli("fit", tmp_path, "--memory", 3.2, "--batch", 3, "--json", *flags).json

    alone, split = fit(), fit("--tp", 4)
    assert (alone["fits"], alone["longest_context"], alone["fewest_ranks"]) == (False, 0, 4)
    assert alone["cache_bytes"] == 4 * split["cache_bytes"] == 3 * 4096 * 4 * 2 * 8 * 128 * 2
    assert split["fits"] and 4096 < (longest := split["longest_context"]) < 40960
    assert [fit("--tp", 4, "--context", longest + n)["fits"] for n in (0, 1)] == [True, False]


def test_what_it_prints(cli, checkpoint):
    done = cli("fit", checkpoint, "--memory", 1, "--context", 8192)
    assert done.status == 0 and "in bfloat16 on 1 rank, with 1 sequence of 8,192 tokens" in done.out
    assert "It fits 1 GiB" in done.out and "Longest context on 1 rank: 16,384 tokens" in done.out
    assert "PagedCache(max_pages=64), and prefill_chunk_size=4096" in done.out
    assert "no number that it splits over" in cli("fit", checkpoint, "--memory", 0.001).out


def test_what_it_cannot_say_is_one_line(cli, checkpoint, tmp_path):
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path / "gpt2")
    transformers.Qwen3Config(num_hidden_layers=1, hidden_act="gelu").save_pretrained("gelu")
    for arguments, message in (
        ((checkpoint, "--tp", 4), "num_attention_heads is 6, which does not divide among 4 ranks"),
        (("gpt2",), "gpt2 is a 'gpt2', and fit knows "),
        (("gelu",), "only of a model that fuses"),
    ):
        done = cli("fit", *arguments, "--memory", 1)
        assert done.status == 1 and message in done.err and done.err.count("\n") == 1


@pytest.mark.parametrize("memory", ["0", "-1", "nan", "inf", "64GB"])
def test_memory_is_a_number(memory, cli, checkpoint, capsys):
    with pytest.raises(SystemExit):
        cli("fit", checkpoint, "--memory", memory)
    assert "is not a positive number of GiB" in capsys.readouterr().err

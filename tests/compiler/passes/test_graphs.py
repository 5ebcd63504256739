"""The graphs that the rewrite leaves. EXPECTTEST_ACCEPT=1 updates them."""

import pytest
import torch
from expecttest import assert_expected_inline

from tests.compiler.decoder import Decoder
from tests.helpers import deepseek
from tests.helpers.models import CACHE, new_cache, prompts, tiny
from torch_pypto._compiler.backend import Options, fuse


def calls(model, *args, **kwargs):
    """What the rewritten graph calls, in order."""
    graphs = []

    def backend(module, inputs):
        graphs.append(fuse(module, inputs, Options())[0])
        return graphs[-1].forward

    torch.compile(model, backend=backend, fullgraph=True)(*args, **kwargs)
    targets = [node.target for node in graphs[0].graph.nodes if node.op == "call_function"]
    return [str(t).rpartition(".")[0] if hasattr(t, "_schema") else t.__name__ for t in targets]


def as_text(names):
    """A line for each op of ours, after what leads up to it."""
    lines, line = [], []
    for name in names:
        line.append(name.removeprefix("aten."))
        if name.startswith("pypto."):
            lines += [" ".join(line[i : i + 6]) for i in range(0, len(line), 6)]
            line = []
    return "\n".join([*lines, " ".join(line)])


def test_a_whole_layer():
    found = calls(Decoder(), torch.tensor([[1], [2]]), torch.tensor([0]))
    assert_expected_inline(
        as_text(found),
        """\
index unsqueeze unsqueeze index embedding reshape
narrow narrow narrow strided joined_table strided
joined_table transpose transpose from_the_start slots_at block_table
strided additive_mask masked_lengths pypto.decode_layer
narrow narrow narrow transpose transpose pypto.decode_layer
pypto.lm_head
reshape""",
    )


def test_the_stages_around_an_mlp_that_does_not_fuse():
    model = Decoder(layers=1, gate=lambda gate, up: torch.relu(gate) * up)
    found = calls(model, torch.tensor([[1], [2]]), torch.tensor([0]))
    assert_expected_inline(
        as_text(found),
        """\
index unsqueeze unsqueeze index embedding to
reshape narrow narrow narrow strided joined_table
strided joined_table transpose transpose from_the_start slots_at
block_table strided additive_mask masked_lengths pypto.attention_front
reshape linear add to mul mean
add rsqrt mul type_as mul linear
linear relu mul linear add reshape
pypto.lm_head
reshape""",
    )


@pytest.mark.slow
def test_sparse_latent_layers_share_their_indices():
    model, (ids, _) = deepseek.tiny("deepseek_v32"), prompts(12, 12)
    cache = {CACHE: new_cache(model, "dynamic", 0)}
    model(ids[:, :-1], **cache)
    assert_expected_inline(
        as_text(calls(model, ids[:, -1:], **cache)),
        """\
embedding arange add unsqueeze arange add
add expand contiguous unsqueeze to to
mul cat cos mul sin mul
unwritten cat unwritten cat slice pad
slice floor_divide arange unsqueeze add zero
index_put_ unsqueeze diff slice eq masked_fill
gt sub where cummax getitem arange
lt ge __or__ reshape strided joined_table
strided joined_table transpose squeeze transpose squeeze
slots_from strided additive_mask strided strided strided
counted_slots masked_lengths counted_positions block_table unmasked_lengths pypto.mla_front
reshape transpose contiguous reshape transpose reshape
reshape reshape pypto.output_mlp
cat cat pad index_put_ transpose squeeze
transpose squeeze pypto.mla_front
reshape transpose contiguous reshape transpose reshape
reshape pypto.output_moe
pypto.lm_head
reshape""",
    )


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_no_product_of_a_layer_is_left_to_aten(kind, attention):
    model, (ids, mask) = tiny(attention=attention), prompts(6, 3)
    cache = {CACHE: new_cache(model, kind, 16)}
    model(ids[:, :-1], attention_mask=mask[:, :-1], **cache)
    found = calls(model, ids[:, -1:], attention_mask=mask, **cache)
    layers = found[found.index("pypto.decode_layer") :]
    products = ("linear", "matmul", "mm", "bmm", "softmax", "scaled_dot_product_attention")
    assert layers.count("pypto.decode_layer") == 2
    assert not {f"aten.{name}" for name in products} & set(layers)
    assert "aten.linear" not in found

"""Meaning is matched, not spelling: what is equivalent fuses, and what is nearly so does not."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.decoder import HEAD_DIM, HEADS, KV_HEADS, WIDTH, Decoder, logits
from tests.helpers.models import assert_close_in_fp32
from torch_pypto import FusionWarning

STEP = [("decode_layer", "cpu")] * 2 + [("lm_head", "cpu")]


def halves(x, cos, sin, sign=-1):
    a, b = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([sign * b, a], -1) * torch.cat([sin, sin], -1)


def sliced_halves(x, cos, sin):
    a, b = x[..., : HEAD_DIM // 2], x[..., HEAD_DIM // 2 :]
    return torch.cat([cos * a - sin * b, sin * a + cos * b], 3)


def as_complex(x, cos, sin):
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)
    return torch.view_as_real(turned).flatten(3)


def strided_neighbours(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def partly(x, cos, sin, rest=torch.clone):
    half = HEAD_DIM // 2
    return torch.cat([halves(x[..., :half], cos[..., ::2], sin[..., ::2]), rest(x[..., half:])], -1)


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-5)


def by_products(q, k, v, mask, cap=None, dim=-1):
    k, v = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (k, v))
    scores = q @ k.transpose(-1, -2) / HEAD_DIM**0.5
    scores = scores if cap is None else cap * torch.tanh(scores / cap)
    return scores.masked_fill(~mask, -1e30).softmax(dim) @ v


def tiled_heads(q, k, v, mask):
    k, v = (each.repeat(1, HEADS // KV_HEADS, 1, 1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)


def mask_by_head(q, k, v, mask):
    slopes = torch.arange(HEADS)[:, None, None] * torch.linspace(0, 1, mask.shape[-1])
    return F.scaled_dot_product_attention(q, k, v, slopes.where(mask, -1e30), enable_gqa=True)


def mask_by_vmap(q, k, v, mask):
    """As transformers 4 builds its masks."""
    rows = torch.vmap(lambda count: torch.arange(mask.shape[-1]) < count)(mask.sum(-1).flatten())
    return F.scaled_dot_product_attention(q, k, v, rows[None, None], enable_gqa=True)


EQUIVALENT = {
    "gpt-fast": {},
    "builtin norm": {"norm": lambda x, w: F.rms_norm(x, (WIDTH,), w, 1e-5)},
    "divide by sqrt": {"norm": lambda x, w: w * x / (x.square().mean(-1, True) + 1e-5).sqrt()},
    "sum and power": {"norm": lambda x, w: x * ((x**2).sum(2, True) / WIDTH + 1e-5) ** -0.5 * w},
    "one plus weight": {"norm": lambda x, w: x * inverse_rms(x) * (1 + w)},
    "half rotated": {"rope": partly},
    "rope in halves": {"rope": halves},
    "rope in slices": {"rope": sliced_halves},
    "complex rope": {"rope": as_complex},
    "strided rope": {"rope": strided_neighbours},
    "sigmoid": {"gate": lambda gate, up: up * (gate * torch.sigmoid(gate))},
    "index_copy": {"store": lambda cache, at, new: cache.index_copy_(2, at, new)},
    "vmap": {"attend": mask_by_vmap},
    "products": {"attend": by_products},
    "enable_gqa": {
        "attend": lambda *qkvm: F.scaled_dot_product_attention(*qkvm, scale=0.4, enable_gqa=True)
    },
}
NEARLY = {
    "two plus weight": ({"norm": lambda x, w: x * inverse_rms(x) * (2 + w)}, "RMSNorm"),
    "another axis": ({"norm": lambda x, w: x * inverse_rms(x, 0) * w}, "RMSNorm"),
    "eps outside": (
        {"norm": lambda x, w: x / (x.pow(2).mean(-1, True).sqrt() + 0.1) * w},
        "RMSNorm",
    ),
    "layer norm": ({"norm": lambda x, w: F.layer_norm(x, (WIDTH,), w)}, "RMSNorm"),
    "sign flipped": ({"rope": lambda x, cos, sin: halves(x, cos, sin, 1)}, "RoPE"),
    "end rotated": ({"rope": lambda x, *t: partly(x.flip(-1), *t).flip(-1)}, "RoPE"),
    "rest moved": ({"rope": lambda x, *t: partly(x, *t, rest=lambda y: y.roll(1, -1))}, "RoPE"),
    "gelu": ({"gate": lambda gate, up: F.gelu(gate) * up}, "SwiGLU"),
    "another sigmoid": ({"gate": lambda gate, up: gate * torch.sigmoid(1.7 * gate) * up}, "SwiGLU"),
    "soft cap": ({"attend": lambda *qkvm: by_products(*qkvm, cap=0.5)}, "scores"),
    "softmax over heads": ({"attend": lambda *qkvm: by_products(*qkvm, dim=1)}, "softmax"),
    "tiled heads": ({"attend": tiled_heads}, "cache|heads"),
    "mask by head": ({"attend": mask_by_head}, "differs between heads"),
    "accumulated": ({"store": lambda cache, at, new: cache.index_add_(2, at, new)}, "index_add_"),
}


@pytest.mark.parametrize("spelling", EQUIVALENT.values(), ids=EQUIVALENT)
def test_an_equivalent_spelling_fuses(spelling, ran):
    model, plain = Decoder(**spelling), Decoder(**spelling)
    compiled = torch.compile(model, backend="pypto", fullgraph=True, options={"verify": True})
    assert_close_in_fp32(logits(model, compiled), logits(plain))
    assert ran.launches == STEP * 3
    assert_close_in_fp32(model.blocks[1].keys, plain.blocks[1].keys)


@pytest.mark.parametrize(("spelling", "cause"), NEARLY.values(), ids=NEARLY)
def test_a_near_miss_gives_eagers_result_and_a_reason(spelling, cause, ran):
    model = Decoder(**spelling)
    with pytest.warns(FusionWarning, match=rf"({cause}).*tests/compiler/[\w/]+\.py:\d+"):
        actual = logits(model, torch.compile(model, backend="pypto"))
    assert_close_in_fp32(actual, logits(Decoder(**spelling)))
    assert ("decode_layer", "cpu") not in ran.launches
    assert ("lm_head", "cpu") in ran.launches


def test_a_prefill_fuses_too(ran):
    model = Decoder()
    compiled = torch.compile(model, backend="pypto")
    assert_close_in_fp32(logits(model, compiled, compiled), logits(Decoder()))
    assert ran.launches == [("prefill_layer", "cpu")] * 2 + [("lm_head", "cpu")] + STEP * 3


def test_two_models_share_a_graph_and_keep_their_weights(ran):
    step = torch.compile(lambda model, *inputs: model(*inputs), backend="pypto")
    for seed in (0, 1):
        model = Decoder(seed=seed)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            actual = logits(model, lambda *inputs, model=model: step(model, *inputs))
        assert_close_in_fp32(actual, logits(Decoder(seed=seed)))
    assert ran.launches == STEP * 6


def test_a_read_of_the_cache_between_layers_sees_the_write(ran):
    def step(model, ids, positions):
        out = model(ids, positions)
        return out + model.blocks[0].keys.sum() + model.blocks[1].values.mul_(0.5).sum()

    model, plain, compiled = Decoder(), Decoder(), torch.compile(step, backend="pypto")
    actual = logits(model, lambda *inputs: compiled(model, *inputs))
    assert_close_in_fp32(actual, logits(plain, lambda *inputs: step(plain, *inputs)))
    assert ran.launches == STEP * 3

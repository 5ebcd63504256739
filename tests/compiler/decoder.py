"""A hand-written decoder in gpt-fast's style, whose norm, RoPE and MLP can be spelled otherwise."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER, VOCAB, CAPACITY = 48, 4, 2, 16, 80, 50, 24


def plain_norm(x, weight):
    x32 = x.float()
    return (x32 * torch.rsqrt(torch.mean(x32 * x32, dim=-1, keepdim=True) + 1e-5)).type_as(
        x
    ) * weight


def neighbour_rope(x, cos, sin):
    """x: [batch, tokens, heads, head_dim]; cos, sin: [tokens, 1, head_dim / 2]"""
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


def store_by_index(cache, positions, new):
    cache[:, :, positions] = new
    return cache


def repeat_and_attend(q, k, v, mask):
    k, v = (each.repeat_interleave(HEADS // KV_HEADS, dim=1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


class Block(nn.Module):
    def __init__(self, batch, spelling):
        super().__init__()
        self.__dict__.update(spelling)
        self.wqkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.wo = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)
        self.w1, self.w3 = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.w2 = nn.Linear(INNER, WIDTH, bias=False)
        self.first, self.second = (nn.Parameter(1 + 0.2 * torch.randn(WIDTH)) for _ in range(2))
        self.register_buffer("keys", torch.zeros(batch, KV_HEADS, CAPACITY, HEAD_DIM))
        self.register_buffer("values", torch.zeros(batch, KV_HEADS, CAPACITY, HEAD_DIM))

    def forward(self, x, positions, cos, sin, mask):
        batch, tokens, _ = x.shape
        sizes = [heads * HEAD_DIM for heads in (HEADS, KV_HEADS, KV_HEADS)]
        packed = self.wqkv(self.norm(x, self.first))
        q, k, v = (part.view(batch, tokens, -1, HEAD_DIM) for part in packed.split(sizes, dim=-1))
        q, k, v = (t.transpose(1, 2) for t in (self.rope(q, cos, sin), self.rope(k, cos, sin), v))
        k, v = self.store(self.keys, positions, k), self.store(self.values, positions, v)
        attended = self.attend(q, k, v, mask).transpose(1, 2).contiguous().view(batch, tokens, -1)
        h = x + self.wo(attended)
        normed = self.norm(h, self.second)
        return h + self.w2(self.gate(self.w1(normed), self.w3(normed)))


PLAIN = {
    "norm": plain_norm,
    "rope": neighbour_rope,
    "store": store_by_index,
    "attend": repeat_and_attend,
    "gate": lambda gate, up: F.silu(gate) * up,
}


class Decoder(nn.Module):
    def __init__(self, batch=2, layers=2, seed=0, **spelling):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(batch, PLAIN | spelling) for _ in range(layers))
        self.last = nn.Parameter(1 + 0.2 * torch.randn(WIDTH))
        self.output = nn.Linear(WIDTH, VOCAB, bias=False)
        angles = torch.arange(CAPACITY)[:, None] * 100 ** -torch.linspace(0, 1, HEAD_DIM // 2)
        self.register_buffer("table", torch.stack([angles.cos(), angles.sin()], -1))
        self.register_buffer("causal", torch.ones(CAPACITY, CAPACITY, dtype=torch.bool).tril())

    def forward(self, ids, positions):
        table, mask = self.table[positions][:, None], self.causal[None, None, positions]
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, positions, table[..., 0], table[..., 1], mask)
        return self.output(plain_norm(x, self.last))


def logits(model, decode=None, prefill=None, batch=2):
    """Of a five-token prompt and three steps."""
    ids = torch.randint(VOCAB, (batch, 8), generator=torch.Generator().manual_seed(1))
    decode, prefill = (model if each is None else each for each in (decode, prefill))
    out = [prefill(ids[:, :5], torch.arange(5))]
    for i in range(5, 8):
        out.append(decode(ids[:, i, None].clone(), torch.tensor([i])))
    return torch.cat(out, 1)

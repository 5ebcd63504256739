"""Writes small quantised checkpoints as their tools lay them out, with none of the package's code.

`write(model, folder, WRITERS[name])` returns the float model that the codes stand for.
"""

import copy
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Writer(NamedTuple):
    scheme: dict  # quantization_config, or the headings of msModelSlim's description
    encode: Callable  # (name, matrix) -> its tensors by their last name, and what they stand for
    label: str | None = None  # msModelSlim's
    rename: Callable = str


def _tiles(matrix, block):
    """[row blocks, rows, column blocks, columns], padded with zeros."""
    rows, columns = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
    padded = F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def _untiled(tiles, matrix):
    return tiles.flatten(2).flatten(0, 1)[: len(matrix), : matrix.shape[1]]


def _minifloats(matrix, block, dtype, powers=False, bits=8):
    """The codes, a scale for each block, and their product."""
    tiles = _tiles(matrix, block)
    scale = tiles.abs().amax((1, 3), keepdim=True) / (448 if bits == 8 else 6)
    scale = (scale.log2().ceil().exp2() if powers else scale).to(dtype)
    if bits == 8:
        codes = (tiles / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
        levels = codes.float()
    else:
        codes = ((tiles / scale.float())[..., None] - E2M1).abs().argmin(-1)
        levels = E2M1[codes]
    return _untiled(codes, matrix), scale[:, 0, :, 0], _untiled(levels * scale.float(), matrix)


def _integers(matrix, bits, group, symmetric, dtype):
    """Unsigned codes, a scale and a zero for each group, and what they stand for."""
    tiles, top = _tiles(matrix, (1, group)), 2**bits - 1
    low, high = tiles.amin(3, keepdim=True).clamp(max=0), tiles.amax(3, keepdim=True).clamp(min=0)
    scale = ((2 * high.maximum(-low) if symmetric else high - low) / top).to(dtype)
    zero = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scale).round()
    zero = zero.clamp(0, top)
    codes = ((tiles / scale).round() + zero).clamp(0, top)
    exact = _untiled((codes - zero) * scale.float(), matrix)
    return _untiled(codes, matrix).long(), scale[:, 0, :, 0], zero[:, 0, :, 0].long(), exact


def _words(codes, bits, places=None):
    """Each row's neighbouring codes in an int32, from the lowest bits up."""
    count = 32 // bits
    codes = F.pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return sum(
        codes[..., place] << bits * i for i, place in enumerate(places or range(count))
    ).int()


def _in_act_order(name, matrix, bits, group, symmetric, dtype):
    """With each input's group. Projections of the same input have the same order."""
    seed = sum(re.sub("(gate|up|q|k|v)_proj", "", name).encode())
    order = torch.randperm(matrix.shape[1], generator=torch.Generator().manual_seed(seed))
    codes, scale, zero, exact = _integers(matrix[:, order], bits, group, symmetric, dtype)
    back = order.argsort()
    return codes[:, back], scale, zero, exact[:, back], (back // group).int()


def fp8(ue8m0=False, block=(128, 128)):
    def encode(name, matrix):
        codes, scale, exact = _minifloats(matrix, block, torch.float32, ue8m0)
        return {"weight": codes, "weight_scale_inv": scale}, exact

    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    scheme |= {"weight_block_size": list(block)} | ({"scale_fmt": "ue8m0"} if ue8m0 else {})
    return Writer(scheme, encode)


_DEEPSEEK_NAMES = {
    "model.embed_tokens": "embed",
    "model.": "",
    "lm_head": "head",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.scorer": "indexer",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "self_attn": "attn",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    **{f"{x}_proj": f"w{x}" for x in ("q_a", "q_b", "kv", "o_a", "o_b")},
    **{f"{x}_proj": f"w{n}" for n, x in enumerate(("gate", "down", "up"), 1)},
}


def deepseek_name(name):
    for ours, theirs in _DEEPSEEK_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def deepseek_v4():
    def encode(name, matrix):
        if ".compressor." in name and not name.endswith("q_b_proj"):
            return {"weight": matrix}, matrix
        if ".experts." in name:
            codes, scale, exact = _minifloats(matrix, (1, 32), torch.float8_e8m0fnu, True, 4)
            codes = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        else:
            codes, scale, exact = _minifloats(matrix, (128, 128), torch.float8_e8m0fnu, True)
        return {"weight": codes, "scale": scale}, exact

    return Writer(fp8(ue8m0=True).scheme, encode, rename=deepseek_name)


def awq(group=64):
    def encode(name, matrix):
        codes, scale, zero, exact = _integers(matrix, 4, group, False, torch.float16)
        qweight, qzeros = (_words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zero))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, exact

    scheme = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Writer(scheme | {"zero_point": True, "modules_to_not_convert": None}, encode)


def gptq(version="gptq", sym=False, act_order=False, bits=4, group=64):
    def encode(name, matrix):
        how = matrix, bits, group, sym, torch.float16
        in_order = torch.arange(matrix.shape[1]).int() // group
        found = _in_act_order(name, *how) if act_order else (*_integers(*how), in_order)
        codes, scale, zero, exact, g_idx = found
        qzeros = _words((zero.T - int(version == "gptq")) % 2**bits, bits)
        parts = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scale.T}
        return parts | {"g_idx": g_idx, "bias": torch.zeros(len(matrix)).half()}, exact

    scheme = {"quant_method": "gptq", "bits": bits, "group_size": group, "damp_percent": 0.01}
    return Writer(
        scheme | {"checkpoint_format": version, "sym": sym, "desc_act": act_order}, encode
    )


def _compressed(form, weights, inputs, encode):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    scheme = {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head"]}
    return Writer(scheme | {"config_groups": {"group_0": group}}, encode)


def compressed_fp8(strategy):
    block = {"tensor": (None, None), "channel": (1, None), "block": (128, 128)}[strategy]

    def encode(name, matrix):
        codes, scale, exact = _minifloats(matrix, block, torch.bfloat16)
        if strategy == "tensor":
            return {"weight": codes, "weight_scale": scale[0], "input_scale": torch.ones(1)}, exact
        return {"weight": codes, "weight_scale": scale}, exact

    weights = {"type": "float", "num_bits": 8, "strategy": strategy}
    weights["block_structure"] = list(block) if strategy == "block" else None
    return _compressed("float-quantized", weights, {"type": "float", "num_bits": 8}, encode)


def compressed_int(bits, group=None, symmetric=True, packed=True, act_order=False, inputs=None):
    def encode(name, matrix):
        how, middle = (matrix, bits, group, symmetric, torch.bfloat16), 2 ** (bits - 1)
        codes, scale, zero, exact, *g_idx = (
            _in_act_order(name, *how) if act_order else _integers(*how)
        )
        if packed:
            parts = {
                "weight_packed": _words(codes, bits),
                "weight_shape": torch.tensor(codes.shape),
            }
            zero = _words(zero.T, bits).T
        else:
            parts, zero = (
                {"weight": (codes - middle).to(torch.int8)},
                (zero - middle).to(torch.int8),
            )
        parts |= {"weight_scale": scale} | ({"weight_g_idx": g_idx[0]} if act_order else {})
        return parts | ({} if symmetric else {"weight_zero_point": zero}), exact

    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "group_size": group}
    weights |= {"strategy": "group" if group else "channel", "actorder": act_order and "group"}
    return _compressed("pack-quantized" if packed else "int-quantized", weights, inputs, encode)


def modelslim(label, group=None, version="1.0.0"):
    def encode(name, matrix):
        offset = torch.zeros(len(matrix), 1)
        if label == "WFP8AFP8_DYNAMIC":
            codes, scale, exact = _minifloats(matrix, (1, None), torch.float32)
            parts = {"weight": codes, "weight_scale": scale, "weight_offset": offset}
        elif label == "W8A8_MXFP8":
            codes, scale, exact = _minifloats(matrix, (1, 32), torch.float32, True)
            parts = {"weight": codes, "weight_scale": (scale.log2().round() + 127).to(torch.uint8)}
        elif label == "W8A16":
            codes, scale, zero, exact = _integers(matrix, 8, group, False, torch.float32)
            parts = {"weight": (codes - 128).to(torch.int8), "weight_scale": scale}
            parts["weight_offset"] = zero - 128.0
        else:
            codes, scale, _, exact = _integers(matrix, 4, group, True, torch.float32)
            codes = (codes - 8).to(torch.int8)
            parts = {"weight": codes, "weight_scale": scale, "weight_offset": offset}
            if version:
                parts |= {"weight": codes[::2] & 15 | codes[1::2] << 4, "scale_bias": offset + 1}
            if group:
                first = 2.0 ** -torch.randint(4, offset.shape)
                parts |= {"weight_scale": first, "weight_scale_second": scale / first}
                parts["weight_offset_second"] = torch.zeros_like(scale)
        if name.endswith(("k_proj", "v_proj")):
            parts |= {"kv_cache_scale": offset[:, 0] + 2, "kv_cache_offset": offset[:, 0] + 3}
        return parts, exact

    headings = {"model_quant_type": label, "group_size": group or 0, "kv_cache_type": "C8"}
    return Writer(headings | ({"version": version} if version else {}), encode, label)


WRITERS = {
    "fp8": fp8(),
    "fp8_ue8m0": fp8(ue8m0=True),
    "deepseek_v4": deepseek_v4(),
    "awq": awq(),
    "gptq": gptq(),
    "gptq_symmetric": gptq(sym=True),
    "gptq_act_order": gptq(act_order=True),
    "gptq_v2": gptq("gptq_v2"),
    "gptq_8": gptq(bits=8, act_order=True),
    **{f"compressed_fp8_{x}": compressed_fp8(x) for x in ("tensor", "channel", "block")},
    "compressed_w8a16": compressed_int(8),
    "compressed_w8a16_asymmetric": compressed_int(8, 32, False),
    "compressed_w8a16_unpacked": compressed_int(8, symmetric=False, packed=False),
    "compressed_w4a16": compressed_int(4, 32),
    "compressed_w4a16_asymmetric": compressed_int(4, 64, False),
    "compressed_w4a16_act_order": compressed_int(4, 32, act_order=True),
    "compressed_w4a8": compressed_int(4, 64, packed=False, inputs={"num_bits": 8}),
    "modelslim_w8a16": modelslim("W8A16"),
    "modelslim_w8a16_groups": modelslim("W8A16", 32),
    "modelslim_w4a8": modelslim("W4A8_DYNAMIC"),
    "modelslim_w4a8_groups": modelslim("W4A8_DYNAMIC", 32),
    "modelslim_w4a8_unpacked": modelslim("W4A8_DYNAMIC", 32, version=None),
    "modelslim_fp8": modelslim("WFP8AFP8_DYNAMIC"),
    "modelslim_mxfp8": modelslim("W8A8_MXFP8"),
}


def apart(model):
    """Views of a model's tensors, with each expert's projections under their own names."""
    state = {}
    for name, tensor in model.state_dict().items():
        owner, _, last = name.rpartition(".")
        if not owner.endswith(".experts"):
            state[name] = tensor
            continue
        parts = last.removesuffix("_proj").split("_")
        for expert, rows in enumerate(tensor):
            for part, matrix in zip(parts, rows.chunk(len(parts)), strict=True):
                state[f"{owner}.{expert}.{part}_proj.weight"] = matrix
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    return state


def save(state, folder, stem="model", shards=1):
    """A projection's tensors fall into different shards."""
    files = [f"{stem}-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else [f"{stem}.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(state)}
    for file in files:
        own = {n: state[n].contiguous().clone() for n in state if places[n] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


@torch.no_grad()
def write(model, folder, writer, shards=1, skip="^$", config=None):
    """Projections that `skip` matches stay floats. `config` replaces the model's own JSON."""
    oracle, floats, state, labels = copy.deepcopy(model).float(), apart(model), {}, {}
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensor in apart(oracle).items():
        owner, _, last = name.rpartition(".")
        is_projection = re.search(r"(?<!weights)_proj\w*$|\.wk$|\.wq_b$", owner)
        if last != "weight" or not is_projection or re.search(skip, owner):
            state[name], labels[name] = floats[name], "FLOAT"
            continue
        parts, exact = writer.encode(owner, tensor)
        tensor.copy_(exact)
        for part, stored in parts.items():
            state[f"{owner}.{part}"] = floats[name] if stored is tensor else stored
            labels[f"{owner}.{part}"] = "C8" if part.startswith("kv_cache") else writer.label
    config = config or json.loads(model.config.to_json_string()) | {"dtype": str(model.dtype)[6:]}
    if writer.label:
        description = writer.scheme | {writer.rename(name): x for name, x in labels.items()}
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    else:
        config = {"quantization_config": writer.scheme} | config
    (folder / "config.json").write_text(json.dumps(config))
    stem = "quant_model_weights" if writer.label else "model"
    save({writer.rename(name): tensor for name, tensor in state.items()}, folder, stem, shards)
    return oracle


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(path, change):
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(state)
    save_file(state, path, {"format": "pt"})

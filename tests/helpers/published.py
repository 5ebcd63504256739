"""Miniatures of published checkpoints: their config.json's structure, and their tensors' names."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import checkpoints
from tests.helpers.models import VOCAB

IMAGE, VIDEO, _START, _END = range(VOCAB - 4, VOCAB)
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "attention_bias": False,
    "initializer_range": 0.08,
    "eos_token_id": None,
    "dtype": "bfloat16",
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}


def _qwen(architecture, model_type, deepstack, text):
    tower = {
        "model_type": model_type,
        "deepstack_visual_indexes": deepstack,
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "num_position_embeddings": 16,
        "out_hidden_size": 128,
        "initializer_range": 0.2,
        "patch_size": 2,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    text = _TEXT | {"model_type": f"{model_type}_text", "num_key_value_heads": 2} | text
    return {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        "vision_config": tower,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": _START,
        "vision_end_token_id": _END,
        "tie_word_embeddings": False,
    }


_QWEN3_VL = {"num_hidden_layers": 3, "head_dim": 128, "rope_theta": 5000000}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "full_attention_interval": 4,
    "attn_output_gate": True,
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
    },
}
_LATENT = _EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 1e-5,
    "pad_token_id": 0,
}


def _remote(module, config, model):
    return {
        "AutoConfig": f"configuration_{module}.{config}",
        "AutoModel": f"modeling_{module}.{model}",
        "AutoModelForCausalLM": f"modeling_{module}.{model}",
    }


_KIMI = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "auto_map": _remote("kimi_k25", "KimiK25Config", "KimiK25ForConditionalGeneration"),
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "image_token_id": IMAGE,
    "projection_hidden_size": 32,
    "text_config": _TEXT
    | _LATENT
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "auto_map": _remote("deepseek", "DeepseekV3Config", "DeepseekV3ForCausalLM"),
        "model_type": "kimi_k2",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "routed_scaling_factor": 2.827,
        "max_position_embeddings": 262144,
        "rope_theta": 50000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 64.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
        "max_length": 20,
        "top_k": 50,
    },
    "vision_config": {
        "_attn_implementation": "flash_attention_2",
        "merge_kernel_size": [2, 2],
        "patch_size": 2,
        "pos_emb_height": 4,
        "pos_emb_width": 4,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "initializer_range": 0.2,
    },
}
_GLM = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 5,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense"] + ["sparse"] * 4,
    "indexer_types": ["full", "full", "shared", "shared", "full"],
    "indexer_rope_interleave": True,
    "rope_interleave": True,
    "index_topk": 8,
    "index_topk_freq": 3,
    "index_skip_topk_offset": 2,
    "index_topk_pattern": None,
    "index_n_heads": 32,
    "index_head_dim": 64,
    "head_dim": 96,
    "qk_head_dim": 128,
    "qk_nope_head_dim": 96,
    "v_head_dim": 128,
    "moe_router_dtype": "float32",
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 2.5,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
}
_SHARED = {"num_experts": 8, "shared_expert_intermediate_size": 64}
CONFIGS = {
    "qwen3_5": _qwen("Qwen3_5", "qwen3_5", [], _QWEN3_5),
    "qwen3_5_moe": _qwen("Qwen3_5Moe", "qwen3_5_moe", [], _QWEN3_5 | _EXPERTS | _SHARED),
    "qwen3_vl": _qwen("Qwen3VL", "qwen3_vl", [0, 1], _QWEN3_VL),
    "qwen3_vl_moe": _qwen(
        "Qwen3VLMoe", "qwen3_vl_moe", [0, 1], _QWEN3_VL | _EXPERTS | {"num_experts": 8}
    ),
    "kimi_k25": _KIMI,
    "glm_moe_dsa": _TEXT | _LATENT | _GLM,
}
TOWERS = [name for name, config in CONFIGS.items() if "vision_config" in config]


def _auto_class(name):
    has_tower = name in TOWERS
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_tower else 'CausalLM'}")


def load(name, folder, dtype=torch.float32):
    """With transformers alone."""
    return _auto_class(name).from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")


@torch.no_grad()
def tiny(name, dtype=torch.float32, attention="sdpa", **text):
    """What transformers starts at 0 or 1 is random too, and a recurrent state decays slowly."""
    torch.manual_seed(0)
    fields = copy.deepcopy(CONFIGS[name])
    fields.get("text_config", fields).update(text)
    config = transformers.AutoConfig.for_model(**fields)
    model = _auto_class(name).from_config(config, dtype=dtype, attn_implementation=attention)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.copy_(torch.empty(tensor.shape).uniform_(0.01, 0.1).log())
        elif tensor.dim() == 1 or "conv1d" in key:
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


def write(name, folder, writer=None, only=r"language_model|^model\.layers"):
    """In bf16. Returns the fp32 model that it stands for, with `writer`'s codes where `only` is."""
    tiny(name, torch.bfloat16).save_pretrained(folder)
    config, state = copy.deepcopy(CONFIGS[name]), load_file(folder / "model.safetensors")
    for key in [key for key in state if key.endswith("experts.down_proj")]:
        first = key.replace("down", "gate_up")
        if writer is not None:  # quantisers store each expert apart
            stacks = zip(*state.pop(first).chunk(2, 1), state.pop(key), strict=True)
            for expert, matrices in enumerate(stacks):
                for part, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                    state[key.replace("down_proj", f"{expert}.{part}_proj.weight")] = matrix
        elif name == "qwen3_vl_moe":  # its stacks are [experts, inputs, outputs]
            state[first], state[key] = state[first].mT, state[key].mT
    # transformers' way back to Kimi's names also renames the decoder's layers.
    state = {k.replace("model.model.blocks", "model.model.layers"): x for k, x in state.items()}
    oracle = tiny(name, torch.bfloat16).float()
    floats = checkpoints.apart(oracle)
    for key in [*state] if writer else ():
        owner = key.removesuffix(".weight")
        if re.search(only, key) and re.search(
            r"(?<!weights)_proj(?!_[ab]$)\w*$|\.wk$|\.wq_b$", owner
        ):
            parts, exact = writer.encode(owner, state.pop(key).float())
            state |= {f"{owner}.{part}": tensor for part, tensor in parts.items()}
            floats[key.replace("language_model.model", "model.language_model")].copy_(exact)
    if writer is not None:
        holder = config["text_config"] if name == "kimi_k25" else config
        holder["quantization_config"] = writer.scheme
    (folder / "config.json").write_text(json.dumps(config))
    checkpoints.save(state, folder)
    return oracle


def prompts(model, *rows):
    """A left-padded batch. In a row, a number is so many words, and a pair an image's patches."""
    generator, config = torch.Generator().manual_seed(0), model.config
    lines, grids = [], []
    for row in rows:
        line = []
        for part in row:
            if isinstance(part, int):
                line += torch.randint(2, IMAGE, (part,), generator=generator).tolist()
            else:
                line += [_START, *[IMAGE] * (part[0] * part[1] // 4), _END]
                grids.append([1, *part])
        lines.append(line)
    width = max(map(len, lines))
    ids = torch.tensor([[0] * (width - len(line)) + line for line in lines])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if grids:
        is_kimi, grid = config.model_type == "kimi_k25", torch.tensor(grids)
        shape = int(grid.prod(1).sum()), *((3, 2, 2) if is_kimi else (3 * 2 * 2 * 2,))
        inputs |= {"pixel_values": torch.randn(shape, generator=generator), "image_grid_thw": grid}
        inputs |= {} if is_kimi else {"mm_token_type_ids": (ids == IMAGE).int()}
    return inputs

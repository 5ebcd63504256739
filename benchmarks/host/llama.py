"""llama.cpp, through llama-cpp-python's C interface, on a model of the same shape."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch
from torch import Tensor

from .pytorch import few_rows
from .timing import Contender

_CHUNK = 512


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """With the experts' stacks as llama.cpp's converter makes them."""
    for name, weight in model.named_parameters():
        if name.endswith(".experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield f"{name.removesuffix('gate_up_proj')}{part}_proj.weight", half
        else:
            yield name.removesuffix(".weight") + ".weight", weight


def _write(model: Any, path: Path, kind: Any) -> None:
    config, has_experts = model.config, hasattr(model.config, "num_experts")
    architecture = gguf.MODEL_ARCH.QWEN3MOE if has_experts else gguf.MODEL_ARCH.QWEN3
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if has_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in _weights(model):
        target = names.get_name(name, try_suffixes=(".weight",))
        if weight.dim() == 1 or name.endswith(".gate.weight"):
            writer.add_tensor(target, weight.detach().float().numpy())
        elif kind == gguf.GGMLQuantizationType.BF16:
            writer.add_tensor(target, weight.detach().view(torch.uint8).numpy(), raw_dtype=kind)
        else:
            some, index = few_rows(weight)
            blocks = gguf.quantize(some.float().numpy(), kind)
            writer.add_tensor(target, blocks[index.numpy()], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(model: Any, folder: Path, kind: str = "BF16") -> Any:
    path = folder / f"{model.config.model_type}-{kind}.gguf"
    _write(model, path, gguf.GGMLQuantizationType[kind])
    llama_cpp.llama_log_set(_silence, None)
    llama_cpp.llama_backend_init()
    loaded = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    if not loaded:
        raise RuntimeError("llama.cpp did not load the model")
    return loaded


def stepper(
    loaded: Any, batch: int, context: int, new: int, has_experts: bool, flash: bool
) -> Contender:
    """The last `new` tokens of `context` in each sequence.

    With experts the sequences differ, so as to choose different ones, and every token has logits,
    since llama.cpp would otherwise skip most of the last layer.
    """
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_seq_max = batch * max(context, 256), batch
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.flash_attn_type = int(flash)
    session = llama_cpp.llama_init_from_model(loaded, options)
    tokens = llama_cpp.llama_batch_init(max(_CHUNK, batch * new), 0, 1)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(loaded))
    ids = torch.randint(vocabulary, (batch, context)).tolist()

    def places(first: int, last: int) -> list[tuple[int, int]]:
        return [(sequence, at) for sequence in range(batch) for at in range(first, last)]

    def fill(some: list[tuple[int, int]], logits_from: int) -> None:
        tokens.n_tokens = len(some)
        for i, (sequence, at) in enumerate(some):
            tokens.token[i], tokens.pos[i] = ids[sequence][at], at
            tokens.n_seq_id[i], tokens.seq_id[i][0] = 1, sequence
            tokens.logits[i] = at >= logits_from

    def decode() -> None:
        if status := llama_cpp.llama_decode(session, tokens):
            raise RuntimeError(f"llama_decode returned {status}")

    past = places(0, context - new)[: None if has_experts else context - new]
    for start in range(0, len(past), _CHUNK):
        fill(past[start : start + _CHUNK], context)
        decode()
    memory = llama_cpp.llama_get_memory(session)
    for sequence in () if has_experts else range(1, batch):
        llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
    fill(places(context - new, context), 0 if has_experts else context - 1)
    return Contender(decode, lambda: llama_cpp.llama_memory_seq_rm(memory, -1, context - new, -1))

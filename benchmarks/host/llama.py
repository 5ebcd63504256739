"""llama.cpp, through llama-cpp-python's C interface, on the same weights."""

from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch

from .timing import Contender

_CHUNK = 512


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass


def _write(model: Any, path: Path, int8: bool) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "qwen3")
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
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        target = names.get_name(name, try_suffixes=(".weight",))
        if weight.dim() == 1:
            writer.add_tensor(target, weight.detach().float().numpy())
        elif int8:
            blocks = gguf.quantize(weight.detach().float().numpy(), gguf.GGMLQuantizationType.Q8_0)
            writer.add_tensor(target, blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        else:
            raw = weight.detach().view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(model: Any, folder: Path, int8: bool = False) -> Any:
    path = folder / ("q8_0.gguf" if int8 else "bf16.gguf")
    _write(model, path, int8)
    llama_cpp.llama_log_set(_silence, None)
    llama_cpp.llama_backend_init()
    loaded = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    if not loaded:
        raise RuntimeError("llama.cpp did not load the model")
    return loaded


def decoder(loaded: Any, batch: int, context: int, flash: bool) -> Contender:
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_seq_max = batch * max(context, 256), batch
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.flash_attn_type = int(flash)
    session = llama_cpp.llama_init_from_model(loaded, options)
    tokens = llama_cpp.llama_batch_init(max(_CHUNK, batch), 0, 1)

    def fill(places: list[tuple[int, int]], logits: bool) -> None:
        tokens.n_tokens = len(places)
        for i, (sequence, position) in enumerate(places):
            tokens.token[i], tokens.pos[i], tokens.logits[i] = 1 + position, position, logits
            tokens.n_seq_id[i], tokens.seq_id[i][0] = 1, sequence

    def decode() -> None:
        if status := llama_cpp.llama_decode(session, tokens):
            raise RuntimeError(f"llama_decode returned {status}")

    past = [(sequence, position) for sequence in range(batch) for position in range(context - 1)]
    for start in range(0, len(past), _CHUNK):
        fill(past[start : start + _CHUNK], logits=False)
        decode()
    fill([(sequence, context - 1) for sequence in range(batch)], logits=True)
    memory = llama_cpp.llama_get_memory(session)
    return Contender(decode, lambda: llama_cpp.llama_memory_seq_rm(memory, -1, context - 1, -1))

"""ONNX Runtime in four bits, on a Qwen3 graph of its own fused operators."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from .timing import Contender

_POSITIONS = 1024
_FUSED = "com.microsoft"
_INT8_ACTIVATIONS = 4  # its fastest `accuracy_level`


class _Graph:
    """Of a model in `int4`, whose codes are laid out as MatMulNBits wants them."""

    def __init__(self, model: Any) -> None:
        self.config = model.config
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def name(self, value: str | Tensor) -> str:
        if isinstance(value, str):
            return value
        array = (value.float() if value.is_floating_point() else value).numpy()
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def op(self, kind: str, *inputs: str | Tensor, more: tuple[str, ...] = (), **how: Any) -> str:
        out = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, [*map(self.name, inputs)], [out, *more], **how))
        return out

    def project(self, x: str, linear: Any) -> str:
        (outputs, groups), inputs = linear.weight_scale.shape, linear.in_features
        codes, scales = linear.weight.view(outputs, groups, -1), linear.weight_scale.flatten()
        how = {"K": inputs, "N": outputs, "bits": 4, "block_size": inputs // groups}
        how |= {"accuracy_level": _INT8_ACTIVATIONS, "domain": _FUSED}
        return self.op("MatMulNBits", x, codes, scales, **how)

    def norm(self, x: str, norm: Any) -> str:
        epsilon = self.config.rms_norm_eps
        return self.op("SimplifiedLayerNormalization", x, norm.weight, epsilon=epsilon)

    def norm_heads(self, x: str, norm: Any, heads: int) -> str:
        width = self.config.head_dim
        x = self.norm(self.op("Reshape", x, torch.tensor([0, -1, width])), norm)
        return self.op("Reshape", x, torch.tensor([0, -1, heads * width]))

    def layer(self, hidden: str, layer: Any, index: int, tables: list[str]) -> str:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        own, mlp, x = layer.self_attn, layer.mlp, self.norm(hidden, layer.input_layernorm)
        x = self.op(
            "GroupQueryAttention",
            self.norm_heads(self.project(x, own.q_proj), own.q_norm, heads),
            self.norm_heads(self.project(x, own.k_proj), own.k_norm, kv_heads),
            self.project(x, own.v_proj),
            *(f"past{2 * index}", f"past{2 * index + 1}", "last", "length", *tables),
            more=(f"present{2 * index}", f"present{2 * index + 1}"),
            domain=_FUSED,
            num_heads=heads,
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        hidden = self.op("Add", hidden, self.project(x, own.o_proj))
        x = self.norm(hidden, layer.post_attention_layernorm)
        gate = self.project(x, mlp.gate_proj)
        x = self.op(
            "Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), self.project(x, mlp.up_proj)
        )
        return self.op("Add", hidden, self.project(x, mlp.down_proj))


def load(model: Any) -> Any:
    """It takes embeddings, and gives the logits of each sequence's last token."""
    graph, hidden = _Graph(model), "embeddings"
    angles = torch.arange(_POSITIONS)[:, None] * model.model.rotary_emb.inv_freq.float()
    tables = [graph.name(angles.cos()), graph.name(angles.sin())]
    for index, layer in enumerate(model.model.layers):
        hidden = graph.layer(hidden, layer, index, tables)
    last = graph.op("Gather", hidden, torch.tensor([-1]), axis=1)
    logits = graph.project(graph.norm(last, model.model.norm), model.lm_head)

    def values(kind: int, *names: str) -> list[Any]:
        return [helper.make_tensor_value_info(name, kind, None) for name in names]

    floats, caches = onnx.TensorProto.FLOAT, range(2 * len(model.model.layers))
    inputs = values(floats, "embeddings", *(f"past{i}" for i in caches))
    inputs += values(onnx.TensorProto.INT32, "last", "length")
    outputs = values(floats, logits, *(f"present{i}" for i in caches))
    whole = helper.make_model(
        helper.make_graph(graph.nodes, "qwen3", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_FUSED, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads spin on, through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(whole.SerializeToString(), options)


def stepper(session: Any, model: Any, batch: int, context: int, tokens: int = 1) -> Contender:
    """The last `tokens` of `context`, on a cache that it writes in place."""
    config, binding = model.config, session.io_binding()
    embeddings = model.model.embed_tokens(torch.arange(batch * tokens).view(batch, tokens))
    given = {
        "embeddings": embeddings.float().numpy(),
        "last": np.full(batch, context - 1, np.int32),
        "length": np.array(context, np.int32),
    }
    binding.bind_output(session.get_outputs()[0].name)
    past = torch.randn(batch, config.num_key_value_heads, context, config.head_dim).numpy()
    given |= {f"past{i}": past.copy() for i in range(2 * config.num_hidden_layers)}
    held = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in given.items()}
    for name, value in held.items():
        binding.bind_ortvalue_input(name, value)
        if name.startswith("past"):
            binding.bind_ortvalue_output(name.replace("past", "present"), value)

    def run(kept: object = held) -> Tensor:
        session.run_with_iobinding(binding)
        return torch.from_numpy(binding.get_outputs()[0].numpy())

    return Contender(run)

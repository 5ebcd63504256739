"""The contenders that run a transformers model, and the plain read that bounds them."""

import copy
import ctypes
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_pypto
from torch_pypto._runtime.choice import preferred
from torch_pypto._runtime.dispatch import OPS
from torch_pypto._runtime.events import record

from .timing import Contender

QWEN3_06B = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def random_model() -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**QWEN3_06B)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def wide_model(shape: dict[str, Any]) -> Any:
    """Weights repeat after a prime number of elements, since drawing billions takes minutes."""
    from transformers.initialization import no_init_weights  # which transformers 4 has elsewhere

    config = transformers.AutoConfig.for_model(**{"vocab_size": 16} | shape)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()
    for name, weight in model.named_parameters():
        for part in weight.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
        weight += "norm" in name
    return model.eval()


def few_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows of a matrix or stack, and which of them stands for each of its own.

    Rounding billions of weights takes minutes, and no product's speed depends on their values.
    """
    some = matrix.detach().flatten(0, -2)[:1021]
    return some, torch.arange(matrix.shape[:-1].numel()).view(matrix.shape[:-1]) % len(some)


def twin(model: Any) -> Any:
    """Another model on the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def with_lora(model: Any) -> Any:
    """A twin with PEFT's defaults, which keep the adapter in fp32."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(twin(model), config).eval().get_base_model()


def cache_shape(model: Any, batch: int, context: int) -> tuple[int, ...]:
    return batch, model.config.num_key_value_heads, context, model.config.head_dim


def reader(tensors: list[Tensor], folder: Path) -> Contender:
    library = folder / "read.so"
    if not library.exists():
        source = Path(__file__).with_name("read.c")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
    read_all, count = ctypes.CDLL(str(library)).read_all, len(tensors)
    starts = (ctypes.c_void_p * count)(*(tensor.data_ptr() for tensor in tensors))
    sizes = (ctypes.c_int64 * count)(*(tensor.nbytes for tensor in tensors))
    return Contender(lambda: read_all(starts, sizes, len(tensors), torch.get_num_threads()))


def assert_fused(run: Callable[[], object], launch: tuple[str, str], layers: int) -> None:
    with record() as seen:
        run()
    assert seen.launches.count(launch) >= layers, seen.launches


def decoder(
    name: str, model: Any, batch: int, context: int, mode: str | None = None, executor: str = "auto"
) -> Contender:
    """One decode step with its LM head, after `context - 1` cached tokens."""
    forward = model
    if name == "patch":
        forward, cache = (
            torch_pypto.patch(twin(model), executor, mode=mode),
            torch_pypto.PagedCache(),
        )
    else:
        cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    if name in ("backend", "inductor"):
        forward = torch.compile(
            model, backend="pypto" if name == "backend" else name, mode=mode, dynamic=False
        )
    past = torch.randn(cache_shape(model, batch, context - 1)).to(model.device, model.dtype)
    for layer in range(model.config.num_hidden_layers):
        cache.update(past, past, layer)
    ids = 1 + torch.arange(batch, device=model.device)[:, None]
    step = Contender(lambda: forward(input_ids=ids, cache=cache), lambda: cache.crop(-1))
    if name in ("backend", "patch"):
        op = "output_moe" if hasattr(model.config, "num_experts") else "decode_layer"
        launch = op, preferred(executor, model.device)
        assert_fused(step.seconds, launch, model.config.num_hidden_layers)
    return step


def prepared(name: str, model: Any) -> Any:
    """As a user would have it, with the default cache."""
    model = twin(model)
    if name == "backend":
        model.compile(backend="pypto", options={"strict": True})
    if name == "dynamo":  # what torch.compile costs under any backend
        model.compile(backend="eager")
    return torch_pypto.patch(model, strict=True) if name == "patch" else model


def prefiller(name: str, model: Any, tokens: int) -> Contender:
    model, ids = prepared(name, model), torch.randint(model.config.vocab_size, (1, tokens))

    def run() -> None:
        model(
            input_ids=ids,
            cache=torch_pypto.PagedCache() if name == "patch" else None,
            logits_to_keep=1,
        )

    return Contender(run)


def generator(name: str, model: Any, tokens: int) -> Contender:
    model, ids = prepared(name, model), torch.randint(1000, (1, 16))
    options = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None}

    def run() -> None:
        out = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert out.shape[1] == ids.shape[1] + tokens

    def forget_plans() -> None:
        """Each length of a growing cache is planned for, and users seldom repeat one."""
        for op in OPS.values():
            op.plans.clear()

    return Contender(run, forget_plans)

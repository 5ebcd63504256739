"""LoRA adapters on the projections of a call, and on a model."""

from itertools import cycle

import torch

from torch_pypto._ops.operands import Operands
from torch_pypto._ops.weights import Adapter


def adapted(contract, call, ranks=(16, 8, 5, 40), dtypes=(torch.float32,), only=None):
    """Ranks, dtypes and scales go round the projections. A dtype of None is the model's.

    Each adapter moves its projection's results by about half of their size.
    """
    generator, weights = torch.Generator().manual_seed(0), call.weights()
    names = [name for name in only or contract.adaptable if name in weights]
    for name, rank, dtype, scale in zip(names, cycle(ranks), cycle(dtypes), cycle((2.0, -0.75))):
        outputs, inputs = len(weights[name].values), weights[name].inputs
        a = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
        b = torch.randn(outputs, rank, generator=generator) * rank**-0.5 / (2 * scale)
        adapter = Adapter(a.to(dtype or call.dtype()), b.to(dtype or call.dtype()), scale)
        call |= Operands.of(adapter.arguments(name).items())
    return call


class Adapted:
    """A sample whose calls have adapters."""

    def __init__(self, sample, **options):
        self.sample, self.options = sample, options

    def operands(self, contract):
        return adapted(contract, self.sample.operands(contract), **self.options)


def with_lora(model, name="default", seed=1, **options):
    """As PEFT leaves it for inference. Ranks and scalings differ between projections."""
    import peft

    options = {
        "target_modules": "all-linear",
        "r": 8,
        "lora_alpha": 12,
        "rank_pattern": {"k_proj": 3, "down_proj": 20},
        "alpha_pattern": {"v_proj": 5},
        "lora_dropout": 0.1,
        "init_lora_weights": False,
    } | options
    torch.manual_seed(seed)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, peft.LoraConfig(**options))
        return model.eval()
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", **options), name
    ).eval()


def linear_layers(model):
    """`all-linear` also takes in experts and routers, and V4's grouped projection."""
    layers = [n for n, module in model.named_modules() if type(module) is torch.nn.Linear]
    return [name for name in layers if name != "lm_head"]

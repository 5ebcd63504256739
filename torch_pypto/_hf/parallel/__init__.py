"""What transformers' tensor and expert parallelism leave on a model's modules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime.errors import DeclinedError, Reason
from .wrappers import COLUMNS as COLUMNS
from .wrappers import EXPERTS as EXPERTS
from .wrappers import GATHERED as GATHERED
from .wrappers import LATENT as LATENT
from .wrappers import ROWS as ROWS
from .wrappers import is_for_training as is_for_training
from .wrappers import style_of as style_of

SHARDING_STYLES = (COLUMNS, ROWS, GATHERED)


def is_split(tensor: Tensor | None) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_gathered(head: Any, forward: Any) -> bool:
    """Whether each rank has an equal share of an LM head's rows, and gets all the logits."""
    return (
        style_of(head, forward) == GATHERED
        and head.out_features % head.weight.device_mesh.size() == 0
    )


def gather(group: Any, widths: Sequence[int], columns: Tensor) -> Tensor:
    """[rows, n] -> [rows, ranks * n], of parts that lie side by side and are that wide here."""
    shares = [torch.empty_like(columns) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shares, columns, group)
    parts = [share.split(list(widths), 1) for share in shares]
    return torch.cat([own[i] for i in range(len(widths)) for own in parts], 1)


class Split:
    """How one layer is split. Its two blocks are read in turn, each ended by `finish`."""

    def __init__(self) -> None:
        self.group: Any = None
        self._parts: dict[str, bool] = {}

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    def local(self, tensor: Any) -> Tensor:
        if tensor.device_mesh.ndim != 1:
            raise DeclinedError(Reason.MODULE, "a weight is split along several axes of a mesh")
        self.group = self.group or tensor.device_mesh.get_group()
        return tensor.to_local()

    def check_equal_shares(self, name: str, module: Any, rows: int) -> None:
        if style_of(module) is not None and rows * self.size != module.out_features:
            detail = f"{name} has {module.out_features} rows, which {self.size} ranks do not divide"
            raise DeclinedError(Reason.MODULE, detail)

    def expect(self, name: str, is_split: bool) -> None:
        self._parts[name] = is_split

    def finish(self) -> bool:
        """Whether the projections that were read since the last call are split."""
        parts, self._parts = self._parts, {}
        whole = [name for name, is_split in parts.items() if not is_split]
        if whole and len(whole) < len(parts):
            raise DeclinedError(Reason.MODULE, f"{whole[0]} is not split, and its neighbours are")
        return len(whole) < len(parts)


def check_divides(config: Any, split: Any) -> None:
    """Raises unless a DistributedConfig gives every rank equal shares, and whole heads."""
    from transformers.distributed.configuration_utils import DistributedConfig

    config = config.get_text_config()
    split = DistributedConfig.from_dict(split) if isinstance(split, dict) else split
    ranks = 1 if split.tp_plan == {} else split.tp_size
    sizes = {"intermediate_size": ranks, "num_local_experts": split.ep_size}
    given = split.tp_plan if isinstance(split.tp_plan, dict) else {}
    if any(".self_attn." in rule for rule in (*(config.base_model_tp_plan or ()), *given)):
        sizes = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), ranks) | sizes
    for name, ranks in sizes.items():
        if (size := getattr(config, name, None)) and size % ranks:
            raise ValueError(f"{name} is {size}, which does not divide among {ranks} ranks")

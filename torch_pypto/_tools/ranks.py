"""A command under torchrun, where each process holds a shard of the model."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Ranks may finish loading or compiling far apart. One that dies is noticed at once.
_TIMEOUT = timedelta(minutes=30)
# The others may wait for days until the first has a message or a request.
_IDLE_TIMEOUT = timedelta(days=3650)
_idle_group: list[Any] = []


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def joined() -> Iterator[None]:
    """Within it, all ranks draw the same random numbers, and only the first prints."""
    with ExitStack() as stack:
        if count() > 1:
            if (accelerator := torch.accelerator.current_accelerator(True)) is not None:
                torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
            backend = dist.get_default_backend_for_device(accelerator or "cpu")
            dist.init_process_group(backend, timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group)
            _idle_group[:] = [dist.new_group(timeout=_IDLE_TIMEOUT, backend="gloo")]
            stack.callback(_idle_group.clear)
            torch.manual_seed(from_first(torch.seed))
            if not is_first():
                stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        yield


def from_first(make: Callable[[], T]) -> T:
    """What `make` returns on the first rank, on all of them."""
    held: list[Any] = [make() if is_first() else None]
    if count() > 1:
        dist.broadcast_object_list(held, src=0, group=_idle_group[0], device=torch.device("cpu"))
    return held[0]


def distributed_config(config: Any, ranks: int | None = None) -> Any:
    """For so many ranks, or for those that torchrun has started.

    A large mixture needs more ranks than it has KV heads. Then only its experts are split.
    """
    from transformers.distributed.configuration_utils import DistributedConfig

    ranks, text = ranks or count(), config.get_text_config()
    experts = ranks if getattr(text, "base_model_ep_plan", None) else 1
    splits_heads = any(rule.endswith(".k_proj") for rule in text.base_model_tp_plan or ())
    is_whole = experts > 1 and splits_heads and text.num_key_value_heads % ranks
    return DistributedConfig(tp_plan={} if is_whole else "auto", tp_size=ranks, ep_size=experts)

"""Running jobs in transformers' continuous batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.cli.serving.utils import CBGenerateRunner
from transformers.generation.continuous_batching import cb_logits_processors as processors
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

from ..explain import FusedLayers, observe
from .jobs import Job
from .sampling import Row, Sampling, choose

PAGE = 128
# A step with a long prompt's tokens holds up every reply, and transformers keeps a mask of
# so many rows by all the cache's tokens.
_STEP_TOKENS_ON_HOST, _STEP_TOKENS = 256, 1024
_HOST_BYTES, _HOST_TOKENS, _DEVICE_SHARE = 2**31, 2**15, 0.8


class _Sampler(processors.ContinuousBatchingLogitsProcessor):
    """Batches are synchronous, so the scores are those of the requests last prepared."""

    supported_kwargs = {"sampling": Sampling}  # noqa: RUF012
    ignored_kwargs = ()

    def __init__(self) -> None:
        self._rows: list[Row] = []

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        pass

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        self._rows = [
            Row(
                state.logit_processor_kwargs["sampling"],
                state.initial_tokens,
                state.generated_tokens,
            )
            for state in (request.state for request in requests_with_new_token)
        ]
        return torch.empty(0, dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        return choose(scores, self._rows)


class _Scheduler(FIFOScheduler):
    """After an eviction, transformers admits no request until one has finished. It would wait
    for ever if those that were running are all cancelled."""

    def clear_cancelled_requests(self) -> list[Any]:
        cancelled = super().clear_cancelled_requests()
        if cancelled or not self.active_requests:
            self.block_new_requests = False
        return cancelled


def _step_tokens(model: Any, most_requests: int) -> int:
    return max(_STEP_TOKENS_ON_HOST if model.device.type == "cpu" else _STEP_TOKENS, most_requests)


def _manager(model: Any, pages: int, most_requests: int) -> Any:
    config = ContinuousBatchingConfig(
        page_size=PAGE,
        num_blocks=pages,
        max_batch_tokens=_step_tokens(model, most_requests),
        max_requests_per_batch=most_requests,
        auto_switch_to_flash=False,  # it would download a kernel that no fused layer calls
        use_cuda_graph=False,
        use_async_batching=False,
    )
    ends = model.generation_config.eos_token_id
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1 if ends is None else ends)
    return model.init_continuous_batching(greedy, config)


def trial(model: Any) -> tuple[FusedLayers, int] | None:
    """What fuses in a batch, and the bytes that a token caches. None if it cannot be batched."""
    try:
        manager = _manager(model, 1, 1)
        manager.warmup()
        manager.add_request([0], max_new_tokens=1)
        processor = manager.batch_processor
        processor.prepare_next_batch()
        report = observe(lambda: processor._generation_step(model))
    except Exception:  # transformers has no list of the models that it batches, nor one error
        return None
    manager.destroy()
    cache = processor.cache
    return FusedLayers.of(report, model), cache.bytes_per_sector // cache.tokens_per_sector


def default_tokens(model: Any, token_bytes: int, positions: int, most_requests: int) -> int:
    """transformers would take, and write to, most of the host's memory."""
    if model.device.type == "cpu":
        room, wanted = _HOST_BYTES, max(positions, _HOST_TOKENS)
    else:
        free, _ = torch.get_device_module(model.device).mem_get_info(model.device)
        room, wanted = int(_DEVICE_SHARE * free), positions * most_requests
    mask_bytes = _step_tokens(model, most_requests) * model.dtype.itemsize
    return max(min(room // (token_bytes + mask_bytes), wanted) // PAGE, 1) * PAGE


class Batched(CBGenerateRunner):
    def __init__(
        self,
        model: Any,
        send: Callable[..., None],
        cache_tokens: int,
        most_requests: int,
        is_all_fused: bool,
    ) -> None:
        manager = _manager(model, -(-cache_tokens // PAGE), most_requests)
        sampler: Any = _Sampler()
        manager.logit_processor = processors.ContinuousBatchingLogitsProcessorList(
            LogitsProcessorList([sampler])
        )
        manager.logit_processor.tensors_required = 1
        manager.warmup()
        manager.batch_processor.scheduler.__class__ = _Scheduler
        if is_all_fused:  # then no layer reads the mask, which is built anew at each step
            manager.batch_processor.inputs_and_outputs.attention_mask = None
        model._cached_continuous_batching_manager = manager  # where the runner's own call finds it
        super().__init__(model, None, send, None)
        self.thread = manager._generation_thread

    def start(self, request_id: int, job: Job, stream: bool) -> None:
        settings = {"max_new_tokens": job.max_new_tokens, "sampling": job.sampling}
        self.generate(request_id, {"input_ids": job.prompt}, settings, stream)

    def _build_continuous_batching_kwargs(self, generation_kwargs: Any) -> Any:
        return generation_kwargs

    @property
    def failure(self) -> BaseException | None:
        return self.manager.background_thread_status.fatal_error

    def stop(self) -> None:
        """After the step in hand, on every rank."""
        with self.lock:
            self.active_requests.clear()
        status = self.manager.background_thread_status
        status.request_stop(status.HARD_STOP, self.manager.distributed_helper.global_rank)

    def has_stopped(self, seconds: float) -> bool:
        self.thread.join(seconds)
        return not self.thread.is_alive()

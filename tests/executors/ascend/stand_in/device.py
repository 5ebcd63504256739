"""Puts Python functions on the stand-in's streams. They see its memory as host tensors."""

import ctypes

import torch
import torch_npu
from torch.utils._pytree import tree_map_only

runtime = ctypes.CDLL("libascendcl.so")
_queue = ctypes.CDLL("libstand_in.so")
_tasks = []
failures = []  # an exception cannot travel back through the runtime


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _run(index):
    try:
        with torch.no_grad(), torch._C._DisableTorchDispatch():
            _tasks[index]()
    except Exception as error:
        failures.append(error)


runtime.stand_in_set_runner(_run)


def raise_failure():
    if failures:
        first = failures[0]
        failures.clear()
        raise first


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor.clone()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * (span * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def on_host(tree):
    """Only the addresses are kept, so the memory may be reused, as it may on a card."""
    with torch.inference_mode(False):
        return tree_map_only(torch.Tensor, _on_host, tree)


def _add(work):
    _tasks.append(work)
    return ctypes.c_int64(len(_tasks) - 1)


def launch(stream, work):
    """Straight to the runtime, as PyPTO launches."""
    runtime.stand_in_launch(ctypes.c_void_p(stream), _add(work))


def enqueue(device, work, delay_ms=0):
    """Through torch_npu's task queue, as CANN's operators go."""
    with torch.npu.device(device):
        stream = torch_npu._C._npu_getCurrentRawStreamNoWait(device.index)
        _queue.stand_in_enqueue(ctypes.c_void_p(stream), _add(work), delay_ms)


def card_of(stream):
    return runtime.stand_in_card(ctypes.c_void_p(stream))

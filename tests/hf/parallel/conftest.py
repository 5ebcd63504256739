import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120


def _join(rank, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=TIMEOUT), 2, rank)


class Ranks:
    """Two processes on loopback, which run a module's functions on request."""

    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, _join, (n, folder / "store")) for n in (0, 1)]

    def start(self, function, *args):
        return [pool.submit(function, *args) for pool in self.pools]

    def __call__(self, function, *args):
        return [future.result(4 * TIMEOUT) for future in self.start(function, *args)]

    def close(self):
        for pool in self.pools:
            pool.shutdown()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    started = Ranks(tmp_path_factory.mktemp("ranks"))
    yield started
    started.close()

"""Data-parallel training on torch.distributed's default group."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UsageError
from ..kernels import foreach

# The other ranks wait for as long as rank 0 tests.
TIMEOUT = timedelta(hours=24)
_BUCKET_VALUES = 2**24


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) if under_torchrun() else 0


def in_group() -> bool:
    """A torch that was built without torch.distributed has only `is_available`."""
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    """Known before this process joins the others."""
    if in_group():
        return dist.get_rank()
    return int(os.environ["RANK"]) if under_torchrun() else 0


def require_distributed() -> None:
    if not dist.is_available():
        raise UsageError("this torch was built without torch.distributed; train in one process")


def join(device: torch.device, **rendezvous: Any) -> None:
    """Start the default group; without `rendezvous`, from torchrun's variables."""
    require_distributed()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT, **rendezvous)


class Ranks:
    """This process among those that train together. Alone, every exchange is skipped."""

    def __init__(self, device: torch.device, together: bool) -> None:
        if together and under_torchrun() and not in_group():
            join(device)
        together = together and in_group()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        # Numbers that the host needs go through gloo, so that it never waits for a GPU.
        self._hosts = dist.new_group(backend="gloo", timeout=TIMEOUT) if self.count > 1 else None

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks."""
        if self.count == 1:
            return list(numbers)
        values = torch.tensor(numbers, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, self._hosts)
        return values.tolist()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        self._exchange(tensors, lambda flat: dist.broadcast(flat, 0))

    def average(self, tensors: Sequence[Tensor]) -> None:
        self._exchange(tensors, lambda flat: dist.all_reduce(flat.div_(self.count)))

    def _exchange(self, tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
        for bucket in _buckets(tensors) if self.count > 1 else ():
            flat = torch.cat(bucket)
            collective(flat)
            foreach.copy_(bucket, flat.split([len(tensor) for tensor in bucket]))


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if not buckets or tensor.numel() > room:
            buckets.append([])
            room = _BUCKET_VALUES
        buckets[-1].append(tensor.view(-1))
        room -= tensor.numel()
    return buckets

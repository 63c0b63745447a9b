"""Data-parallel training on torch.distributed's default group."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The other ranks wait for as long as rank 0 tests.
TIMEOUT = timedelta(hours=24)
_BUCKET_VALUES = 2**24


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) if under_torchrun() else 0


def join(device: torch.device, **rendezvous: Any) -> None:
    """Start the default group; without `rendezvous`, from torchrun's variables."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT, **rendezvous)


class Ranks:
    """This process among those that train together. Alone, every exchange is skipped."""

    def __init__(self, device: torch.device, together: bool) -> None:
        if together and under_torchrun() and not dist.is_initialized():
            join(device)
        together = together and dist.is_available() and dist.is_initialized()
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
            torch._foreach_copy_(bucket, flat.split([len(tensor) for tensor in bucket]))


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

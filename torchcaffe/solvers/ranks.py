"""Data-parallel training on a group of torch.distributed."""

import os
from collections.abc import Sequence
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

    def __init__(
        self, device: torch.device, together: bool, group: "dist.ProcessGroup | None" = None
    ) -> None:
        if group is not None and not (together and _is_group(group)):
            raise UsageError(
                "process_group must be a group of torch.distributed that holds this process, and "
                "does not go with distributed=False"
            )
        if together and under_torchrun() and not in_group():
            join(device)
        self.rank, self.count, self._group = 0, 1, group
        if together and in_group():
            self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        # Numbers that the host needs go through gloo, so that it never waits for a GPU.
        if self.count > 1:
            self._hosts = dist.new_group(
                None if group is None else dist.get_process_group_ranks(group),
                TIMEOUT,
                "gloo",
                use_local_synchronization=group is not None,  # others make no such call
            )

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks."""
        if self.count == 1:
            return list(numbers)
        values = torch.tensor(numbers, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, self._hosts)
        return values.tolist()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values of rank 0."""
        for bucket in _buckets(tensors) if self.count > 1 else ():
            flat = torch.cat(bucket)
            dist.broadcast(flat, group=self._group, group_src=0)
            foreach.copy_(bucket, flat.split([len(tensor) for tensor in bucket]))

    def start_average(self, flat: Tensor) -> "dist.Work":
        work: dist.Work = dist.all_reduce(flat.div_(self.count), group=self._group, async_op=True)
        return work


def _is_group(group: object) -> bool:
    """To a process that it leaves out, `new_group` gives a number."""
    return in_group() and isinstance(group, dist.ProcessGroup)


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

"""Averages the ranks' gradients while backward still runs, as DistributedDataParallel does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..net import Net
from .ranks import Ranks

# In values. The first is small, so that the exchange starts early.
FIRST_BUCKET, BUCKET = 2**18, 2**22
_ALIGNMENT = 64  # values; kernels are fastest from such an address


class Buckets:
    """The parameters' diffs live in a few flat tensors, the last layers' in the first."""

    def __init__(self, net: Net, ranks: Ranks) -> None:
        self._net, self._ranks = net, ranks
        self._flats: list[Tensor] = []
        self._members: list[list[int]] = []
        self._bucket_of: dict[int, int] = {}
        members, values = [], 0
        learned = [i for i, param in enumerate(net.learnable_definitions) if param.spec.learned]
        for index in reversed(learned):
            members.append(index)
            values += net.learnable_params[index].count()
            if values >= (BUCKET if self._flats else FIRST_BUCKET) or index == learned[0]:
                self._add_bucket(members)
                members, values = [], 0

    @torch.inference_mode(False)
    def _add_bucket(self, members: list[int]) -> None:
        blobs = [self._net.learnable_params[index] for index in members]
        sizes = [blob.count() + -blob.count() % _ALIGNMENT for blob in blobs]
        flat = torch.zeros(sum(sizes), dtype=self._net.dtype, device=self._net.device)
        for blob, part in zip(blobs, flat.split(sizes), strict=True):
            blob.diff_memory.take(part[: blob.count()].view(blob.shape).detach())
        self._bucket_of |= dict.fromkeys(members, len(self._flats))
        self._flats.append(flat)
        self._members.append(members)

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """Around a backward pass. A bucket leaves once the last of its diffs is complete."""
        missing = [len(members) for members in self._members]
        exchanges = []

        def on_ready(indices: list[int]) -> None:
            for index in filter(self._bucket_of.__contains__, indices):
                bucket = self._bucket_of[index]
                missing[bucket] -= 1
                if not missing[bucket]:
                    exchanges.append(self._ranks.start_average(self._flats[bucket]))

        self._net.on_diffs_ready = on_ready
        try:
            yield
        finally:
            self._net.on_diffs_ready = None
        for exchange in exchanges:
            exchange.wait()  # with NCCL it is the stream that waits, not the host

"""What the data layers have in common: batches that a background thread prepares."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..errors import DefinitionError
from ..formats.blobs import Array
from ..formats.schema import Message
from ..layers import Context, Source
from ..shapes import Shape

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_DECODERS = 8


@dataclass(frozen=True)
class Reader:
    """Who reads a data layer: its net's device and type, and its place among the ranks."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    rank_count: int = 1


class Feed(Source):
    """A data layer. A subclass sets `shapes`, and makes its batches in `batches`."""

    feeds = True
    shapes: Sequence[Shape]

    def __init__(self, spec: Message, reader: Reader, batch_size: int) -> None:
        if batch_size < 1:
            raise DefinitionError("give a batch_size of 1 or more")
        self.batch_size, self.training = batch_size, spec.phase == 0
        self._reader, self._depth = reader, max(1, spec.data_param.prefetch)
        self._prefetcher: _Prefetcher | None = None
        # Ranks that seed torch alike shuffle alike, so that their shares stay apart.
        seed = int(torch.randint(2**62, (), device="cpu"))
        self.order_rng = np.random.default_rng(seed)
        self.own_rng = np.random.default_rng([seed, 1 + reader.rank])

    def declared_shapes(self) -> Sequence[Shape]:
        return self.shapes

    def batches(self) -> Iterator[Sequence[Array]]:
        """An endless series, with an array for each top."""
        raise NotImplementedError

    @property
    def share(self) -> tuple[int, int]:
        """This rank's first record, and the step to its next. Tests are not shared."""
        return (self._reader.rank, self._reader.rank_count) if self.training else (0, 1)

    def in_batches(self, items: Iterator[_Item]) -> Iterator[list[_Item]]:
        """This rank's share of an endless series."""
        own = islice(items, self.share[0], None, self.share[1])
        while True:
            yield list(islice(own, self.batch_size))

    def forward(self, ctx: Context) -> Sequence[Tensor]:
        if self._prefetcher is None:
            self._prefetcher = _Prefetcher(self.batches(), self._reader.device, self._depth)
        return self._prefetcher.take()[: len(self.shapes)]


class _Prefetcher:
    def __init__(
        self, batches: Iterator[Sequence[Array]], device: torch.device, depth: int
    ) -> None:
        self._batches, self._device = batches, device
        self._thread = ThreadPoolExecutor(1, "torchcaffe-prefetch")
        self._ready: deque[Future[list[Tensor]]] = deque()
        for _ in range(depth):
            self._ready.append(self._thread.submit(self._prepare))

    def take(self) -> list[Tensor]:
        tensors = self._ready[0].result()  # a failed batch stays first, and fails again
        self._ready.popleft()
        self._ready.append(self._thread.submit(self._prepare))
        return [tensor.to(self._device, non_blocking=True) for tensor in tensors]

    def _prepare(self) -> list[Tensor]:
        tensors = [torch.from_numpy(array) for array in next(self._batches)]
        if self._device.type != "cuda":
            return tensors
        with torch.cuda.device(self._device):
            return [tensor.pin_memory() for tensor in tensors]


def decoder_pool() -> Callable[[Callable[[_Item], _Result], Iterable[_Item]], Iterator[_Result]]:
    """A `map` on several threads. OpenCV decodes without Python's lock."""
    threads = min(_MOST_DECODERS, os.cpu_count() or 1)
    return ThreadPoolExecutor(threads, "torchcaffe-decode").map

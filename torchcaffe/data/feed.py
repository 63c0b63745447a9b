"""What the data layers have in common: batches that a background thread prepares."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.shapes import Shape
from ..errors import CaffeError, DefinitionError, UsageError
from ..formats.files import FilePath
from ..formats.schema import Message
from ..layers import Context, Source
from .background import Prefetcher

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

Batches = Iterator[Sequence[Array] | Exception]


@dataclass(frozen=True)
class Reader:
    """Who reads a data layer: its net's device and type, and its place among the ranks."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    rank_count: int = 1
    inputs: list[FilePath] = field(default_factory=list)  # which no layer of the net may overwrite


class Feed(Source):
    """A data layer. A subclass sets `shapes`, and makes its batches in `batches`."""

    feeds = True
    shapes: Sequence[Shape]

    def __init__(self, spec: Message, reader: Reader, batch_size: int) -> None:
        if batch_size < 1:
            raise DefinitionError("give a batch_size of 1 or more")
        self.batch_size, self.training = batch_size, spec.phase == 0
        self._reader, self._depth = reader, max(1, spec.data_param.prefetch)
        self._prefetcher: Prefetcher[list[Tensor]] | None = None
        self._process = os.getpid()
        # Ranks that seed torch alike shuffle alike, so that their shares stay apart.
        seed = int(torch.randint(2**62, (), device="cpu"))
        self.order_rng = np.random.default_rng(seed)
        self.own_rng = np.random.default_rng([seed, 1 + reader.rank])

    def declared_shapes(self) -> Sequence[Shape]:
        return self.shapes

    def batches(self) -> Batches:
        """An endless series, with an array for each top. See `retried` for its errors."""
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
        device = self._reader.device
        if self._process != os.getpid():
            # A forked process lacks torch's threads, and would wait for them for ever.
            torch.set_num_threads(1)
            self._process = os.getpid()
        if self._prefetcher is None:
            batches = map(partial(_tensors, device), self.batches())
            self._prefetcher = Prefetcher(batches, self._depth)
        try:
            tensors = self._prefetcher.take()
        except MemoryError as error:
            raise UsageError(
                f"there is not enough memory ({error}); use a smaller batch_size, prefetch or file"
            ) from None
        return [tensor.to(device, non_blocking=True) for tensor in tensors[: len(self.shapes)]]


def retried(read: Callable[[], _Result]) -> Generator[Exception, None, _Result]:
    """For `yield from` in `batches`: a read that fails is tried again at the next forward."""
    while True:
        try:
            return read()
        except (CaffeError, OSError, MemoryError) as error:
            yield error


def _tensors(device: torch.device, batch: Sequence[Array] | Exception) -> list[Tensor] | Exception:
    if isinstance(batch, Exception):
        return batch
    tensors = [torch.from_numpy(array) for array in batch]
    if device.type != "cuda":
        return tensors
    with torch.cuda.device(device):
        return [tensor.pin_memory() for tensor in tensors]

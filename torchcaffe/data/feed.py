"""What the data layers have in common: batches that a background thread prepares."""

import os
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..core.shapes import Shape
from ..errors import CaffeError, DefinitionError, UnsupportedError, UsageError, quoted
from ..formats import schema
from ..formats.files import FilePath
from ..formats.schema import Message
from ..layers import Context, Source
from .background import Prefetcher, default_workers
from .upload import Sent, Top, Uploader

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

Batches = Iterator[Sequence[Top] | Exception]

_MOST_THREADS = 256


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
    fork_transform_fields: Collection[str] = ()  # those that it honours; the others are refused

    def __init__(self, spec: Message, reader: Reader, batch_size: int) -> None:
        if batch_size < 1:
            raise DefinitionError("give a batch_size of 1 or more")
        refuse_fork_transforms(spec, self.fork_transform_fields)
        self.batch_size, self.training = batch_size, spec.phase == 0
        self._reader, self._depth = reader, max(1, spec.data_param.prefetch)
        self._prefetcher: Prefetcher[Sent] | None = None
        threads = spec.data_param.threads or spec.image_data_param.threads  # NVCaffe's field
        self.workers: int = min(threads, _MOST_THREADS) or default_workers()
        self.uploader = Uploader(reader.device)
        self._process = os.getpid()
        # Ranks that seed torch alike shuffle alike, so that their shares stay apart.
        seed = int(torch.randint(2**62, (), device="cpu"))
        self.order_rng = np.random.default_rng(seed)
        self.own_rng = np.random.default_rng([seed, 1 + reader.rank])
        self.seed_rng = np.random.default_rng([seed, 1 + reader.rank, 1])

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
        if self._process != os.getpid():
            # A forked process lacks torch's threads, and would wait for them for ever.
            torch.set_num_threads(1)
            self._process = os.getpid()
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(map(self.uploader.send, self.batches()), self._depth)
        try:
            sent = self._prefetcher.take()
        except MemoryError as error:
            raise UsageError(
                f"there is not enough memory ({error}); use a smaller batch_size, prefetch or file"
            ) from None
        return self.uploader.receive(sent)[: len(self.shapes)]


def retried(read: Callable[[], _Result]) -> Generator[Exception, None, _Result]:
    """For `yield from` in `batches`: a read that fails is tried again at the next forward."""
    while True:
        try:
            return read()
        except (CaffeError, OSError, MemoryError) as error:
            yield error


def refuse_fork_transforms(spec: Message, honoured: Collection[str]) -> None:
    """A field that a fork adds to `transform_param` must not be ignored in silence."""
    known = {*schema.bvlc().TransformationParameter.DESCRIPTOR.fields_by_name, *honoured}
    given = [field.name for field, _ in spec.transform_param.ListFields()]
    if others := [name for name in given if name not in known and name != "use_gpu_transform"]:
        raise UnsupportedError(
            f"this type does not apply {quoted(others)}; remove that from its transform_param"
        )

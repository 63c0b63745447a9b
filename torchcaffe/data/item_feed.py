"""Data layers whose batches are made of items that workers read one by one."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

from ..core.arrays import Array
from .background import in_parallel
from .feed import Batches, Feed, retried
from .transform import Cuts, Transformer
from .upload import Top

_Item = TypeVar("_Item")
_Sample = TypeVar("_Sample")


class ItemFeed(Feed, Generic[_Item, _Sample]):
    """A subclass calls `start`, sets `shapes`, and has `name`, `read` and `collate`.

    Nothing depends on the number of workers: `read` draws from its item's own seed, and
    `collate`, which runs in order, from `own_rng`.
    """

    reads_in_parallel = True  # not worth it where reading is all Python

    def start(self, items: Iterator[_Item]) -> _Item:
        """Take the endless series of all ranks' items. Returns the first, which stays in it."""
        first = next(items)
        self._items = chain([first], items)
        return first

    def name(self, item: _Item) -> str:
        """For errors."""
        raise NotImplementedError

    def read(self, item: _Item, seed: int) -> _Sample:
        """Several threads call this at once."""
        raise NotImplementedError

    def collate(self, items: Sequence[_Item], samples: Sequence[_Sample]) -> Sequence[Top]:
        raise NotImplementedError

    def batches(self) -> Batches:
        for items in self.in_batches(self._items):
            seeds = self.seed_rng.integers(2**63, size=len(items)).tolist()
            yield (yield from retried(partial(self._batch, items, seeds)))

    def _batch(self, items: list[_Item], seeds: list[int]) -> Sequence[Top]:
        workers = self.workers if self.reads_in_parallel else 1
        samples = in_parallel(lambda i: self.read(items[i], seeds[i]), range(len(items)), workers)
        return self.collate(items, samples)

    def transformed(
        self, transformer: Transformer, items: Sequence[_Item], images: Sequence[Array]
    ) -> tuple[Top, Cuts]:
        """For `collate`: crop, mirror and mean, by the workers or else on the net's device."""
        cuts = transformer.draw(images, lambda index: self.name(items[index]), self.own_rng)
        if self.uploader.device.type == "cpu":
            return transformer.on_host(images, cuts, self.workers), cuts
        return transformer.for_device(images, cuts, self.uploader, self.workers), cuts

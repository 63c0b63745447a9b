"""What the video forks' data layers have in common."""

from collections.abc import Sequence
from itertools import chain, count, islice

import numpy as np

from ...core.arrays import Array
from ...core.shapes import Shape, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ..datum import named
from ..feed import Reader
from ..item_feed import ItemFeed
from ..shuffling import shuffled
from ..upload import Top
from .lists import Video
from .transform import ClipTransformer


class ClipFeed(ItemFeed[Video, Array]):
    """A subclass has `read_clip`, and calls `serve`. With `shuffle`, each pass has a new order."""

    top_count = (2, 2)

    def __init__(self, spec: Message, reader: Reader, settings: Message) -> None:
        super().__init__(spec, reader, settings.batch_size)
        self.transformer = ClipTransformer(spec.transform_param, self.training)
        self.frame_size: tuple[int, int] = (settings.new_height, settings.new_width)
        if any(self.frame_size) and not all(self.frame_size):
            raise DefinitionError("give both new_height and new_width, or neither")
        self._shuffles, self._top_count = settings.shuffle, len(spec.top)
        reader.inputs.append(self.transformer.mean_file)

    def serve(self, videos: Sequence[Video], label_axes: Shape, rand_skip: int = 0) -> None:
        skipped = int(self.order_rng.integers(rand_skip or 1)) % len(videos)
        order = chain.from_iterable(
            shuffled(len(videos), self.order_rng) if self._shuffles else range(len(videos))
            for _ in count()
        )
        first = self.start(map(videos.__getitem__, islice(order, skipped, None)))
        self._label_shape = (self.batch_size, *label_axes)
        clips = (self.batch_size, *self.read(first, 0).shape)
        self.shapes = [clips, self._label_shape][: self._top_count]

    def name(self, item: Video) -> str:
        return item.path

    def read_clip(self, video: Video, rng: np.random.Generator) -> Array:
        """Its bytes, before the crop."""
        raise NotImplementedError

    def label(self, video: Video) -> Array:
        return np.array(video.labels, np.float32)

    def stacked(self, video: Video, frames: Sequence[Array], axis: int) -> Array:
        if len(sizes := {frame.shape[1:] for frame in frames}) > 1:
            raise ShapeError(
                f"{self.name(video)}: it has frames of {' and '.join(map(show, sorted(sizes)))}; "
                "give new_height and new_width"
            )
        return np.stack(frames, axis)

    def read(self, item: Video, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        clip = self.read_clip(item, rng)
        with named(self.name(item)):
            return self.transformer(clip, rng)

    def collate(self, items: Sequence[Video], samples: Sequence[Array]) -> Sequence[Top]:
        for item, clip in zip(items, samples, strict=True):
            if clip.shape != self.shapes[0][1:]:
                raise ShapeError(
                    f"{self.name(item)}: its clip has shape {show(clip.shape)}, but the first had "
                    f"{show(self.shapes[0][1:])}; give crop_size, or new_height and new_width"
                )
        labels = np.array([self.label(item) for item in items])
        return np.stack(samples), labels.reshape(self._label_shape)

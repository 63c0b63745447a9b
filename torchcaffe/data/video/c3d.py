"""C3D's VideoData: one clip of channels x frames x height x width from each line."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.arrays import Array
from ...core.extras import require
from ...errors import DefinitionError, FormatError
from ...formats.files import require_file
from ...formats.schema import Message, given
from ..feed import Reader
from ..images import read_image, resize_image
from .clip_feed import ClipFeed
from .lists import Video, read_videos


class C3DData(ClipFeed):
    """v1.0 has all its settings in `image_data_param`."""

    top_count = (1, 2)

    def __init__(self, spec: Message, reader: Reader) -> None:
        spec = copy.deepcopy(spec)
        is_old = spec.HasField("image_data_param")
        settings = spec.image_data_param if is_old else spec.video_data_param
        settings.batch_size = settings.batch_size if given(settings, "batch_size") else 1
        if is_old:
            _move_transformation(settings, spec.transform_param)
        super().__init__(spec, reader, settings)
        self.transformer.reaches_the_end = not is_old
        self._length: int = settings.new_length if given(settings, "new_length") else 0
        self._rates = range(settings.sampling_rate, settings.sampling_rate + 1)
        self._classes = None
        if not is_old and settings.use_sampling_rate_jitter:
            self._rates = range(1, settings.max_sampling_rate + 1)
        if not is_old and settings.use_multiple_label:
            self._classes = settings.num_of_labels if given(settings, "num_of_labels") else 0
        if not (self._length and self._rates and self._rates[0] > 0) or self._classes == 0:
            raise DefinitionError("give new_length, sampling rates and num_of_labels above 0")
        self._root, self._use_image = settings.root_folder, settings.use_image
        self._jitters: bool = settings.use_temporal_jitter
        label_axes = (1, 1, 1, 1) if is_old else (self._classes,) if self._classes else ()
        self.serve(self._listed(settings.source), label_axes, settings.rand_skip)
        reader.inputs.append(settings.source)

    def _listed(self, source: str) -> list[Video]:
        if not self._jitters:
            return read_videos(source, "its first frame", self._classes)
        videos = read_videos(source, "its number of frames" * self._use_image, self._classes)
        if not (self._use_image and self.training):
            return videos
        least = self._length * self._rates[0]
        if not (videos := [video for video in videos if video.number >= least]):
            raise FormatError(f"{source}: no video has the {least} frames of a clip")
        return videos  # the fork passes over the others

    def name(self, item: Video) -> str:
        return self._root + item.path  # a plain prefix

    def label(self, video: Video) -> Array:
        if not self._classes:
            return super().label(video)
        return np.isin(np.arange(self._classes), video.labels).astype(np.float32)

    def read_clip(self, video: Video, rng: np.random.Generator) -> Array:
        read = self._read_pictures if self._use_image else self._read_video
        return self.stacked(video, read(video, rng), 1)

    def _numbers(self, video: Video, available: int | None, rng: np.random.Generator) -> range:
        """The clip's frames, among so many if that is known."""
        first = 0 if self._jitters else video.number
        most = self._rates[-1] if available is None else (available - first) // self._length
        if not (rates := range(self._rates[0], min(most, self._rates[-1]) + 1)):
            raise FormatError(
                f"{self.name(video)}: its {available} frames are too few for a clip of "
                f"{self._length * self._rates[0]} from frame {first}; take it off the list"
            )
        rate = rates[rng.integers(len(rates))]
        if available is not None and self._jitters and (self.training or not self._use_image):
            first = int(rng.integers(available - self._length * rate + 1)) + self._use_image
        return range(first, first + self._length * rate, rate)

    def _read_pictures(self, video: Video, rng: np.random.Generator) -> Sequence[Array]:
        numbers = self._numbers(video, video.number if self._jitters else None, rng)
        return [
            read_image(f"{self.name(video)}/{n:06}.jpg", True, self.frame_size) for n in numbers
        ]

    def _read_video(self, video: Video, rng: np.random.Generator) -> Sequence[Array]:
        cv2, path = require("cv2", "images"), self.name(video)
        require_file(path)
        capture = cv2.VideoCapture(str(Path(path).absolute()))  # never taken for an address
        try:
            if not capture.isOpened():
                raise FormatError(f"{path}: this is not a video that OpenCV reads")
            numbers = self._numbers(video, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), rng)
            if numbers[0]:
                capture.set(cv2.CAP_PROP_POS_FRAMES, numbers[0])
            frames = []
            for number in range(numbers[0], numbers[-1] + 1):
                is_read, frame = capture.read()
                if not is_read:
                    raise FormatError(f"{path}: frame {number} cannot be read")
                if number in numbers:
                    frames.append(frame.transpose(2, 0, 1))
        finally:
            capture.release()
        return [resize_image(f, *self.frame_size) if all(self.frame_size) else f for f in frames]


def _move_transformation(settings: Message, transformation: Message) -> None:
    for name in given(settings, "scale", "mean_file", "crop_size", "mirror"):
        setattr(transformation, name, getattr(settings, name))
    if given(settings, "mean_value") and not given(settings, "mean_file"):
        transformation.mean_value.append(settings.mean_value)

"""yjxiong's VideoData, with ECO's changes, and UntrimmedNet's SequenceData."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.arrays import Array
from ...errors import DefinitionError, FormatError
from ...formats.files import require_file
from ...formats.schema import Message, enum_name, given
from ..feed import Reader
from ..images import read_image
from ..lists import as_integer, listed_lines, listed_pairs, words
from .clip_feed import ClipFeed
from .lists import Video, read_videos
from .transform import TSN_FIELDS

ECO_FIELDS = ("length_first", "step", "rand_step")
_NUMBER = r"[^%\0]*%0?\.?\d{0,2}[diu][^%\0]*"


class _Snippets(ClipFeed):
    """Runs of `length` frames from a folder, joined along the channels."""

    fork_transform_fields = TSN_FIELDS

    def __init__(self, spec: Message, reader: Reader, settings: Message, length: int) -> None:
        super().__init__(spec, reader, settings)
        self.length, self.num_segments = length, int(settings.num_segments)
        if not (self.length and self.num_segments):
            raise DefinitionError("it needs 1 or more segments, and as many frames in each")
        self.is_flow = enum_name(settings, "modality") == "FLOW"
        self.in_colour, self.has_flow_folders = not self.is_flow, False
        usual = "flow_%c_%04d.jpg" if self.is_flow else "image_%04d.jpg"
        self._pattern: str = settings.name_pattern or usual
        if not re.fullmatch(r"[^%\0]*%c" * self.is_flow + _NUMBER, self._pattern):
            raise DefinitionError(f"for its modality, name_pattern must be like {usual!r}")

    def offsets(self, video: Video, rng: np.random.Generator) -> Sequence[int]:
        """The frames that come before each snippet."""
        raise NotImplementedError

    def paths(self, video: Video, number: int) -> list[str]:
        """A frame's picture, or its flow's x and y."""
        if not self.is_flow:
            return [f"{video.path}/{self._pattern % number}"]
        folders = {axis: f"flow_{axis}/" * self.has_flow_folders for axis in "xy"}
        return [f"{video.path}/{folders[axis]}{self._pattern % (axis, number)}" for axis in "xy"]

    def frame_numbers(self, video: Video, offset: int, rng: np.random.Generator) -> Sequence[int]:
        return range(offset + 1, offset + 1 + self.length)

    def read_clip(self, video: Video, rng: np.random.Generator) -> Array:
        pictures = [
            read_image(path, self.in_colour, self.frame_size)
            for offset in self.offsets(video, rng)
            for number in self.frame_numbers(video, offset, rng)
            for path in self.paths(video, number)
        ]
        clip = self.stacked(video, pictures, 0)
        return clip.reshape(-1, *clip.shape[2:])


class SegmentData(_Snippets):
    """A snippet from each of a video's equal segments: at random in TRAIN, centred in TEST."""

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.video_data_param
        super().__init__(spec, reader, settings, settings.new_length)
        self.configure(settings)
        self.serve(read_videos(settings.source, "its number of frames"), (1, 1, 1))
        reader.inputs.append(settings.source)

    def configure(self, settings: Message) -> None:
        self.in_colour &= not settings.grayscale

    def offsets(self, video: Video, rng: np.random.Generator) -> Sequence[int]:
        duration, count = video.number // self.num_segments, self.num_segments
        choices = duration - self.length + 1
        if choices < 1:
            return [0] * count
        inside = rng.integers(choices, size=count).tolist() if self.training else None
        return [i * duration + (inside[i] if inside else choices // 2) for i in range(count)]


class ECOSegmentData(SegmentData):
    """`length_first` puts a snippet's frames inside its channels, as a 3-D convolution needs."""

    def configure(self, settings: Message) -> None:
        if given(settings, "grayscale"):
            raise DefinitionError("ECO's layer cannot read in grayscale; remove that field")
        self.has_flow_folders, self._length_first = True, settings.length_first
        skips = self._length_first and not self.is_flow
        self._step: int = settings.step if skips else 1
        self._jitter = self._step if settings.rand_step and self.training else 1
        if not self._step or self.length % self._step:
            raise DefinitionError("new_length must be a multiple of step")
        channels = (2 if self.is_flow else 3) * self.num_segments * self.length // self._step
        self.transformer.x_channels = slice(channels // 2)  # whatever their order

    def offsets(self, video: Video, rng: np.random.Generator) -> Sequence[int]:
        duration = video.number // self.num_segments
        if self.training and duration < self.length:
            return [i * duration for i in range(self.num_segments)]
        return super().offsets(video, rng)

    def frame_numbers(self, video: Video, offset: int, rng: np.random.Generator) -> Sequence[int]:
        if not self._length_first:
            return super().frame_numbers(video, offset, rng)
        jitter = self._jitter if video.number // self.num_segments >= self.length else 1
        numbers, last_found = [], offset
        for number in range(offset + 1, offset + 1 + self.length, self._step):
            wanted = number + int(rng.integers(jitter))
            is_there = all(Path(path).exists() for path in self.paths(video, wanted))
            numbers.append(wanted if is_there or not last_found else last_found)
            last_found = number if is_there else last_found
        return numbers

    def read_clip(self, video: Video, rng: np.random.Generator) -> Array:
        clip = super().read_clip(video, rng)
        if not self._length_first:
            return clip
        frames = clip.reshape(self.num_segments, self.length // self._step, -1, *clip.shape[1:])
        return frames.swapaxes(1, 2).reshape(clip.shape)


class SequenceData(_Snippets):
    """Snippets from the segments of `num_shots` of a video's shots, at random in either phase."""

    def __init__(self, spec: Message, reader: Reader) -> None:
        settings = spec.sequence_data_param
        super().__init__(spec, reader, settings, settings.num_frames)
        self._num_shots: int = settings.num_shots
        if not (self._num_shots and settings.video_source and settings.shot_source):
            raise DefinitionError("give video_source, shot_source, and num_shots above 0")
        videos = read_videos(settings.video_source, "its number of frames")
        files = list(listed_pairs(settings.shot_source, "a file of shots and a number of frames"))
        if len(files) != len(videos):
            raise FormatError(
                f"{settings.shot_source}: it has {len(files)} lines for {len(videos)} videos"
            )
        pairs = zip(videos, files, strict=True)
        self.serve([video._replace(shots=self._shots(*file)) for video, file in pairs], (1, 1, 1))
        reader.inputs.extend([settings.video_source, settings.shot_source])

    def _shots(self, path: str, length: str) -> tuple[tuple[int, int], ...]:
        """The file lists each shot's first frame. A flow has one frame fewer."""
        require_file(path)
        listed = [*(word for _, line in listed_lines(path) for word in words(line)), length]
        numbers = [n for n in map(as_integer, listed) if n is not None and n >= 0]
        if len(numbers) != len(listed):
            raise FormatError(f"{path}: its shots and its length must be numbers of frames")
        starts = [start for start in numbers[:-1] if start] or [0]
        ends = [end - 1 - self.is_flow for end in (*starts[1:], numbers[-1] + 1)]
        shots = [
            shot for shot in zip(starts, ends, strict=True) if shot[1] - shot[0] >= self.length
        ]
        if not shots:
            raise FormatError(f"{path}: no shot has more than {self.length} frames; leave it out")
        return tuple(shots)

    def offsets(self, video: Video, rng: np.random.Generator) -> Sequence[int]:
        known, offsets = len(video.shots), []
        repeats = rng.integers(known, size=max(self._num_shots - known, 0))
        for shot in (*rng.permutation(known)[: self._num_shots], *repeats):
            first, last = video.shots[shot]
            duration = (last - first + 1) // self.num_segments
            for i in range(self.num_segments):
                choices = duration - self.length + 1
                inside = i * duration + int(rng.integers(choices)) if choices > 0 else 0
                offsets.append(first - 1 + inside)
        return offsets

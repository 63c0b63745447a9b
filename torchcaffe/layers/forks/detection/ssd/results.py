"""DetectionOutput's result files, in the formats of VOC, COCO and ILSVRC."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from google.protobuf import text_format
from torch import Tensor

from .....errors import FormatError, UsageError, warn
from .....formats import schema
from .....formats.files import read_text, refuse_overwriting, replacing, require_file
from .....formats.schema import Message, optional
from .pixels import Resizing, read_name_sizes

__all__ = ["ResultFiles", "record", "writing_results"]

_FORMATS = ("VOC", "COCO", "ILSVRC")


@dataclass(frozen=True, eq=False)
class ResultFiles:
    """What a `save_output_param` asks for. Making one touches no file."""

    directory: str
    prefix: str
    format: str
    label_map_file: str
    name_size_file: str
    images: int | None
    resizing: Resizing
    background: int

    @classmethod
    def of(cls, settings: Message, background: int) -> "ResultFiles | None":
        """None where the fork would write nothing."""
        sources = settings.label_map_file, settings.name_size_file
        if not (settings.output_directory and settings.output_format and all(sources)):
            return None
        return cls(
            settings.output_directory,
            settings.output_name_prefix,
            settings.output_format,
            settings.label_map_file,
            settings.name_size_file,
            optional(settings, "num_test_image"),
            Resizing.of(settings.resize_param),
            background,
        )


class _Detection(NamedTuple):
    image: str
    label: int
    score: float
    box: list[float]  # left, top, width and height, in pixels to two decimals

    def line(self, *middle: int) -> str:
        """The fork truncates the sides, and not the far corner."""
        left, top, width, height = map(int, self.box)
        words = self.image, *middle, f"{self.score:g}", left, top, left + width, top + height
        return " ".join(map(str, words)) + "\n"


class _Collector:
    """Gathers one layer's detections, and writes them each time that it has seen every image."""

    def __init__(self, files: ResultFiles) -> None:
        self._seen = 0
        self._found: list[_Detection] = []
        self._labels = _read_label_names(files.label_map_file)
        self._names, self._sizes = read_name_sizes(files.name_size_file)
        self._images = len(self._names) if files.images is None else files.images
        if not 0 < self._images <= len(self._names):
            raise UsageError(
                f"num_test_image must be 1 to the {len(self._names)} images that "
                f"{files.name_size_file} lists, not {self._images}"
            )
        if files.format == "VOC":
            ends = {n: f"{name}.txt" for n, name in self._labels.items() if n != files.background}
        else:
            ends = {0: ".json" if files.format == "COCO" else ".txt"}
        self._paths = {key: _destination(files, files.prefix + end) for key, end in ends.items()}

    def add(self, files: ResultFiles, rows: Tensor) -> None:
        """Take the next image's rows."""
        sizes = torch.tensor([self._sizes[self._seen]], device="cpu")
        corners = files.resizing.to_pixels(rows[:, 3:7].nan_to_num(), sizes)
        boxes = (torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1) * 100).double()
        boxes = (boxes + boxes.sign() / 2).trunc() / 100
        for (label, score), box in zip(rows[:, 1:3].tolist(), boxes.tolist(), strict=True):
            if label not in self._labels:
                raise UsageError(f"{files.label_map_file} has no label {label:g}; add an item")
            self._found.append(_Detection(self._names[self._seen], int(label), score, box))
        self._seen += 1
        if self._seen == self._images:
            Path(files.directory).mkdir(parents=True, exist_ok=True)
            for key, text in self._texts(files.format).items():
                with replacing(self._paths[key]) as temporary:
                    temporary.write_text(text, encoding="utf-8")
            self._seen, self._found = 0, []

    def _texts(self, kind: str) -> dict[int, str]:
        if kind == "ILSVRC":
            return {0: "".join(found.line(found.label) for found in self._found)}
        if kind == "COCO":
            return {0: "[\n" + ",\n".join(map(self._as_json, self._found)) + "\n]\n"}
        lines: dict[int, list[str]] = {label: [] for label in self._paths}
        for found in self._found:
            lines[found.label].append(found.line())
        return {label: "".join(own) for label, own in lines.items()}

    def _as_json(self, found: _Detection) -> str:
        ids = {"image_id": found.image, "category_id": self._labels[found.label]}
        numbered = {key: int(name) if name.isdecimal() else name for key, name in ids.items()}
        return json.dumps({**numbered, "bbox": found.box, "score": float(f"{found.score:.9g}")})


# A count outlasts its block, as the data layer's place in its database does.
_collectors: WeakKeyDictionary[ResultFiles, _Collector] = WeakKeyDictionary()
_is_writing = ContextVar("is_writing", default=False)


@contextmanager
def writing_results() -> Iterator[None]:
    """Inside it, each DetectionOutput writes the files that its `save_output_param` names."""
    token = _is_writing.set(True)
    try:
        yield
    finally:
        _is_writing.reset(token)


def record(files: ResultFiles, top: Tensor, batch: int) -> None:
    """Note a forward's detections, if results are being written."""
    if not _is_writing.get():
        return
    if files.format not in _FORMATS:
        warn(f"no results are written: output_format is VOC, COCO or ILSVRC, not {files.format!r}")
        return
    if files not in _collectors:
        _collectors[files] = _Collector(files)
    rows = top[0, 0].detach().float().cpu()
    for image in range(batch):
        _collectors[files].add(files, rows[(rows[:, 0] == image) & (rows[:, 1] >= 0)])


def _read_label_names(path: str) -> dict[int, str]:
    require_file(path, "the label_map_file of a save_output_param")
    try:
        items = text_format.Parse(read_text(path), schema.text().LabelMap()).item
    except text_format.ParseError as error:
        raise FormatError(f"{path}: this is not a label map: {error}") from None
    names = {item.label: item.name for item in items}
    if len(set(names.values())) < len(items):
        raise FormatError(f"{path}: to name result files, each label and each name must be unique")
    return names


def _destination(files: ResultFiles, name: str) -> Path:
    path = Path(files.directory, name)
    if "\0" in name or path.resolve().parent != Path(files.directory).resolve():
        raise UsageError(
            f"the result file {name!r} would not be in {files.directory}; change "
            f"output_name_prefix, or the name in {files.label_map_file}"
        )
    refuse_overwriting(path, [files.label_map_file, files.name_size_file])
    return path

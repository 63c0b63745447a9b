"""Prints and draws the boxes that a detector finds."""

import argparse
import colorsys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.extras import require
from ..data.images import read_image
from ..errors import UsageError, printable, quoted
from ..formats.arrays import is_npy
from ..formats.files import FilePath, check_destination, refuse_overwriting, replacing
from ..formats.schema import Message
from ..module import CaffeModule
from ..module.model import selection_of
from ..preprocessing.data_layers import locate
from .predict_labels import LabelMap, Labels, read_labels
from .predict_transform import PictureReader, Reader

_ROW = 7  # an image, a class, a score and four corners


class Box(NamedTuple):
    image: int
    label: int
    name: str
    score: float
    corners: tuple[float, ...]  # left, top, right, bottom


class Boxes(NamedTuple):
    shown: list[Box]  # best first
    fainter: int
    in_pixels: bool  # of the picture; for an array, they are as the net gave them


def add_box_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a detector's results")
    group.add_argument(
        "--threshold",
        type=float,
        default=0.5,
        metavar="SCORE",
        help="the least score of a box to print or draw (default: 0.5)",
    )
    group.add_argument(
        "--draw",
        metavar="FILE",
        help="write the image with its boxes; for several images, name a folder",
    )


class Detector:
    """Reads those of a model's outputs that are boxes. Most models have none."""

    def __init__(self, model: CaffeModule, labels: Labels, args: argparse.Namespace) -> None:
        self.threshold: float = args.threshold
        self.layers = {
            layer.top[0]: layer
            for layer in selection_of(model).definition.message.layer
            if layer.top and layer.top[0] in model.output_names and _settings(layer) is not None
        }
        self._names = {top: _class_names(layer, labels, args) for top, layer in self.layers.items()}

    def boxes(
        self, results: dict[str, Array], files: dict[str, str], readers: dict[str, Reader]
    ) -> dict[str, Boxes]:
        tops = [top for top in self.layers if results[top].shape[-1] >= _ROW]
        frame = _frame(files, readers) if tops else None
        return {top: self._read(top, results[top], frame) for top in tops}

    def print(self, top: str, boxes: Boxes) -> None:
        fainter = f", and {boxes.fainter} below --threshold {self.threshold:g}" * bool(
            boxes.fainter
        )
        unit = " (left, top, right, bottom, in pixels)" * bool(boxes.in_pixels and boxes.shown)
        count = f"{len(boxes.shown)} box{'es' * (len(boxes.shown) != 1)}"
        print(f"  {printable(top)}: {count}{unit}{fainter}")
        is_batch = any(box.image for box in boxes.shown)
        for box in boxes.shown:
            corners = " ".join(f"{x:5.0f}" if boxes.in_pixels else f"{x:7.4f}" for x in box.corners)
            image = f"[{box.image}]" * is_batch
            print(f"    {image}{box.score:10.6f}  {corners}  {box.label}  {box.name}".rstrip())

    def draw(self, files: dict[str, str], found: dict[str, Boxes], destination: Path) -> None:
        cv2 = require("cv2", "images")
        canvas = read_image(_picture(files), True).transpose(1, 2, 0).copy()
        height, width = canvas.shape[:2]
        size, stroke = max(0.4, min(height, width) / 900), max(1, min(height, width) // 200)
        font = cv2.FONT_HERSHEY_SIMPLEX, size
        for box in reversed([box for boxes in found.values() for box in boxes.shown]):
            # Steps of the golden ratio keep the classes' hues apart.
            colour = [255 * x for x in colorsys.hsv_to_rgb(box.label * 0.618 % 1, 0.7, 1)]
            inside = np.nan_to_num(box.corners).clip(0, [width - 1, height - 1] * 2)
            left, top, right, bottom = map(round, inside.tolist())
            cv2.rectangle(canvas, (left, top), (right, bottom), colour, stroke)
            text = f"{box.name or box.label} {box.score:.2f}"
            (across, up), down = cv2.getTextSize(text, *font, 1)
            left, foot = max(0, min(left, width - across)), max(top, up + down)
            cv2.rectangle(canvas, (left, foot - up - down), (left + across, foot), colour, -1)
            cv2.putText(canvas, text, (left, foot - down), *font, (0, 0, 0), 1, cv2.LINE_AA)
        with replacing(destination) as temporary:
            temporary.write_bytes(cv2.imencode(destination.suffix, canvas)[1].tobytes())

    def _read(self, top: str, blob: Array, frame: "_Frame | None") -> Boxes:
        rows = blob.reshape(-1, blob.shape[-1])[:, :_ROW]
        rows = rows[rows[:, 1] >= 0]  # a class of -1 says that there are none
        rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
        kept = rows[rows[:, 2] >= self.threshold]
        corners = kept[:, 3:].astype(np.float64)
        if frame:
            corners = frame.to_pixels(corners, self.layers[top].detection_output_param)
        shown = [
            Box(int(image), int(label), self._names[top].get(int(label), ""), score, tuple(box))
            for (image, label, score), box in zip(kept[:, :3].tolist(), corners, strict=True)
        ]
        return Boxes(shown, len(rows) - len(kept), frame is not None)


class _Frame(NamedTuple):
    """Where the net's input lies in the picture, in the input's order of axes."""

    window: tuple[float, float, float, float]
    input_size: tuple[int, int]
    is_transposed: bool

    def to_pixels(self, corners: Array, settings: Message) -> Array:
        if not settings.normalized_bbox:
            corners = corners / np.tile(self.input_size[::-1], 2)
        top, left, height, width = self.window
        corners = corners * np.tile([width, height], 2) + np.tile([left, top], 2)
        return corners[:, [1, 0, 3, 2]] if self.is_transposed else corners


def picture_destinations(
    args: argparse.Namespace,
    detector: Detector,
    runs: list[dict[str, str]],
    sources: list[FilePath | None],
) -> list[Path | None]:
    """Where to draw each run's boxes. All are checked before any is written."""
    if not args.draw:
        return [None] * len(runs)
    if not detector.layers:
        raise UsageError(
            f"{args.prototxt}: --draw needs boxes, but no output is a DetectionOutput layer's"
        )
    pictures, target = [Path(_picture(files)) for files in runs], Path(args.draw)
    if not target.is_dir() and len(runs) > 1:
        raise UsageError(f"{target}: for several images, --draw takes a folder that exists")
    paths = [target / picture.name for picture in pictures] if target.is_dir() else [target]
    if len(set(paths)) < len(paths):
        raise UsageError(f"{target}: two images have one name; draw them one at a time")
    for path in paths:
        if not require("cv2", "images").haveImageWriter(path.suffix):
            raise UsageError(f"{path}: --draw takes a folder, or a name such as boxes.png")
        refuse_overwriting(path, sources)
        check_destination(path)
    return [*paths]


def _settings(layer: Message) -> Message | None:
    """The block of a layer that gives rows of boxes, as SSD's does."""
    blocks = (x for field, x in layer.ListFields() if field.name.endswith("detection_output_param"))
    return next(blocks, None)


def _class_names(layer: Message, labels: Labels, args: argparse.Namespace) -> Labels:
    if not labels:
        named = layer.detection_output_param.save_output_param.label_map_file
        return read_labels(locate(named, Path(args.prototxt))) if named else {}
    if isinstance(labels, LabelMap):
        return labels
    # SSD counts the background among its classes. YOLO's port does not, but numbers from 1.
    is_ssd = layer.HasField("detection_output_param")
    background = layer.detection_output_param.background_label_id
    classes = range(getattr(_settings(layer), "num_classes", 0) + (not is_ssd))
    for numbers in classes, [number for number in classes if number != background]:
        if len(numbers) == len(labels):
            return dict(zip(numbers, labels.values(), strict=True))
    raise UsageError(
        f"{args.labels} has {len(labels)} labels, but layer {layer.name!r} has {len(classes)} "
        "classes, with the background"
    )


def _picture(files: dict[str, str]) -> str:
    if pictures := [path for path in files.values() if not is_npy(path)]:
        return pictures[0]
    raise UsageError(f"--draw needs an image to draw on, not {quoted(files.values())}")


def _frame(files: dict[str, str], readers: dict[str, Reader]) -> _Frame | None:
    for name, reader in readers.items():
        if isinstance(reader, PictureReader):
            settings = reader.prepare.settings
            height, width = read_image(files[name], False).shape[1:]
            size = (width, height) if settings.transpose else (height, width)
            seen = settings.geometry.crop or settings.geometry.resized_size(*size)
            return _Frame(settings.geometry.window(*size), seen, settings.transpose)
    return None

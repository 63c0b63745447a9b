"""An image's annotation file: VOC's XML, COCO's JSON for one image, or lines of text."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from ...core.arrays import Array
from ...errors import FormatError, did_you_mean
from ..lists import as_integer, listed_lines, words
from .boxes import extent
from .records import Box

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LARGEST = 1e30  # so that sums stay within float32


class AnnotationFile:
    """Reads `boxes`, as fractions of the image's size. `doubts` say what looks like a mistake."""

    def __init__(
        self, path: str, kind: str, labels: Mapping[str, int], size: Sequence[int]
    ) -> None:
        self._path, self._labels, self._size = path, labels, (size[0], size[1])
        self.doubts: list[str] = []
        self.boxes = list(_READERS[kind](self))

    def from_xml(self) -> Iterator[Box]:
        root = self._parse_xml()
        if root.tag != "annotation":
            raise self._error(f"its root is {root.tag!r}, and must be VOC's 'annotation'")
        self._state_size(root.findtext("size/height"), root.findtext("size/width"))
        for each in root.iterfind("object"):
            if (name := each.findtext("name")) is None:
                raise self._error("an object has no name; give it one")
            corners, difficult, is_marked = None, False, False
            for part in each:
                if part.tag == "difficult":
                    is_marked = part.text == "1"
                elif part.tag == "bndbox":
                    corners, difficult = self._fractions(self._whole_corners(part)), is_marked
            if corners is None:
                self.doubts.append("an object has no bndbox, so it will be ignored")
            elif is_marked and not difficult:
                self.doubts.append("as in the SSD fork, difficult counts only before bndbox")
            yield Box(self._label(name), corners, difficult)

    def from_json(self) -> Iterator[Box]:
        try:  # numbers stay text, since a category's is its name
            root = json.loads(self._text(), parse_int=str, parse_float=str, parse_constant=str)
        except (ValueError, RecursionError) as error:
            raise self._error(f"this is not JSON ({error}); check -label_type") from None
        if not isinstance(objects := _member(root, "annotation"), list):
            raise self._error(
                "it needs a list named 'annotation'; split COCO's file into one for each image"
            )
        self._state_size(*(_member(_member(root, "image"), side) for side in ("height", "width")))
        for each in objects:
            name, box = _member(each, "category_id"), _member(each, "bbox")
            if not isinstance(name, str) or not isinstance(box, list) or len(box) != 4:
                raise self._error("each annotation needs a category_id, and a bbox of four numbers")
            corners = self._numbers(box)
            corners[2:] += corners[:2]
            is_crowd = bool(as_integer(_member(each, "iscrowd")))
            yield Box(self._label(name), self._fractions(corners), is_crowd)

    def from_txt(self) -> Iterator[Box]:
        for number, line in listed_lines(self._path):
            fields = words(line)
            for start in range(0, len(fields), 5):
                label, corners = as_integer(fields[start]), fields[start + 1 : start + 5]
                if label is None or len(corners) < 4:
                    raise FormatError(
                        f"{self._path}:{number}: a box needs an integer label, then xmin, ymin, "
                        "xmax and ymax in pixels, between spaces"
                    )
                yield Box(label, self._fractions(self._numbers(corners)))

    def _text(self) -> str:
        """Paths and notes in these files are often in other encodings, and are not used."""
        return Path(self._path).read_text(encoding="utf-8-sig", errors="replace")

    def _parse_xml(self) -> Element:
        def refuse_entity(name: str, *_: object) -> None:
            raise self._error(f"it uses the entity {name!r}, and none is expanded; write it out")

        tree, parser = TreeBuilder(), expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
        parser.CharacterDataHandler = tree.data
        parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
        try:
            parser.Parse(self._text().lstrip(), True)
        except expat.ExpatError as error:
            raise self._error(f"this is not XML ({error}); correct it, or -label_type") from None
        return tree.close()

    def _state_size(self, height: object, width: object) -> None:
        """The file's own size counts, if it gives one."""
        rows, columns = as_integer(height), as_integer(width)
        if rows is None or columns is None:
            return
        if min(rows, columns) < 1:
            raise self._error(f"it states a size of {rows} x {columns}; correct or remove that")
        if (rows, columns) != self._size:
            self.doubts.append("the size that it states is used, and is not its image's")
        self._size = (rows, columns)

    def _whole_corners(self, box: Element) -> Array:
        values = [as_integer(box.findtext(corner)) for corner in _CORNERS]
        if None in values:
            self.doubts.append(
                "as in the SSD fork, a coordinate that is not an integer is read as 0; round it"
            )
        return np.array([value or 0 for value in values], np.float32)

    def _numbers(self, texts: Sequence[Any]) -> Array:
        try:
            values = [float(text) for text in texts]
        except (TypeError, ValueError):
            values = [np.nan]
        if not all(abs(value) < _LARGEST for value in values):
            raise self._error(f"a box needs four numbers, and has {repr(texts)[:100]}")
        return np.array(values, np.float32)

    def _fractions(self, pixels: Array) -> Array:
        corners = pixels / extent(*self._size)
        if (corners[:2] > corners[2:]).any():
            self.doubts.append("a box ends before it starts, so it will be ignored")
        elif corners.min() < 0 or corners.max() > 1:
            self.doubts.append("a box reaches beyond its image")
        return corners

    def _label(self, name: str) -> int:
        label = self._labels.get(name, self._labels.get(name.strip()))
        if label is None:
            hint = did_you_mean(name, self._labels)
            raise self._error(f"the name {name[:100]!r} is not in the label map{hint}; add it")
        return label

    def _error(self, reason: str) -> FormatError:
        return FormatError(f"{self._path}: {reason}")


_READERS: dict[str, Callable[[AnnotationFile], Iterator[Box]]] = {
    "xml": AnnotationFile.from_xml,
    "json": AnnotationFile.from_json,
    "txt": AnnotationFile.from_txt,
}
KINDS = tuple(_READERS)


def _member(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None

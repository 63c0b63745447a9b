"""Draws a small detection set in the current folder: discs, boxes and triangles on clutter.

python draw.py [TRAINING_IMAGES TEST_IMAGES]
"""

import sys
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import cv2
import numpy as np

NAMES = ["disc", "box", "triangle"]
HEIGHT, WIDTH = 96, 112


def background(rng):
    picture = cv2.resize(rng.integers(0, 110, (4, 4, 3), np.uint8), (WIDTH, HEIGHT))
    for _ in range(4):
        start, end = rng.integers(0, (WIDTH, HEIGHT), (2, 2)).tolist()
        cv2.line(picture, start, end, rng.integers(0, 256, 3).tolist())
    return picture


def places(rng):
    """The corners of up to four objects, which do not touch."""
    taken = []
    for _ in range(rng.integers(1, 8)):
        size = np.rint(rng.uniform(22, 50) * rng.uniform(0.85, 1.15, 2)).astype(int)
        low = rng.integers(0, (WIDTH, HEIGHT) - size)
        if all((low > other[2:]).any() or (low + size < other[:2]).any() for other in taken):
            taken.append([*low.tolist(), *(low + size).tolist()])
    return taken[:4]


def draw(picture, name, corners, colour):
    left, top, right, bottom = corners
    middle = (left + right) / 2, (top + bottom) / 2
    if name == "disc":
        cv2.ellipse(picture, (middle, (right - left, bottom - top), 0), colour, cv2.FILLED)
    elif name == "box":
        cv2.rectangle(picture, (left, top), (right, bottom), colour, cv2.FILLED)
    else:
        points = np.array([(left, bottom), (right, bottom), (middle[0], top)], np.int32)
        cv2.fillPoly(picture, [points], colour)


def write_example(stem, rng):
    """A picture, and its objects in the XML of Pascal VOC."""
    picture, annotation = background(rng), Element("annotation")
    for corners in places(rng):
        name = NAMES[rng.integers(len(NAMES))]
        draw(picture, name, corners, rng.integers(120, 256, 3).tolist())
        entry = SubElement(annotation, "object")
        SubElement(entry, "name").text = name
        box = SubElement(entry, "bndbox")
        for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True):
            SubElement(box, tag).text = str(value)
    cv2.imwrite(f"data/{stem}.jpg", picture)
    ElementTree(annotation).write(f"data/{stem}.xml")


def main(training=1000, test=200):
    rng = np.random.default_rng(0)
    Path("names.txt").write_text("".join(f"{name}\n" for name in NAMES))
    for split, count in (("train", training), ("test", test)):
        Path("data", split).mkdir(parents=True, exist_ok=True)
        stems = [f"{split}/{index:04}" for index in range(count)]
        for stem in stems:
            write_example(stem, rng)
        Path(f"{split}.txt").write_text("".join(f"{stem}.jpg {stem}.xml\n" for stem in stems))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

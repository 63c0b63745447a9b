"""Text files with a video's path and its numbers on each line."""

from pathlib import Path
from typing import NamedTuple

from ...errors import DefinitionError, FormatError
from ...formats.files import missing_file
from ..lists import as_integer, listed_lines


class Video(NamedTuple):
    path: str
    number: int  # its count of frames, or the first one to read
    labels: tuple[int, ...]
    shots: tuple[tuple[int, int], ...] = ()  # the first and the last frame of each


def read_videos(path: str, number: str | None, classes: int | None = None) -> list[Video]:
    """`number` names what stands before the label. With `classes`, a line may list several."""
    if not path:
        raise DefinitionError("give the list of videos as its source")
    if not Path(path).exists():
        raise missing_file(path)
    videos, columns = [], 2 if number else 1
    for line_number, line in listed_lines(path):
        name, *words = line.rsplit(None, columns)
        if len(words) == columns:
            given = as_integer(words[0]) if number else 0
            listed = words[-1].rstrip(",").split(",") if classes else words[-1:]
            labels = [label for label in map(as_integer, listed) if label is not None]
            in_range = not classes or all(0 <= label < classes for label in labels)
            if given is not None and given >= 0 and len(labels) == len(listed) and in_range:
                videos.append(Video(name, given, tuple(labels)))
                continue
        label = f"labels below {classes}, between commas" if classes else "an integer label"
        needs = f"a path, {number} and {label}" if number else f"a path and {label}"
        raise FormatError(f"{path}:{line_number}: this line needs {needs}")
    if not videos:
        raise FormatError(f"{path}: this list is empty; write a video on each line")
    return videos

"""From fractions of the net's input back to the pixels of the original images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .....errors import DefinitionError, FormatError
from .....formats.files import read_text, require_file
from .....formats.schema import Message, enum_name


def read_name_sizes(path: str) -> tuple[list[str], list[tuple[int, int]]]:
    """The names in a `name_size_file`, and their heights and widths."""
    require_file(path, "a name_size_file, which `torchcaffe get_image_size` writes")
    names, sizes = [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (words := line.strip().rsplit(maxsplit=2)):
            continue
        sides = [int(word) for word in words[1:] if word.isdecimal() and len(word) < 10]
        if len(sides) != 2 or 0 in sides:
            raise FormatError(f"{path}:{number}: give a name, then a height and a width above 0")
        names.append(words[0])
        sizes.append((sides[0], sides[1]))
    return names, sizes


@dataclass(frozen=True)
class Resizing:
    """What the data layer did to an image, as far as its boxes show it. Pairs go across first."""

    padded_to: tuple[int, int] | None = None
    scale: tuple[int, int] | None = None  # boxes are fractions of this, and not of the image

    @classmethod
    def of(cls, settings: Message) -> "Resizing":
        """From a ResizeParameter."""
        mode = enum_name(settings, "resize_mode")
        if mode == "FIT_LARGE_SIZE_AND_PAD":
            if not (settings.width and settings.height):
                raise DefinitionError("give resize_param a height and a width")
            return cls(padded_to=(settings.width, settings.height))
        if mode == "FIT_SMALL_SIZE" and settings.width_scale and settings.height_scale:
            return cls(scale=(settings.width_scale, settings.height_scale))
        return cls()

    def to_pixels(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        """Rows of corners, clipped to their images, for which `sizes` has heights and widths."""
        ends = sizes.flip(1).repeat(1, 2).to(boxes)
        if self.scale:
            return torch.minimum(boxes * boxes.new_tensor(self.scale * 2), ends).clamp(min=0)
        if self.padded_to:
            boxes = _without_padding(boxes, ends[:, 0] / ends[:, 1], *self.padded_to)
        return boxes.clamp(0, 1) * ends


def _without_padding(boxes: Tensor, aspects: Tensor, width: int, height: int) -> Tensor:
    """A box that lies wholly in the padding stays as it is."""
    whole = boxes.new_tensor([width, height])
    is_wide = aspects > whole[0] / whole[1]
    used = torch.stack([whole[1] * aspects, whole[0] / aspects], 1)
    low = ((whole - used) / 2 / whole).where(torch.stack([~is_wide, is_wide], 1), 0)
    high = 1 - low
    meets = ((boxes[:, :2] < high) & (boxes[:, 2:] > low)).all(1, keepdim=True)
    return ((boxes - low.repeat(1, 2)) / (high - low).repeat(1, 2)).where(meets, boxes)

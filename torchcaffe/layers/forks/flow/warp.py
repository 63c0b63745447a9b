"""FlowNet's FlowWarp, and the two layers named Warp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, count, require_axes, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message, enum_name
from ...base import Diffs, Layer
from ...context import Context
from ...forms import Form
from ...plain import flow as plain
from ...registry import fork_layer
from ..choices import StoredBlobs, fork_clue, fork_option


class _Warping(Layer):
    """Bilinear sampling. `plain.Warp` explains the settings."""

    bottom_count = (2, 2)
    reads_inputs = True
    allows_in_place = False

    _by_offsets = True
    _edge: str
    _nan_outside = False

    def reshape(self, image: Shape, points: Shape) -> list[Shape]:
        require_axes(image, 4)
        if points != (image[0], 2, *image[2:]) or not count(image[1:]):
            raise ShapeError(
                f"the second bottom must have an x and a y for each pixel of {show(image)}, but "
                f"has shape {show(points)}"
            )
        return [image]

    def forward(self, ctx: Context, image: Tensor, points: Tensor) -> Tensor:
        return plain.warp(image, self._absolute(points), self._edge, self._nan_outside)

    def _absolute(self, points: Tensor) -> Tensor:
        return points + plain.pixel_grid(points) if self._by_offsets else points

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        image, points = ctx.inputs
        x, y = self._absolute(points).unbind(1)
        if self._edge != "fade":
            inside = plain.is_inside(image, x, y, self._edge)
            x, y, g = x.where(inside, -2), y.where(inside, -2), g.where(inside[:, None], 0)
        g = g.permute(0, 2, 3, 1).flatten(0, 2)
        return [
            self._image_diff(image, x, y, g) if ctx.needs[0] else None,
            self._points_diff(image, x, y, g) if ctx.needs[1] else None,
        ]

    def _image_diff(self, image: Tensor, x: Tensor, y: Tensor, g: Tensor) -> Tensor:
        items, channels, height, width = image.shape
        diff = g.new_zeros(items * (height + 2) * (width + 2), channels)
        for index, weight in plain.corners(image, x, y, self._edge):
            diff = diff.index_add(0, index, g * weight)
        return diff.view(items, height + 2, width + 2, channels)[:, 1:-1, 1:-1].permute(0, 3, 1, 2)

    def _points_diff(self, image: Tensor, x: Tensor, y: Tensor, g: Tensor) -> Tensor:
        pixels, (height, width) = plain.bordered_pixels(image), image.shape[2:]

        def at(column: Tensor, row: Tensor) -> Tensor:
            values = pixels.index_select(0, plain.pixel_index(image, column, row))
            return (values * g).sum(1).view_as(x)

        left, right, x_factor = self._slope(x, width)
        top, bottom, y_factor = self._slope(y, height)
        rows = y.floor(), plain.next_pixel(y, height, self._edge)
        columns = x.floor(), plain.next_pixel(x, width, self._edge)
        upper, lower = (at(right, row) - at(left, row) for row in rows)
        before, after = (at(column, bottom) - at(column, top) for column in columns)
        across, down = upper.lerp(lower, y - rows[0]), before.lerp(after, x - columns[0])
        return torch.stack([across * x_factor, down * y_factor], 1)

    def _slope(self, at: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor | int]:
        """Along one axis: two pixels, and what turns their difference into the slope."""
        return at.floor(), plain.next_pixel(at, size, self._edge), 1

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.Warp(self._by_offsets, self._edge, self._nan_outside)


@fork_layer("FlowWarp", block="flow_warp_param")
class FlowWarp(_Warping):
    """FlowNet's: samples a picture at each pixel plus its flow; outside, `fill_value`."""

    _edge = "stay"

    def __init__(self, spec: Message) -> None:
        self.fill_value = enum_name(spec.flow_warp_param, "fill_value")
        self._nan_outside = self.fill_value == "NOT_A_NUMBER"


@fork_layer("Warp", block="warp_param")
class Warp(_Warping):
    """LiteFlowNet's: samples a picture at absolute points; pixels outside it are 0."""

    _by_offsets, _edge = False, "fade"

    def __init__(self, spec: Message) -> None:
        if not spec.warp_param.HasField("by_offsets"):
            raise DefinitionError(
                "the net does not tell what its second bottom holds; choose the fork option "
                "'liteflownet_warp' for absolute points, or 'pwc_warp' for offsets"
            )


@fork_layer("Warp", lambda spec: spec.warp_param.by_offsets)
class OffsetWarp(_Warping):
    """PWC-Net's: samples a picture at each pixel plus its flow; points outside it give 0."""

    writes_all_diffs = True
    _edge = "cut"

    def _slope(self, at: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor | int]:
        """On a pixel, the mean of the slopes on its two sides."""
        is_whole = (at == at.floor()).to(at.dtype)
        before, after = at.floor() - is_whole, at.ceil() + is_whole
        return before.clamp(min=0), after.clamp(max=size - 1), 1 - is_whole / 2


@fork_option("liteflownet_warp", "Warp takes absolute points, as in LiteFlowNet", ["pwc_warp"])
def _by_points(layer: Message) -> None:
    if layer.type == "Warp":
        layer.warp_param.by_offsets = False


@fork_option("pwc_warp", "Warp takes offsets from each pixel, as in PWC-Net")
def _by_offsets(layer: Message) -> None:
    if layer.type == "Warp":
        layer.warp_param.by_offsets = True


@fork_clue("Warp")
def _tell_warps_apart(net: Message, stored: StoredBlobs) -> None:
    """Only LiteFlowNet has Grid. And a convolution, which is the same everywhere, gives offsets."""
    undecided = [x for x in net.layer if x.type == "Warp" and not x.warp_param.ListFields()]
    convolved: set[str] = set()
    takes_offsets = False
    for layer in net.layer:
        takes_offsets |= layer.type == "Warp" and not convolved.isdisjoint(layer.bottom[1:])
        only_scales = layer.type == "Eltwise" and convolved.issuperset(layer.bottom)
        if only_scales or layer.convolution_param.num_output:
            convolved.update(layer.top)
        else:
            convolved.difference_update(layer.top)
    has_grid = any(layer.type == "Grid" for layer in net.layer)
    for layer in undecided if has_grid or takes_offsets else ():
        layer.warp_param.by_offsets = not has_grid

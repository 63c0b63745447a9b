"""Layers that only move values: Squeeze, Pad, and blocks to and from channels or the batch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from .....core.shapes import Shape, canonical_axis, count, require_axes, show
from .....errors import DefinitionError, ShapeError
from .....formats.schema import Message
from ....base import Layer
from ....context import Context
from ....forms import Form
from ....helpers import copied
from ....plain.vendors import BatchToSpace, SpaceToBatch, batch_to_blocks, blocks_to_batch
from ....registry import fork_layer
from .sides import undone


class _Moves(Layer):
    allows_in_place = False
    mixed_precision = "any"


@fork_layer("Squeeze", block="squeeze_param")
class Squeeze(_Moves):
    """Synopsys': drops the axes of size 1 in `axis`; with none given, all of them."""

    shares_data = only_moves_values = True
    shares_diff = "from backward"

    def __init__(self, spec: Message) -> None:
        self.axis: Shape = tuple(spec.squeeze_param.axis)

    def reshape(self, x: Shape) -> list[Shape]:
        if not self.axis:
            return [tuple(size for size in x if size != 1)]
        axes = self._axes(x)
        if any(x[axis] != 1 for axis in axes):
            raise ShapeError(f"axes {show(self.axis)} must have size 1, but the shape is {show(x)}")
        return [tuple(size for axis, size in enumerate(x) if axis not in axes)]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.reshape(self.reshape(x.shape)[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        axes = self._axes(bottoms[0])
        return (lambda x: x.squeeze(axes)) if axes else (lambda x: x.squeeze())

    def _axes(self, x: Shape) -> Shape:
        return tuple(sorted({canonical_axis(axis, x) for axis in self.axis}))


@fork_layer("Pad", block="pad_param")
class Pad(_Moves):
    """Synopsys': `paddings` has what comes before and after each axis."""

    makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self.paddings: Shape = tuple(spec.pad_param.paddings)
        self.constant_values: float = spec.pad_param.constant_values

    def reshape(self, x: Shape) -> list[Shape]:
        if len(self.paddings) != 2 * len(x):
            raise ShapeError(f"give two paddings for each axis of shape {show(x)}")
        return [tuple(size + sum(self.paddings[2 * i : 2 * i + 2]) for i, size in enumerate(x))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return F.pad(x, _from_the_end(self.paddings, x.dim()), value=self.constant_values)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return F.pad(g, undone(_from_the_end(self.paddings, g.dim())))

    def top_bound(self, largest: float) -> float:
        return max(largest, abs(self.constant_values))

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        margins, value = _from_the_end(self.paddings, len(bottoms[0])), self.constant_values
        return lambda x: F.pad(x, margins, value=value)


@fork_layer("DepthToSpace", block="depth_to_space_param")
class DepthToSpace(_Moves):
    """Synopsys': spreads channels over squares, in the order of TensorFlow or, as "CRD", torch."""

    only_moves_values = True

    def __init__(self, spec: Message) -> None:
        self.block_size: int = spec.depth_to_space_param.block_size
        self.data_format: str = spec.depth_to_space_param.data_format
        if self.block_size < 1:
            raise DefinitionError("give a block_size above 0")
        if self.data_format not in _BLOCK_ORDERS:
            raise DefinitionError('data_format must be "NHWC", "NCHW", "DCR" or "CRD"')

    def reshape(self, x: Shape) -> list[Shape]:
        require_axes(x, 4)
        side, axis = self.block_size, 3 if self.data_format == "NHWC" else 1
        if x[axis] % side**2:
            raise ShapeError(f"axis {axis} of shape {show(x)} is no multiple of {side**2}")
        return [(x[0], *(x[i] // side**2 if i == axis else x[i] * side for i in (1, 2, 3)))]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if self.data_format == "CRD":
            return copied(x) if self.block_size == 1 else F.pixel_shuffle(x, self.block_size)
        return copied(x) if self.block_size == 1 else self._spread(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        x, side, order = ctx.shapes[0], self.block_size, _BLOCK_ORDERS[self.data_format]
        if self.data_format == "CRD":
            return F.pixel_unshuffle(g, side)
        axis = 3 if self.data_format == "NHWC" else 1
        split = (*x[:axis], side, side, x[axis] // side**2, *x[axis + 1 :])
        return (
            g.reshape([split[i] for i in order]).permute([*map(order.index, range(6))]).reshape(x)
        )

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        if self.data_format == "CRD":
            return nn.PixelShuffle(self.block_size)
        return lambda x: self._spread(x)

    def _spread(self, x: Tensor) -> Tensor:
        axis, first = (3, 1) if self.data_format == "NHWC" else (1, 2)
        blocks = x.unflatten(axis, (self.block_size, self.block_size, -1))
        rows = blocks.permute(_BLOCK_ORDERS[self.data_format]).flatten(first, first + 1)
        return rows.flatten(first + 1, first + 2)


# The top's axes, once the bottom's channels are split in three.
_BLOCK_ORDERS = {
    "NHWC": (0, 1, 3, 2, 4, 5),
    "NCHW": (0, 3, 4, 1, 5, 2),
    "DCR": (0, 3, 4, 1, 5, 2),
    "CRD": (0, 1, 4, 2, 5, 3),
}


@fork_layer("Reshape", lambda spec: spec.reshape_param.pixelshuffler != 1)
class PixelShuffler(DepthToSpace):
    """Synopsys' `pixelshuffler`, which is torch's pixel shuffle. No other setting counts."""

    def __init__(self, spec: Message) -> None:
        self.block_size, self.data_format = spec.reshape_param.pixelshuffler, "CRD"
        if self.block_size < 1:
            raise DefinitionError("pixelshuffler must be above 0")


class _Blocks(_Moves):
    """Its blocks and margins are on the axes from 1 on."""

    def __init__(self, block_shape: Sequence[int], margins: Sequence[int], name: str) -> None:
        self.block_shape: Shape = tuple(block_shape)
        self.margins: Shape = tuple(margins)
        if 0 in block_shape or len(margins) != 2 * len(block_shape):
            raise DefinitionError(f"give two {name} for each block_shape, which must be above 0")

    def _sides(self, x: Shape) -> list[tuple[int, int, int]]:
        """The size, the block and the sum of the margins, on each axis that has blocks."""
        if len(x) <= len(self.block_shape):
            raise ShapeError(f"shape {show(x)} has too few axes for {show(self.block_shape)}")
        sums = map(sum, zip(self.margins[::2], self.margins[1::2], strict=True))
        return list(zip(x[1:], self.block_shape, sums, strict=False))

    def _pads(self, rank: int) -> list[int]:
        return _from_the_end((0, 0, *self.margins), rank)

    def _to_batch(self, x: Tensor) -> Tensor:
        return blocks_to_batch(F.pad(x, self._pads(x.dim())), list(self.block_shape))

    def _to_space(self, x: Tensor) -> Tensor:
        return F.pad(batch_to_blocks(x, list(self.block_shape)), undone(self._pads(x.dim())))


@fork_layer("SpaceToBatchND", block="space_to_batch_nd_param")
class SpaceToBatchND(_Blocks):
    """Synopsys', as in TensorFlow: pads, then makes an item of each position within a block."""

    def __init__(self, spec: Message) -> None:
        settings = spec.space_to_batch_nd_param
        super().__init__(settings.block_shape, settings.paddings, "paddings")

    def reshape(self, x: Shape) -> list[Shape]:
        sides = self._sides(x)
        if any((size + margin) % block for size, block, margin in sides):
            raise ShapeError(f"padded, shape {show(x)} is no multiple of {show(self.block_shape)}")
        sizes = [(size + margin) // block for size, block, margin in sides]
        return [(x[0] * count(self.block_shape), *sizes, *x[1 + len(sizes) :])]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return self._to_batch(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return self._to_space(g)

    def top_bound(self, largest: float) -> float:
        return largest

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        margins = self._pads(len(bottoms[0]))
        return [lambda x: F.pad(x, margins), SpaceToBatch(self.block_shape)]


@fork_layer("BatchToSpaceND", block="batch_to_space_nd_param")
class BatchToSpaceND(_Blocks):
    """Synopsys', as in TensorFlow: the inverse of SpaceToBatchND."""

    only_moves_values = True

    def __init__(self, spec: Message) -> None:
        settings = spec.batch_to_space_nd_param
        super().__init__(settings.block_shape, settings.crops, "crops")

    def reshape(self, x: Shape) -> list[Shape]:
        sizes = [size * block - margin for size, block, margin in self._sides(x)]
        if x[0] % count(self.block_shape) or min(sizes, default=0) < 0:
            raise ShapeError(
                f"shape {show(x)} does not fill blocks of {show(self.block_shape)} with crops "
                f"{show(self.margins)}"
            )
        return [(x[0] // count(self.block_shape), *sizes, *x[1 + len(sizes) :])]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return self._to_space(x)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return self._to_batch(g)

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        margins = undone(self._pads(len(bottoms[0])))
        return [BatchToSpace(self.block_shape), lambda x: F.pad(x, margins)]


def _from_the_end(pairs: Shape, rank: int) -> list[int]:
    """Margins for the first axes, as `F.pad` takes them."""
    pairs += (0,) * (2 * rank - len(pairs))
    return [pairs[2 * axis + side] for axis in reversed(range(rank)) for side in (0, 1)]

"""Convolutions over 0, or 4 and more, spatial axes, for which torch has no kernel."""

from collections.abc import Sequence

from torch import Tensor

from ...core.shapes import Shape, count
from ...kernels.convolution import Sliding
from .convolution_geometry import Geometry


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, how: Sliding
) -> Tensor:
    if how.transposed:
        y = _scatter(x, weight, geometry, how.groups, geometry.transposed_size(x.shape[2:]))
    else:
        y = _gather(x, weight, geometry, how.groups)
    return y if bias is None else y + bias.view(-1, *[1] * len(geometry.kernel))


def gradients(
    g: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, how: Sliding, mask: Sequence[bool]
) -> Sequence[Tensor]:
    dx = dw = db = g
    if mask[0] and how.transposed:
        dx = _gather(g, weight, geometry, how.groups)
    elif mask[0]:
        dx = _scatter(g, weight, geometry, how.groups, x.shape[2:])
    if mask[1]:
        image, values = (g, x) if how.transposed else (x, g)
        products = _grouped(values, how.groups) @ _grouped(geometry.im2col(image), how.groups).mT
        dw = products.sum(0).view(weight.shape)
    if mask[2]:
        db = g.sum([0, *range(2, g.dim())])
    return dx, dw, db


def _gather(image: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    columns = geometry.im2col(image)
    product = _matrices(weight, groups) @ _grouped(columns, groups)
    return product.reshape(image.shape[0], weight.shape[0], *columns.shape[2:])


def _scatter(
    values: Tensor, weight: Tensor, geometry: Geometry, groups: int, size: Shape
) -> Tensor:
    columns = _matrices(weight, groups).mT @ _grouped(values, groups)
    return geometry.col2im(columns.flatten(1, 2), size)


def _matrices(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, weight.shape[0] // groups, -1)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, count(x.shape[2:]))

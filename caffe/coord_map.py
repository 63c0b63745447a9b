"""How positions in one top of a NetSpec relate to positions in another.

A map is `(axis, scale, shift)`, and takes position x to `scale * x + shift` on the axes after
`axis`. Scale and shift hold one value, or one for each of these axes. An axis of None fits any.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchcaffe.core.arrays import Array

from .net_spec import Function, Top, layers

__all__ = [
    "PASS_THROUGH_LAYERS",
    "AxisMismatchException",
    "UndefinedMapException",
    "compose",
    "conv_params",
    "coord_map",
    "coord_map_from_to",
    "crop",
    "crop_params",
    "inverse",
]

Map = tuple[int | None, Any, Any]

# Types that move nothing. Scripts append their own.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BatchNorm", "Bias", "BNLL", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN"),
    *("MVN", "Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Split", "TanH", "Threshold"),
]

_IDENTITY: Map = (None, 1, 0)
_PER_AXIS_FIELDS = {f"{stem}_{axis}" for stem in ("kernel", "stride", "pad") for axis in "hw"}


class UndefinedMapException(Exception):
    """Positions in a layer's top do not correspond to positions in its bottom."""


class AxisMismatchException(Exception):
    """Two maps disagree on which axes are spatial."""


def conv_params(fn: Function) -> tuple[int, Array, Array, Array]:
    """A sliding window's axis, stride, extent (with dilation) and padding."""
    given = _settings(fn, "pooling_param" if fn.type_name == "Pooling" else "convolution_param")
    if "kernel_size" not in given:
        raise KeyError(f"a {fn.type_name} layer can be mapped only if it gives kernel_size")
    if per_axis := sorted(given.keys() & _PER_AXIS_FIELDS):
        raise AssertionError(
            f"{', '.join(per_axis)} cannot be mapped; use kernel_size, stride, pad"
        )
    kernel, stride, dilation = (
        np.atleast_1d(given.get(name, 1)) for name in ("kernel_size", "stride", "dilation")
    )
    extent = dilation * (kernel - 1) + 1
    return given.get("axis", 1), stride, extent, np.atleast_1d(given.get("pad", 0))


def crop_params(fn: Function) -> tuple[int, Array]:
    """A Crop layer's first axis, and its offsets."""
    given = _settings(fn, "crop_param")
    return given.get("axis", 2), np.atleast_1d(given.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    if fn.type_name in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        axis, stride, extent, pad = conv_params(fn)
        first_centre = (extent - 1) / 2 - pad
        if fn.type_name == "Deconvolution":
            return axis, stride, first_centre
        return axis, 1 / stride, (0 - first_centre) / stride  # a bare minus would give -0.0
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    raise UndefinedMapException(f"a {fn.type_name} layer has no coordinate map")


def compose(base_map: Map, next_map: Map) -> Map:
    """The map that applies `next_map`, and then `base_map`."""
    axis, scale, shift = base_map
    inner_axis, inner_scale, inner_shift = next_map
    if None not in (axis, inner_axis) and axis != inner_axis:
        raise AxisMismatchException(f"one map starts after axis {axis}, the other {inner_axis}")
    return inner_axis if axis is None else axis, scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map from one top to another, by way of a top that both are computed from."""
    into_source = dict(_ancestors(top_from))
    for ancestor, into_target in _ancestors(top_to):
        if ancestor in into_source:
            return compose(into_target, inverse(into_source[ancestor]))
    raise RuntimeError("no path of layers that keep positions leads to both tops")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts out of `top_from` the part that lines up with `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(shift)
    if np.any(scale != 1):
        raise AssertionError(f"the tops differ in resolution, by a factor of {scale}")
    if np.any(offsets < 0):
        raise AssertionError(f"the crop would start outside its top, at {offsets}; add padding")
    if np.any(offsets % 1):
        raise AssertionError(f"the crop would start between pixels, at {offsets}")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offsets.astype(int).tolist()}
    return layers.Crop(top_from, top_to, crop_param=settings)


def _settings(layer: Function, block: str) -> dict[str, Any]:
    return {**layer.params, **layer.params.get(block, {})}


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """`top` and what it is computed from, nearest first, each with its map into `top`."""
    maps, queue = {top: _IDENTITY}, deque([top])
    while queue:
        current = queue.popleft()
        yield current, maps[current]
        layer = current.fn
        # Crop's second bottom gives only a size.
        bottoms = layer.inputs[:1] if layer.type_name == "Crop" else layer.inputs
        for bottom in bottoms:
            if bottom not in maps:
                try:
                    maps[bottom] = compose(maps[current], coord_map(layer))
                except UndefinedMapException:
                    break
                queue.append(bottom)

"""Winograd's convolution on the CPU, for weights that never change.

A tile of the top takes one product for each cell of the bottom's tile, not one for each of its own
cells and each tap: 36 for 144, with a 3x3 kernel. Both transforms are weighted sums of whole
pixels, which is what `embedding_bag` computes, padding and cropping included. The products are
one grouped 1x1 convolution. A NaN would spread over its tile, so the bottom must be finite.
"""

import itertools
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.shapes import Shape, count
from . import onednn
from .convolution import Sliding
from .onednn import Kernel, Rectifier

# By a tile's side, where the polynomials are sampled, besides infinity. These round the least.
_POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
_CHANNEL_STEP = 8  # oneDNN's grouped kernels want whole vectors
_VALUES_AT_ONCE = 2**20  # of transformed tiles, so that they stay in the cache
_LEAST_TILES = 96  # at once, to pay for reading the weights

# Costs, in multiply-adds of a direct convolution.
_WEIGHT_COST, _CALL_COST, _TERM_COST, _TERM_VALUE_COST = 17, 2**21, 60, 1.2


class Axis(NamedTuple):
    """A tile along one axis."""

    side: int
    taps: int

    @property
    def step(self) -> int:
        return self.side - self.taps + 1


Tile = tuple[Axis, Axis]


class _Span(NamedTuple):
    """The tiles that cover part of one axis."""

    axis: Axis
    tiles: int
    pad: int  # before the bottom's cells
    bottom: int
    top: int


def best_tile(x: Shape, weight: Tensor, how: Sliding) -> Tile | None:
    """The quickest tile, if any beats a direct convolution."""
    outputs, channels, *kernel = weight.shape
    if how.stride != (1, 1) or how.dilation != (1, 1) or weight.dtype != torch.float32:
        return None
    if channels % _CHANNEL_STEP or outputs // how.groups % _CHANNEL_STEP or not _has_fast_sums():
        return None
    sizes, pairs = _top_sizes(x, kernel, how.pad), outputs * channels
    threads = torch.get_num_threads()
    weight_cost = _WEIGHT_COST * max(1, threads / 4)  # the threads share one memory

    def products(positions: int, weights: int) -> float:
        return weights * float(np.hypot(positions, weight_cost))

    def cost(tile: Tile) -> float:
        tiles = x[0] * count([-(-size // a.step) for size, a in zip(sizes, tile, strict=True)])
        cells = tile[0].side * tile[1].side
        inward = tiles * cells * count([_terms(_transforms(a).inward)[0].shape[1] for a in tile])
        outward = x[0] * count(
            [*sizes, *(_terms(_transforms(a).outward)[0].shape[1] for a in tile)]
        )
        sums = inward * (_TERM_COST + _TERM_VALUE_COST * x[1])
        sums += outward * (_TERM_COST + _TERM_VALUE_COST * outputs)
        return 1.15 * products(tiles, cells * pairs) + sums + _CALL_COST * threads

    tiles: list[Tile] = list(itertools.product(_axes(kernel[0]), _axes(kernel[1])))
    best = min(tiles, key=cost, default=None)
    direct = products(x[0] * count(sizes), weight.numel())
    return best if best is not None and cost(best) < 0.85 * direct else None


def convolution(
    weight: Tensor, bias: Tensor, how: Sliding, x: Shape, tile: Tile, ending: Rectifier | None
) -> Kernel:
    """A kernel of the bottom alone, for bottoms of that shape."""
    batch, channels, height, width = x
    outputs, cells = len(weight), tile[0].side * tile[1].side
    top_height, top_width = _top_sizes(x, [axis.taps for axis in tile], how.pad)
    across = _Span(tile[1], -(-top_width // tile[1].step), how.pad[1], width, top_width)
    down = -(-top_height // tile[0].step)

    # Each part is some whole items, or a band of one. All have as many tiles.
    wanted = max(_LEAST_TILES, _VALUES_AT_ONCE // (cells * (channels + outputs)))
    each = down * across.tiles
    items = max(n for n in range(1, max(1, min(batch, 2 * wanted // each)) + 1) if batch % n == 0)
    band = -(-down // max(1, min(down, round(each / wanted))))
    multiply = _products(weight, bias, how.groups, tile, items * band * across.tiles)

    parts = []
    for row in range(0, top_height, band * tile[0].step):
        end = min(top_height, row + band * tile[0].step)
        start = row - how.pad[0]
        first = min(max(start, 0), height - 1)
        last = max(first + 1, min(height, end - how.pad[0] + tile[0].taps - 1))
        rows = _Span(tile[0], band, first - start, last - first, end - row)
        parts.append((slice(first, last), slice(row, end), *_sums(items, rows, across)))
    rectify = _rectifier(ending)

    def convolve(_: object, x: Tensor, *unused: Tensor) -> Tensor:
        x = onednn.channels_last(x).permute(0, 2, 3, 1)
        if items == batch and len(parts) == 1:
            *_, inward, outward = parts[0]
            y = outward(multiply(inward(x.view(-1, channels))))
            return rectify(y, y).view(batch, top_height, top_width, outputs).permute(0, 3, 1, 2)
        y = x.new_empty(batch, top_height, top_width, outputs)
        for item in range(0, batch, items):
            for bottom_rows, top_rows, inward, outward in parts:
                pixels = x[item : item + items, bottom_rows].view(-1, channels)
                place = y[item : item + items, top_rows].view(-1, outputs)
                rectify(outward(multiply(inward(pixels))), place)
        return y.permute(0, 3, 1, 2)

    return convolve


@cache
def _has_fast_sums() -> bool:
    """Elsewhere `embedding_bag` has no generated kernel."""
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and "fbgemm" in torch.backends.quantized.supported_engines


def _top_sizes(x: Shape, kernel: list[int], pad: Shape) -> list[int]:
    return [size + 2 * p - taps + 1 for size, taps, p in zip(x[2:], kernel, pad, strict=True)]


def _axes(taps: int) -> list[Axis]:
    """Steps over 4 would round too much."""
    return [Axis(1, 1)] if taps == 1 else [Axis(n, taps) for n in _POINTS if 1 <= n - taps <= 3]


class _Transforms(NamedTuple):
    inward: np.ndarray  # (side, side)
    of_kernel: np.ndarray  # (side, taps)
    outward: np.ndarray  # (step, side)


@cache
def _transforms(axis: Axis) -> _Transforms:
    """Toom and Cook's product of polynomials, transposed."""

    def sampling(coefficients: int) -> np.ndarray:
        finite = np.vander(np.array(_POINTS[axis.side], float), coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    inward = np.linalg.inv(sampling(axis.side)).T.round(12)
    return _Transforms(inward, sampling(axis.taps), sampling(axis.step).T)


def _products(
    weight: Tensor, bias: Tensor, groups: int, tile: Tile, tiles: int
) -> Callable[[Tensor], Tensor]:
    """From a row for each cell of each tile to another. The outward sums make its bias ours."""
    down, across = map(_transforms, tile)
    of_kernel = weight.new_tensor(np.kron(down.of_kernel, across.of_kernel))
    outward = np.kron(down.outward, across.outward)
    of_bias = weight.new_tensor(np.linalg.pinv(outward).sum(1))
    cells, (outputs, channels) = len(of_kernel), weight.shape[:2]
    weights = (of_kernel @ weight.reshape(outputs * channels, -1).T).view(-1, channels, 1, 1)
    shape = (1, cells * groups * channels, 1, tiles)
    settings = ((0, 0), (1, 1), (1, 1), cells * groups)
    biases = of_bias.outer(bias).flatten()
    convolve = onednn.packed_convolution(weights, biases, settings, shape, None, False, False)
    strides = (count(shape), 1, count(shape), shape[1])
    top = (tiles * cells, outputs), (outputs, 1)
    return lambda rows: convolve(None, rows.as_strided(shape, strides)).as_strided(*top)


def _terms(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns and the factors of each row's terms, as many for each."""
    most = np.count_nonzero(matrix, axis=1).max()
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :most]
    return columns, np.take_along_axis(matrix, columns, axis=1)


_Terms = tuple[np.ndarray, np.ndarray]  # which rows, and their factors
_Sums = Callable[[Tensor], Tensor]


@lru_cache(maxsize=32)
def _sums(items: int, down: _Span, across: _Span) -> tuple[_Sums, _Sums]:
    """The inward and the outward transform. Layers of one size share them."""
    cells = down.axis.side * across.axis.side
    pixels, tiles = down.bottom * across.bottom, down.tiles * across.tiles
    inward = _bags(items, pixels, _reads(down, across.bottom), _reads(across, 1))
    rows = _writes(down, across.tiles * cells, across.axis.side)
    return inward, _bags(items, tiles * cells, rows, _writes(across, cells, 1))


def _reads(span: _Span, stride: int) -> _Terms:
    """By tile, cell and term. The padding has factor 0."""
    columns, factors = _terms(_transforms(span.axis).inward)
    cells = np.arange(span.tiles)[:, None, None] * span.axis.step - span.pad + columns
    inside = cells.clip(0, span.bottom - 1)
    return inside * stride, factors * (inside == cells)


def _writes(span: _Span, tile_stride: int, cell_stride: int) -> _Terms:
    """By the top's cell, an axis of one, and term."""
    columns, factors = _terms(_transforms(span.axis).outward)
    tiles, cells = np.divmod(np.arange(span.top)[:, None], span.axis.step)
    return tiles[..., None] * tile_stride + columns[cells] * cell_stride, factors[cells]


def _bags(items: int, item_stride: int, down: _Terms, across: _Terms) -> _Sums:
    """Each sum has a term for each pair of one down and one across."""
    rows = [torch.from_numpy(x)[:, None, :, None, :, None] for x in down]
    columns = [torch.from_numpy(x)[:, None, :, None, :] for x in across]
    starts = torch.arange(items, dtype=torch.int32, device="cpu")[:, None] * item_stride
    indices = (starts + (rows[0].int() + columns[0].int()).flatten()).flatten()
    factors = (rows[1].float() * columns[1].float()).flatten().repeat(items)
    terms = down[0].shape[-1] * across[0].shape[-1]
    offsets = torch.arange(0, len(indices) + 1, terms, dtype=torch.int32, device="cpu")
    return lambda x: torch.embedding_bag(x, indices, offsets, False, 0, False, factors, True)[0]


def _rectifier(ending: Rectifier | None) -> Callable[[Tensor, Tensor], Tensor]:
    """From a tensor into another, or into itself."""
    if ending is None:
        return lambda y, place: y if place is y else place.copy_(y)
    if ending.slope:
        return lambda y, place: torch.ops.aten.leaky_relu.out(y, ending.slope, out=place)
    return lambda y, place: torch.clamp(y, 0, ending.ceiling, out=place)

"""Rules for pooling and resizing.

Runtimes disagree on `ceil_mode`, so each window that rounding up adds gets padding instead.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torchcaffe.layers.plain import pooling as plain
from torchcaffe.layers.plain.video import ClipAvgPool, overhang_factor

from .graph import Dim, Unwritable
from .layers import for_each_axis
from .values import Value, as_dim, graph, module_rule, op, ops, rule, vector


class _Windows(NamedTuple):
    kernel: list[int]
    stride: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, x: Value, axes: int, kernel: Any, stride: Any, pad: Any, ceil: bool) -> "_Windows":
        if x.ndim != axes + 2:
            raise Unwritable("a pooling needs a batch axis")
        sizes, steps, pads = (for_each_axis(n, axes) for n in (kernel, stride or kernel, pad))
        # The last window starts before the padding at the end.
        ends = [min(p + s - 1, k - 1) for k, s, p in zip(sizes, steps, pads, strict=True)]
        return cls(sizes, steps, pads, ends if ceil else pads).trimmed(x)

    @classmethod
    def of_margins(cls, x: Value, kernel: list[int], stride: list[int], pad: list[int]) -> Any:
        return cls(kernel, stride, pad[-2::-2], pad[::-2]).trimmed(x)

    def trimmed(self, x: Value) -> "_Windows":
        """At a fixed size: with even padding if that gives the same windows, or else the least."""
        ends = []
        for size, kernel, stride, before, after in zip(x.dims[2:], *self, strict=True):
            if isinstance(size, int):
                least = after - (before + size + after - kernel) % stride
                after = before if least <= before < least + stride else max(least, 0)
            ends.append(after)
        return self._replace(after=ends)

    def fit(self) -> bool:
        """Whether no window lies in the padding alone."""
        sides = zip(self.kernel, self.before, self.after, strict=True)
        return all(0 <= before < k and 0 <= after < k for k, before, after in sides)

    def settings(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "pads": self.before + self.after,
        }


def _max_pool(
    axes: int,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    with_indices: bool = False,
) -> Any:
    with_indices = with_indices or return_indices
    if set(for_each_axis(dilation, axes)) != {1}:
        raise Unwritable("its windows are dilated")
    if _are_free_tiles(kernel_size, stride, padding, ceil_mode) and not with_indices:
        return _tiles(x, *kernel_size).amax([3, 5])
    settings = _Windows.of(x, axes, kernel_size, stride, padding, ceil_mode).settings()
    if not with_indices:
        return op("MaxPool", x, **settings)
    y, index = ops("MaxPool", 2, x, **settings)
    return y, index % math.prod(x.shape[2:])  # ONNX counts through the whole batch


def _avg_pool(
    axes: int,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if _are_free_tiles(kernel_size, stride, padding, ceil_mode):
        return _tiles(x, *kernel_size).sum([3, 5]) / (divisor_override or math.prod(kernel_size))
    windows = _Windows.of(x, axes, kernel_size, stride, padding, ceil_mode)
    if divisor_override:
        means = op("AveragePool", x, count_include_pad=1, **windows.settings())
        return means * (math.prod(windows.kernel) / divisor_override)
    if count_include_pad:
        return _caffes_means(x, windows)
    return op("AveragePool", x, **windows.settings())


def _are_free_tiles(kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> bool:
    """SPP's windows lie side by side, and their size follows the input's."""
    is_free = isinstance(kernel, Sequence) and any(isinstance(size, Value) for size in kernel)
    if not is_free or padding or ceil_mode:
        return False
    return not stride or list(map(as_dim, stride)) == list(map(as_dim, kernel))


def _tiles(x: Any, height: Any, width: Any) -> Any:
    rows, columns = x.size(2) // height, x.size(3) // width
    x = x[:, :, : rows * height, : columns * width]
    return x.reshape(*x.shape[:2], rows, height, columns, width)


def _caffes_means(x: Value, windows: _Windows) -> Any:
    """Padding counts in the divisor, but overhang beyond it does not."""
    if not any(windows.before):
        return op("AveragePool", x, **windows.settings())
    y = op("AveragePool", x, count_include_pad=1, **windows.settings())
    if all(after <= before for before, after in zip(windows.before, windows.after, strict=True)):
        return y
    margins = [side for before in reversed(windows.before) for side in (before, before)]
    return y * overhang_factor(y, list(x.shape[2:]), windows.kernel, windows.stride, margins)


@module_rule(plain.AvgPool, ClipAvgPool)
def _pool_with_margins(module: Any, x: Value) -> Any:
    windows = _Windows.of_margins(x, module.kernel_size, module.stride, module.margins)
    return _caffes_means(x, windows) if windows.fit() else type(module).forward(module, x)


def _global_pool(kind: str, x: Value, output_size: Any, return_indices: bool = False) -> Any:
    sizes = [output_size] if isinstance(output_size, int) else output_size
    if set(sizes) != {1} or x.ndim != 4:
        raise Unwritable("ONNX has no adaptive pooling")
    if return_indices:
        return op(kind, x), x.flatten(2).argmax(2, keepdim=True).unsqueeze(3)
    return op(kind, x)


for _axes in (1, 2, 3):
    rule(getattr(F, f"max_pool{_axes}d"))(partial(_max_pool, _axes))
    rule(getattr(F, f"max_pool{_axes}d_with_indices"))(partial(_max_pool, _axes, with_indices=True))
    rule(getattr(F, f"avg_pool{_axes}d"))(partial(_avg_pool, _axes))
rule(F.adaptive_avg_pool2d)(partial(_global_pool, "GlobalAveragePool"))
rule(F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices)(
    partial(_global_pool, "GlobalMaxPool")
)


@rule(F.interpolate)
def _interpolate(
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if x.ndim != 4 or mode not in ("nearest", "bilinear"):
        raise Unwritable(f"{mode} resizing of {x.ndim} axes has no rule")
    given = scale_factor if size is None else size
    pair = list(given) if isinstance(given, Sequence) else [given] * 2
    if size is None:
        factors, pair = _whole(pair), [n * int(f) for n, f in zip(x.shape[2:], pair, strict=True)]
    else:
        factors = _whole([_ratio(as_dim(n), old) for n, old in zip(pair, x.dims[2:], strict=True)])
    if not factors and (size is None or mode == "nearest"):
        raise Unwritable("by a fraction, runtimes round positions in their own ways")
    dims = [*x.dims[:2], *map(as_dim, pair)]
    if dims == list(x.dims):
        return x
    grid = "asymmetric" if mode == "nearest" else "align_corners" if align_corners else "half_pixel"
    settings: dict[str, Any] = {"coordinate_transformation_mode": grid}
    settings |= {"mode": mode, "nearest_mode": "floor"} if mode == "nearest" else {"mode": "linear"}
    if antialias and not factors:
        if graph().opset < 18:
            raise Unwritable("to resize with smoothing takes opset 18")
        settings["antialias"] = 1
    unused = torch.empty(0) if graph().opset < 13 else None
    if factors:
        return op("Resize", x, unused, torch.tensor([1.0, 1.0, *factors]), dims=dims, **settings)
    return op("Resize", x, unused, unused, vector([*x.shape[:2], *pair]), dims=dims, **settings)


def _ratio(new: Dim, old: Dim) -> float:
    return new / old if isinstance(new, int) and isinstance(old, int) else math.nan


def _whole(factors: Sequence[float]) -> list[float]:
    return list(factors) if all(float(factor).is_integer() for factor in factors) else []

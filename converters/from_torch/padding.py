"""Padding, in each of torch's modes."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from .arithmetic import power
from .draft import Blob, Draft
from .rules import rule
from .shaping import join, narrow, reshape, spread, take


def pad_with_zeros(net: Draft, x: Blob, margins: Sequence[tuple[int, int]]) -> Blob:
    """`margins` has the amounts before and after each axis. Negative ones crop."""
    for axis, (before, after) in enumerate(margins):
        x = narrow(net, x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
    margins = [(max(before, 0), max(after, 0)) for before, after in margins]
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    padded = [axis for axis, margin in enumerate(margins) if any(margin)]
    if not padded:
        return x
    # Caffe slides over the axes after the channels, so add unit axes in front as needed.
    first = min(padded[0], 2)
    x = reshape(net, x, (*x.shape[:first], *[1] * (2 - first), *x.shape[first:]))
    kernel = torch.zeros([sum(margin) + 1 for margin in margins[first:]])
    kernel[tuple(before for before, _ in margins[first:])] = 1
    return reshape(net, spread(net, x, kernel, [1] * kernel.dim()), shape)


@rule("pad")
def _pad(
    net: Draft, x: Blob, amounts: Sequence[int], mode: str, value: float | None = None
) -> Blob:
    last = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    margins = [(0, 0)] * (len(x.shape) - len(last)) + last
    if mode == "constant" and not value:
        return pad_with_zeros(net, x, margins)
    for axis, (before, after) in enumerate(margins):
        if not (before or after):
            continue
        net.assume(x, [axis])
        if value:
            edge = power(net, narrow(net, x, axis, 0, 1), scale=0, shift=value)
            x = narrow(net, x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
            x = join(net, [*[edge] * before, x, *[edge] * after], axis)
        else:
            positions = torch.arange(x.shape[axis], dtype=torch.float64)[None]
            x = take(net, x, axis, F.pad(positions, (before, after), mode)[0].long().tolist())
    return x


rule("constant_pad_nd")(lambda net, x, amounts, value: _pad(net, x, amounts, "constant", value))
for _name, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    rule(*(f"{_name}_pad{n}d" for n in "123"))(partial(_pad, mode=_mode))

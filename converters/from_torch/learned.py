"""Operations with weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaffe.core.shapes import count, with_size

from .arithmetic import add, power
from .draft import FIXED, Blob, Draft, Inexpressible
from .padding import pad_with_zeros
from .rules import require_constant, rule
from .shaping import geometry, merged, narrow, reshape, with_rank

Sizes = Sequence[int]


def per_axis(values: Sizes | int, axes: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * (axes // len(values))


@rule("conv1d", "conv2d", "conv3d")
def _conv(
    net: Draft,
    x: Blob,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    pad: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Blob:
    require_constant(weight, bias)
    x, axes = with_rank(net, x, weight.dim()), weight.dim() - 2
    if isinstance(pad, str):
        pairs = zip(weight.shape[2:], per_axis(dilation, axes), strict=True)
        totals = [d * (k - 1) * (pad == "same") for k, d in pairs]
        x = pad_with_zeros(net, x, [(0, 0), (0, 0), *((0, total % 2) for total in totals)])
        pad = [total // 2 for total in totals]
    size = net.expected[-axes:]
    y = _sliding(net, "Convolution", x, weight, bias, stride, pad, dilation, groups, size)
    return reshape(net, y, net.expected)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(
    net: Draft,
    x: Blob,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    pad: Sizes,
    output_pad: Sizes,
    groups: int,
    dilation: Sizes,
) -> Blob:
    require_constant(weight, bias)
    x, axes = with_rank(net, x, weight.dim()), weight.dim() - 2
    pad, output_pad, dilation = (per_axis(values, axes) for values in (pad, output_pad, dilation))
    # Caffe has no output_padding. Pad less and crop the start; where there is too little padding
    # to give up, lengthen the kernel with zeros.
    kept = [max(p - extra, 0) for p, extra in zip(pad, output_pad, strict=True)]
    taps = [-(-max(output_pad[i] - pad[i], 0) // dilation[i]) for i in range(axes)]
    weight = F.pad(weight, [n for tap in reversed(taps) for n in (0, tap)])
    wanted = net.expected[-axes:]
    size = [
        wanted[i] - output_pad[i] + 2 * (pad[i] - kept[i]) + taps[i] * dilation[i]
        for i in range(axes)
    ]
    y = _sliding(net, "Deconvolution", x, weight, bias, stride, kept, dilation, groups, size)
    for i in range(axes):
        y = narrow(net, y, 2 + i, pad[i] - kept[i], pad[i] - kept[i] + wanted[i])
    return reshape(net, y, net.expected)


def _sliding(
    net: Draft,
    kind: str,
    x: Blob,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    groups: int,
    size: Sizes,
) -> Blob:
    channels = net.expected[-len(size) - 1]
    fields = {"stride": stride, "pad": pad, "dilation": dilation}
    settings = geometry(
        kernel_size=weight.shape[2:], **{name: per_axis(v, len(size)) for name, v in fields.items()}
    )
    settings |= {"num_output": channels, "bias_term": bias is not None}
    settings |= {"group": groups} if groups > 1 else {}
    weights = [weight] if bias is None else [weight, bias]
    shape = (x.shape[0], channels, *size)
    return net.add(kind, [x], shape, weights, main=True, convolution_param=settings)


@rule("linear")
def linear(net: Draft, x: Blob, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Blob:
    require_constant(weight, bias)
    if weight.dim() != 2:
        raise Inexpressible("its weight is not a matrix")
    settings = {"num_output": len(weight), "bias_term": bias is not None}
    settings |= {"axis": len(x.shape) - 1} if len(x.shape) != 2 else {}
    weights = [weight] if bias is None else [weight, bias.expand(len(weight))]
    shape = (*x.shape[:-1], len(weight))
    return net.add(
        "InnerProduct", [x], shape, weights, True, inner_product_param=settings, **options
    )


def mix(net: Draft, x: Blob, axis: int, matrix: Tensor) -> Blob:
    """Multiply along any one axis by a matrix that does not learn."""
    net.assume(x, [axis])
    if axis == len(x.shape) - 1:
        return linear(net, x, matrix, param=[FIXED])
    planes = x if (axis, len(x.shape)) == (1, 4) else merged(net, x, axis, axis + 1, axis + 2)
    settings = {"num_output": len(matrix), "kernel_size": [1], "bias_term": False}
    shape, weights = with_size(planes.shape, 1, len(matrix)), [matrix[..., None, None]]
    y = net.add("Convolution", [planes], shape, weights, convolution_param=settings, param=[FIXED])
    return reshape(net, y, with_size(x.shape, axis, len(matrix)), x.batch)


TWO_BLOBS = "Caffe has no matrix product of two blobs, and both factors depend on the input"


@rule("matmul", "mm", "bmm", "mv")
def _matmul(net: Draft, a: Blob | Tensor, b: Blob | Tensor) -> Blob:
    x, constant = (a, b) if isinstance(a, Blob) else (b, a)
    assert isinstance(x, Blob)
    if isinstance(constant, Blob):
        raise Inexpressible(TWO_BLOBS)
    matrices = constant.reshape(-1, *constant.shape[-2:])
    matrix = matrices[0]
    if not matrices.eq(matrix).all() or count(x.shape[:-2]) < len(matrices):
        raise Inexpressible("Caffe multiplies by one constant matrix, and this is a stack of them")
    if x is a:
        y = linear(net, x, matrix.T if matrix.dim() == 2 else matrix[None])
    else:
        y = mix(net, x, max(len(x.shape) - 2, 0), torch.atleast_2d(matrix))
    return reshape(net, y, net.expected)


@rule("addmm")
def _addmm(
    net: Draft, offset: Blob | Tensor, a: Blob | Tensor, b: Blob | Tensor, beta: float, alpha: float
) -> Blob:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return add(net, alpha * a @ b, offset, beta)
    return add(net, power(net, _matmul(net, a, b), scale=alpha), offset, beta)


@rule("prelu")
def _prelu(net: Draft, x: Blob, slopes: Tensor) -> Blob:
    require_constant(slopes)
    if not 2 <= len(x.shape) <= 4:  # the ranks that Caffe's PReLU takes
        x = reshape(net, x, (count(x.shape[:1]), count(x.shape[1:2]), count(x.shape[2:])))
    shared = slopes.numel() == 1
    weights = [slopes.reshape(()) if shared else slopes]
    y = net.add("PReLU", [x], None, weights, True, prelu_param={"channel_shared": shared})
    return reshape(net, y, net.expected)


@rule("embedding")
def _embedding(net: Draft, table: Tensor, indices: Blob, *options: Any) -> Blob:
    require_constant(table)
    settings = {"input_dim": table.shape[0], "num_output": table.shape[1], "bias_term": False}
    return net.add("Embed", [indices], net.expected, [table], True, embed_param=settings)

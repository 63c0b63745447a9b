"""Folds BatchNorm, Scale and Bias into the product before them, or else into each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..layers.base import per_channel
from ..layers.batch_norm import BatchNorm, statistics
from ..layers.convolution import Deconvolution
from ..layers.scale import Bias, Scale
from .kernels import Kernel, ShapeRule
from .product import Product
from .program import Op, Program

_Terms = tuple[Tensor, Tensor]  # a factor and an offset: one for each channel, or one for all


class Affine(Kernel):
    """A run of such layers, as one multiplication and addition."""

    makes_new_top = True
    factor: Tensor
    offset: Tensor

    def __init__(self, terms: _Terms, rules: Sequence[ShapeRule], like: Tensor) -> None:
        super().__init__()
        self.register_buffer("factor", terms[0].to(like))
        self.register_buffer("offset", terms[1].to(like))
        self._rules = rules

    def run(self, inputs: Sequence[Tensor], finite: bool) -> Sequence[Tensor]:
        (x,) = inputs
        for rule in self._rules:
            rule.top(x.shape)
        spare = self.spare and not torch.compiler.is_compiling()
        out = x if spare and x.dtype == self.factor.dtype else None
        offset, factor = per_channel(self.offset, x), per_channel(self.factor, x)
        return (torch.addcmul(offset, x, factor, out=out),)


def fold_affine(program: Program) -> None:
    readers, folded = program.sole_readers(), set[Op]()
    for op in program.ops:
        is_product = isinstance(op.kernel, Product)
        if op in folded or not (is_product or _terms(op)):
            continue
        run, total = [op], None if is_product else _terms(op)
        while (reader := readers.get(run[-1].outputs[0])) and (terms := _terms(reader)):
            total = (total[0] * terms[0], total[1] * terms[0] + terms[1]) if total else terms
            run.append(reader)
        if total is None or len(run) == 1:
            continue
        if isinstance(op.kernel, Product):
            _fold_into(op.kernel, *total)
        else:
            op.kernel = Affine(total, [ShapeRule(part.source) for part in run], program.like)
        op.outputs = run[-1].outputs
        folded.update(run[1:])
    program.remove(folded)


def _terms(op: Op) -> _Terms | None:
    """In float64, if the layer only scales and shifts each channel by stored numbers."""
    layer: object = op.layer
    if type(layer) not in (BatchNorm, Scale, Bias) or len(op.inputs) != 1:
        return None
    shapes = [shape for _, shape in op.source._params]
    blobs = [getattr(op.source, name).double().flatten() for name, _ in op.source._params]
    if isinstance(layer, BatchNorm):
        if not layer.uses_stored(bool(op.source._fixed_training)):
            return None
        mean, variance = statistics(*blobs)
        factor = (variance + layer.eps).rsqrt()
        return factor, -mean * factor
    assert isinstance(layer, Scale | Bias)
    if shapes[0] and (layer.axis != 1 or len(shapes[0]) > 1):
        return None
    if isinstance(layer, Bias):
        return torch.ones_like(blobs[0]), blobs[0]
    return blobs[0], blobs[1] if layer.bias_term else torch.zeros_like(blobs[0])


def _fold_into(product: Product, factor: Tensor, offset: Tensor) -> None:
    layer, weight = product.layer, product.weight
    factor = factor.expand(layer.num_output)
    bias = offset.expand_as(factor) if product.bias is None else product.bias * factor + offset
    product.bias, layer.bias_term = bias.to(weight).contiguous(), True
    if isinstance(layer, Deconvolution):  # its weights are (inputs, outputs of a group, ...)
        rows = weight.view(layer.group, -1, weight.shape[1], weight[0, 0].numel())
        rows.mul_(factor.to(weight).view(layer.group, 1, -1, 1))
    else:
        weight.mul_(factor.to(weight).view(-1, *[1] * (weight.dim() - 1)))

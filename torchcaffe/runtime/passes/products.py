"""Fuses a convolution or an inner product with the scaling, the sum and the ReLU after it."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.shapes import count
from ...kernels import convolution, onednn, winograd
from ...kernels.onednn import Kernel, Rectifier
from ...layers import Context
from ...layers.base import Product, Tops
from ..program import Program, Step
from ..unit import Unit
from .affine import Terms, affine_run
from .composite import Composite


class FusedProduct(Composite):
    """`activation(product(x) + other)`. Its parameters are a weight, a bias and perhaps a factor.

    The weight is the first part's own: the factor goes into it when a kernel is chosen.
    """

    makes_new_top = takes_any_layout = trusts_finite = True
    mixed_precision = "narrow"

    def __init__(
        self,
        parts: Sequence[Step],
        form: Product,
        adds: bool,
        activation: Unit | None,
        is_gauged: bool,
    ) -> None:
        super().__init__(parts)
        self._form, self._adds = form, adds
        self.needs_gauge = is_gauged and len(parts) > 1  # alone, a product hides no overflow
        self._activation = None if activation is None else activation.layer
        self._ending = None if activation is None else activation.layer.as_rectifier()

    def forward(self, ctx: Context, x: Tensor, *rest: Tensor) -> Tops:  # type: ignore[override]
        others, (weight, bias, *factor) = rest[: self._adds], rest[self._adds :]
        if self._needs_parts(ctx, x, weight):
            wide = self.units[0].tensors()[0].dtype
            return super().forward(ctx, *(bottom.to(wide) for bottom in (x, *others)))
        weight = folded(self._form, weight, *factor)
        if self._form.sliding is not None:
            y = convolution.convolve(x, weight, bias, self._form.sliding)
        else:
            y = F.linear(x.flatten(1), weight, bias)
        return self._finished(ctx, y, *others)

    def kernel(self, ctx: Context, x: Tensor, *rest: Tensor) -> Kernel | None:
        weight, bias, *factor = rest[self._adds :]
        if self._needs_parts(ctx, x, weight):
            return None
        sliding, weight = self._form.sliding, folded(self._form, weight, *factor)
        packs = self._suits_onednn(ctx, x, weight)
        if sliding is None and packs:
            return onednn.packed_linear(weight, bias, self._ending)
        if sliding is None:
            return lambda ctx, x, *_: self._finished(ctx, F.linear(x.flatten(1), weight, bias))
        if packs and ctx.finite and (tile := winograd.best_tile(x.shape, weight, sliding)):
            ending = None if self._adds else self._ending
            tiled = winograd.convolution(weight, bias, sliding, x.shape, tile, ending)
            if not self._adds:
                return tiled
            return lambda ctx, x, other, *_: self._finished(ctx, tiled(ctx, x), other)
        if packs and not self._adds and sliding.is_pointwise(weight.shape):
            return onednn.packed_pixels(weight, bias, x.shape, self._ending)
        if packs:
            settings = (sliding.pad, sliding.stride, sliding.dilation, sliding.groups)
            sum_into_spare = self._adds, 1 in ctx.spare
            return onednn.packed_convolution(
                weight, bias, settings, tuple(x.shape), self._ending, *sum_into_spare
            )
        convolve = convolution.with_fixed_weights(x, weight, bias, sliding)
        if not self._adds and self._activation is None:
            return convolve
        return lambda ctx, x, *rest: self._finished(ctx, convolve(ctx, x), *rest[: self._adds])

    def top_bound(self, largest: float, *params: Tensor) -> float:
        return self.largest_on_the_way(largest)

    def _needs_parts(self, ctx: Context, x: Tensor, weight: Tensor) -> bool:
        """Where values may overflow, only the layers themselves give NaN in the same places."""
        sliding = self._form.sliding
        overshoots = sliding is not None and not sliding.fits(weight.shape, x.shape)
        return overshoots or (self.needs_gauge and not ctx.finite)

    def _suits_onednn(self, ctx: Context, x: Tensor, weight: Tensor) -> bool:
        """With packed weights, a quarter of the usual work pays. Its ReLU turns NaN into 0."""
        if self._activation is not None and not ctx.finite:
            return False
        sliding = self._form.sliding
        if sliding is None:
            return onednn.serves(weight, 4 * x.shape[0] * count(weight.shape))
        is_planar = x.dim() == 4 and not sliding.transposed
        return is_planar and onednn.serves(weight, 4 * sliding.work(weight.shape, x.shape))

    def _finished(self, ctx: Context, y: Tensor, other: Tensor | None = None) -> Tensor:
        y = y if other is None else y.add_(other)
        if self._activation is None:
            return y
        if ctx.finite and self._ending == Rectifier():
            return y.relu_()
        return self._activation.forward(ctx, y)  # type: ignore[return-value]


def folded(form: Product, weight: Tensor, factor: Tensor | None = None) -> Tensor:
    """The weight times a factor for each output. A matrix comes back as (outputs, features)."""
    if form.sliding is None:
        weight = weight.T if form.transposed else weight
    if factor is None:
        return weight
    if form.sliding is None or not form.transposed:
        return weight * factor.view(-1, *[1] * (weight.dim() - 1))
    groups = form.sliding.groups  # its axes are the inputs, the outputs of a group, and the kernel
    rows = weight.reshape(groups, -1, weight.shape[1], count(weight.shape[2:]))
    return (rows * factor.view(groups, 1, -1, 1)).view(weight.shape)


def fuse_products(program: Program, narrow: torch.dtype | None, is_gauged: bool) -> Program:
    readers, steps, fused = program.sole_readers(), [], set[Step]()
    made = set(program.inputs)  # by the steps so far
    for step in program.steps:
        if step in fused:
            continue
        if step.unit is not None and (form := step.unit.layer.as_product()):
            norms, terms = affine_run(readers.get(step.tops[0]), readers)
            parts = [step, *norms]
            sums = _sum_after(parts[-1], form, readers, made)
            ending = _activation_after([*parts, *sums][-1], readers, bool(sums))
            parts += [*sums, *ending]
            activation = ending[0].unit if ending else None
            layer = FusedProduct(parts, form, bool(sums), activation, is_gauged)
            tensors = _tensors(step.unit, form, terms, narrow)
            bottoms = (*step.bottoms, *(v for s in sums for v in s.bottoms if v in made))
            step = layer.as_step(tensors, bottoms)
            fused.update(parts)
        made.update(step.tops)
        steps.append(step)
    return program.with_steps(steps)


def _sum_after(
    last: Step, form: Product, readers: Mapping[int, Step], made: set[int]
) -> list[Step]:
    """Of two products that are added, the later takes the sum."""
    reader = readers.get(last.tops[0])
    if reader is None or reader.unit is None or form.sliding is None:
        return []
    is_sum = reader.unit.layer.adds_two_bottoms()
    return [reader] if is_sum and not made.isdisjoint(reader.bottoms) else []


def _activation_after(last: Step, readers: Mapping[int, Step], after_sum: bool) -> list[Step]:
    """The next step, if oneDNN can end on it. After a sum, it takes only a plain ReLU."""
    reader = readers.get(last.tops[0])
    if reader is None or reader.unit is None or reader.unit.site.params:
        return []
    ending = reader.unit.layer.as_rectifier()
    if ending is None or (ending.slope and ending.ceiling is not None):
        return []
    return [reader] if ending == Rectifier() or not after_sum else []


def _tensors(
    unit: Unit, form: Product, terms: Terms | None, narrow: torch.dtype | None
) -> dict[str, Tensor]:
    weight, *biases = (x.detach() for x in unit.tensors())
    groups = form.sliding.groups if form.sliding else 1
    outputs = weight.shape[1] * groups if form.transposed else weight.shape[0]
    bias, factors = biases[0] if biases else weight.new_zeros(outputs), {}
    if terms is not None:
        bias = (bias * terms[0] + terms[1]).to(weight)
        factors = {"factor": terms[0].expand(outputs).to(weight).contiguous()}
    if narrow is None:
        return {"weight": weight, "bias": bias, **factors}
    weight = folded(form, weight, *factors.values()).to(narrow)
    is_flipped = form.sliding is None and form.transposed  # `folded` will flip it once more
    return {"weight": weight.T if is_flipped else weight, "bias": bias.to(narrow)}

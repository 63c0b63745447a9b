"""happynear's InnerProduct and InnerDistance, whose weight has unit rows or is a bottom."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape, canonical_axis, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Layer, Param
from ...context import Context
from ...forms import Form, holding
from ...helpers import shape_from_axis
from ...plain import face as plain
from ...registry import fork_layer
from ...stock.labels import read_indices, require_label_count

_FEATURES_AT_ONCE = 16  # of an L1 distance's backward, which has a value for each pair of rows


class RewritesWeight(Layer):
    """Its forks' forward overwrites the weight, and backward takes the new one as given.

    Here only TRAIN overwrites it. Backward must use what forward saved.
    """

    def _rewritten(self, ctx: Context, weight: Tensor) -> Tensor:
        if ctx.training:
            ctx.new_state = (*ctx.new_state, weight.clone())
        return weight

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        # Through `data`, since a backward that is yet to run holds it, but does not read it.
        params[0].data.copy_(state[-1].reshape(params[0].shape))
        return state[:-1]


class AgainstRows(RewritesWeight):
    """Gives each item, from `axis` on, a score for each row of a weight."""

    reads_inputs = True
    allows_in_place = False
    has_weight = True  # else that is the second bottom
    transpose = False

    def _read(self, settings: Message) -> None:
        self.axis: int = settings.axis
        self.num_output: int = settings.num_output
        self._filler = Filler.from_message(settings.weight_filler)
        if self.has_weight and not self.num_output:
            raise DefinitionError("num_output must be above 0")

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        self.features = count(x[canonical_axis(self.axis, x) :])
        shape = (self.num_output, self.features)
        weight = Param("weight", shape[::-1] if self.transpose else shape, self._filler)
        return [weight] if self.has_weight else []

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape] | None:
        if not self.has_weight:
            return None
        return [shape_from_axis(self.axis, (count(stored.get(0, ())) // self.num_output,))]

    def reshape(self, x: Shape, *others: Shape) -> list[Shape]:
        axis = canonical_axis(self.axis, x)
        if count(x[axis:]) != self.features:
            raise ShapeError(
                f"it is for {self.features} values from axis {axis} on, but the bottom has shape "
                f"{show(x)}"
            )
        if self.has_weight:
            return [(*x[:axis], self.num_output)]
        if not others[0] or count(others[0][1:]) != self.features:
            raise ShapeError(f"the weights must be (N, {self.features}), not {show(others[0])}")
        return [(*x[:axis], others[0][0])]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * count(tops[0]) * self.features


def _is_happynears(spec: Message) -> bool:
    return spec.inner_product_param.normalize or len(spec.bottom) > 1


@fork_layer("InnerProduct", _is_happynears)
class FaceInnerProduct(AgainstRows):
    """happynear's. `normalize` gives the weight unit rows; or more bottoms are weight and bias."""

    bottom_count = (1, 3)

    def __init__(self, spec: Message) -> None:
        settings = spec.inner_product_param
        self.has_weight = len(spec.bottom) == 1
        self._read(settings)
        self.transpose, self.bias_term = settings.transpose, settings.bias_term
        self._bias_filler = Filler.from_message(settings.bias_filler)
        if not self.has_weight and self.bias_term != (len(spec.bottom) == 3):
            raise DefinitionError(
                "its second bottom is the weight and its third the bias; give bias_term: false "
                "with two bottoms, and only then"
            )

    def setup(self, x: Shape, *others: Shape) -> list[Param]:
        bias = Param("bias", (self.num_output,), self._bias_filler)
        return super().setup(x) + [bias] * (self.has_weight and self.bias_term)

    def reshape(self, x: Shape, *others: Shape) -> list[Shape]:
        tops = super().reshape(x, *others)
        if len(others) == 2 and count(others[1]) != others[0][0]:
            raise ShapeError(f"the bias needs {others[0][0]} values, but is {show(others[1])}")
        return tops

    def forward(self, ctx: Context, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        # With `transpose` too, the fork takes runs of `features` values for the rows.
        rows = weight.reshape(-1, self.features)
        if self.has_weight:
            rows = self._rewritten(ctx, plain.unit_rows(rows, 1e-6))
        matrix = rows.reshape(self.features, -1).T if self.transpose else rows
        ctx.save(matrix)
        return F.linear(x.flatten(self.axis), matrix, bias[0].flatten() if bias else None)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, matrix = ctx.inputs[0].reshape(-1, self.features), ctx.saved[0]
        g = g.reshape(x.shape[0], -1)
        dx = g @ matrix if ctx.needs[0] else None
        dw = (x.T @ g if self.transpose else g.T @ x) if ctx.needs[1] else None
        diffs = zip((dx, dw, g.sum(0)), ctx.shapes, strict=False)
        return [None if diff is None else diff.reshape(shape) for diff, shape in diffs]

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form | None:
        axis = canonical_axis(self.axis, bottoms[0])
        if self.transpose:
            return None
        if not self.has_weight and self.bias_term:
            return lambda x, w, b: F.linear(x.flatten(axis), w.flatten(1), b.flatten())
        if not self.has_weight:
            return lambda x, w: F.linear(x.flatten(axis), w.flatten(1))
        linear = plain.UnitLinear(self.features, self.num_output, self.bias_term)
        tensors = dict(zip(("weight", "bias"), params, strict=False))
        return [nn.Flatten(axis), holding(linear, **tensors)]


@fork_layer("InnerDistance", block="inner_distance_param")
class InnerDistance(AgainstRows):
    """NormFace's. The squared or the L1 distance to each row of a weight, or of a second bottom."""

    bottom_count = (1, 3)
    unforced_bottoms: tuple[int, ...] = (2,)

    def __init__(self, spec: Message) -> None:
        settings = spec.inner_distance_param
        self.has_weight = len(spec.bottom) == 1
        self._read(settings)
        self.transpose = settings.transpose  # only the blob's shape changes
        self.distance_type: str = settings.distance_type
        self.normalize: bool = settings.normalize and self.has_weight
        self.update_center_only: bool = settings.update_center_only
        if self.distance_type not in ("L1", "L2"):
            raise DefinitionError('distance_type must be "L1" or "L2"')
        if self.update_center_only != (len(spec.bottom) == 3):
            raise DefinitionError("update_center_only goes with three bottoms: x, weights, labels")
        if not self.update_center_only:
            self.unforced_bottoms = ()

    def reshape(self, x: Shape, *others: Shape) -> list[Shape]:
        tops = super().reshape(x, *others)
        if self.update_center_only:
            require_label_count(x, others[1], count(tops[0][:-1]))
        return tops

    def forward(self, ctx: Context, x: Tensor, weight: Tensor, *labels: Tensor) -> Tensor:
        rows = weight.reshape(-1, self.features)
        if self.normalize:
            rows = self._rewritten(ctx, plain.unit_rows(rows, 1e-6))
        ctx.save(rows.clone())
        x = x.flatten(self.axis)
        if self.distance_type == "L2":
            products = F.linear(x, -2 * rows, rows.square().sum(1))
            return (products + x.square().sum(-1, keepdim=True)).clamp(min=0)
        return torch.cdist(x.reshape(-1, self.features), rows, 1).reshape(*x.shape[:-1], -1)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, rows = ctx.inputs[0].reshape(-1, self.features), ctx.saved[0]
        g = g.reshape(x.shape[0], -1)
        counted = torch.ones_like(g)
        if self.update_center_only:
            label = read_indices(ctx.inputs[2].reshape(-1, 1), g.shape[1]).safe
            counted = torch.zeros_like(g).scatter(1, label, 1)
        pull = self._squared_diff if self.distance_type == "L2" else self._absolute_diff
        dx = pull(x, rows, g, torch.ones_like(g)).reshape(ctx.shapes[0]) if ctx.needs[0] else None
        dw = pull(rows, x, g.T, counted.T).reshape(ctx.shapes[1]) if ctx.needs[1] else None
        return dx, dw

    @staticmethod
    def _squared_diff(a: Tensor, b: Tensor, g: Tensor, counted: Tensor) -> Tensor:
        g = g * counted
        return 2 * (a * g.sum(1, keepdim=True) - g @ b)

    @staticmethod
    def _absolute_diff(a: Tensor, b: Tensor, g: Tensor, counted: Tensor) -> Tensor:
        """Not the derivative: in the fork, the top's diff scales only the positive signs."""
        rising, falling, parts = (g * counted)[..., None], counted[..., None], []
        for these, those in zip(*(t.split(_FEATURES_AT_ONCE, 1) for t in (a, b)), strict=True):
            gaps = these[:, None] - those
            parts.append((rising * (gaps > 0) - falling * (gaps < 0)).sum(1))
        return torch.cat(parts, 1)

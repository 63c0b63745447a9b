"""SphereFace's A-Softmax."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....core.shapes import Shape, count
from ....formats.schema import Message
from ...base import Diffs, Tops
from ...context import Context
from ...plain.face import unit_rows
from ...registry import fork_layer
from ...stock.labels import read_indices, require_label_count
from .counting import count_forward
from .products import AgainstRows


def _psi(cosine: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    """cos(mθ), unfolded so that it falls all the way from 0 to π; and its slope in cos θ."""
    sign, square = cosine.sign(), cosine.square()
    if multiple == 2:
        return 2 * sign * square - 1, 4 * sign * cosine
    if multiple == 3:
        fold = (cosine.abs() - 0.5).sign()
        return fold * cosine * (4 * square - 3) + sign * (1 + fold) - 2, fold * (12 * square - 3)
    fold = sign * (2 * square - 1).sign()
    value = fold * (8 * square * (square - 1) + 1) + 2 * sign + fold - 3
    return value, fold * cosine * (32 * square - 16)


@fork_layer("MarginInnerProduct", block="margin_inner_product_param")
class MarginInnerProduct(AgainstRows):
    """SphereFace's. A product with unit rows, which multiplies the angle to the label's row.

    The plain product is mixed in with a weight lambda, the second top, which falls at each forward.
    """

    bottom_count = (2, 2)
    top_count = (1, 2)
    unforced_bottoms = constant_tops = (1,)

    def __init__(self, spec: Message) -> None:
        settings = spec.margin_inner_product_param
        self._read(settings)
        self.multiple: int = settings.type + 1
        self.base: float = settings.base
        self.gamma: float = settings.gamma
        self.power: float = settings.power
        self.iteration: int = settings.iteration
        self.lambda_min: float = settings.lambda_min
        self.carries_state = bool(self.gamma)
        self._top_count = len(spec.top)

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [*(super().guess_bottoms(stored) or ()), (1,)]

    def reshape(self, x: Shape, *others: Shape) -> list[Shape]:
        (scores,) = super().reshape(x)
        require_label_count(x, others[0], count(scores[:-1]))
        return [scores, (1,)][: self._top_count]

    def forward(self, ctx: Context, x: Tensor, labels: Tensor, weight: Tensor) -> Tops:
        before = count_forward(ctx, x) if self.carries_state else x.new_zeros(1)
        decay = (1 + self.gamma * (before + self.iteration + 1)) ** -self.power
        mix = (self.base * decay).clamp(min=self.lambda_min)
        rows, x = self._rewritten(ctx, unit_rows(weight, 0.0)), x.flatten(self.axis)
        scores = x @ rows.T
        if self.multiple == 1:
            ctx.save(rows)
            return [scores, mix][: self._top_count]
        label = read_indices(labels.reshape(*x.shape[:-1], 1), self.num_output)
        length, plain = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True),
            scores.gather(-1, label.safe),
        )
        psi, slope = _psi(plain / length, self.multiple)
        # The derivative along the row and along x, which the fork scales to a length of 1.
        along_x = (psi - slope * plain / length) / length
        size = torch.hypot(slope, along_x)
        ctx.save(rows, label.safe, (slope / size + mix) / (1 + mix), along_x / size / (1 + mix))
        scores = scores.scatter(-1, label.safe, (length * psi + mix * plain) / (1 + mix))
        return [label.flag(scores), mix][: self._top_count]

    def keep_state(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> Sequence[Tensor]:
        has_weight = len(state) > self.carries_state
        return super().keep_state(params, state) if has_weight else state

    def backward(self, ctx: Context, g: Tensor, *unused: Tensor) -> Diffs:
        x, (rows, *margin) = ctx.inputs[0].flatten(self.axis), ctx.saved
        dx = dw = None
        if ctx.needs[2]:  # as if there were no margin
            dw = g.reshape(-1, self.num_output).T @ x.reshape(-1, self.features)
        if ctx.needs[0] and margin:
            label, along_row, along_x = margin
            own = g.gather(-1, label)
            dx = g.scatter(-1, label, own * along_row) @ rows + own * along_x * x
        elif ctx.needs[0]:
            dx = g @ rows
        return None if dx is None else dx.reshape(ctx.shapes[0]), None, dw

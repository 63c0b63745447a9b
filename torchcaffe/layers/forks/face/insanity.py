"""happynear's randomised leaky ReLU."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.shapes import Shape
from ....errors import DefinitionError
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...plain.face import RandomLeak
from ...registry import fork_layer


@fork_layer("Insanity", block="insanity_param")
class Insanity(Layer):
    """happynear's. Divides each negative value by a draw from `lb` to `ub`; in TEST, by a mean."""

    keeps_positions = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        self.lb: float = spec.insanity_param.lb
        self.ub: float = spec.insanity_param.ub
        if not self.lb < self.ub or not self.lb * self.ub or self.lb == -self.ub:
            raise DefinitionError("lb must be below ub, neither 0, and one not minus the other")
        self._slope = math.log(abs(self.ub / self.lb)) / (self.ub - self.lb)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not (ctx.training or any(ctx.needs)):
            return F.leaky_relu(x, self._slope)
        if ctx.training:
            slopes = 1 / (self.lb + (self.ub - self.lb) * torch.rand_like(x))
        else:
            slopes = torch.full_like(x, self._slope)  # the fork's CPU backward divides by 0 here
        slopes = slopes.masked_fill(x > 0, 1)
        ctx.save(slopes, constant=True)
        return x * slopes

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g * ctx.saved[0]

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return RandomLeak(self.lb, self.ub, self._slope)

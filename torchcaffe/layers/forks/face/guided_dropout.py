"""Domain guided dropout, for re-identification."""

import torch
from torch import Tensor

from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ...base import Diffs, Layer
from ...context import Context
from ...registry import fork_layer


@fork_layer("GuidedDropout", block="guided_dropout_param")
class GuidedDropout(Layer):
    """Keeps the channels whose guidance, the second bottom, is high; and makes up for the rest.

    "deterministic" has a threshold, in either phase. "stochastic" draws by a sigmoid, in TRAIN.
    """

    bottom_count = (2, 2)
    unforced_bottoms = (1,)
    keeps_positions = makes_new_top = True

    def __init__(self, spec: Message) -> None:
        settings = spec.guided_dropout_param
        if settings.type not in ("deterministic", "stochastic"):
            raise DefinitionError('its type must be "deterministic" or "stochastic"')
        self.stochastic = settings.type == "stochastic"
        self.guidance_threshold: float = settings.guidance_threshold
        self.sigmoid_scaler: float = settings.sigmoid_scaler

    def reshape(self, x: Shape, guidance: Shape) -> list[Shape]:
        if len(x) < 2 or guidance[:2] != x[:2] or count(guidance[2:]) != 1:
            raise ShapeError(f"shape {show(x)} needs guidance {show(x[:2])}, not {show(guidance)}")
        return [x]

    def forward(self, ctx: Context, x: Tensor, guidance: Tensor) -> Tensor:
        guidance = guidance.reshape(*x.shape[:2], *[1] * (x.dim() - 2))
        if not self.stochastic:
            kept = chances = (guidance > self.guidance_threshold).to(x.dtype)
        elif ctx.training:
            chances = (guidance * self.sigmoid_scaler).sigmoid()
            kept = (torch.rand_like(chances) <= chances).to(x.dtype)
        else:
            kept = chances = torch.ones_like(guidance)
        share = chances.mean(1, keepdim=True)
        factors = kept / share.where(share > 0, 1)
        ctx.save(factors, constant=True)
        return x * factors

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        return g * ctx.saved[0], None

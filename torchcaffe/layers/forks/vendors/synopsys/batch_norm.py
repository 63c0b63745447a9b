"""BatchNorm as Darknet computes it."""

from collections.abc import Sequence

from torch import Tensor, nn

from .....core.shapes import Shape
from ....context import Context
from ....forms import Form
from ....helpers import at_least, per_channel
from ....registry import fork_layer
from ....stock.batch_norm import BatchNorm, statistics, torch_batch_norm


@fork_layer("BatchNorm", lambda spec: not spec.batch_norm_param.add_eps_before_sqrt)
class DarknetBatchNorm(BatchNorm):
    """Synopsys' `add_eps_before_sqrt: false`: it divides by sqrt(variance) + eps."""

    keeps_positions = makes_new_top = True

    def forward(
        self, ctx: Context, x: Tensor, mean_sum: Tensor, variance_sum: Tensor, weight_sum: Tensor
    ) -> Tensor:
        values = x if x.dim() > 1 else x[:, None]
        if self.uses_stored(ctx.training):
            mean, variance = statistics(mean_sum, variance_sum, weight_sum)
            ctx.save(self._factor(variance), constant=True)
        else:
            axes, samples = [0, *range(2, values.dim())], values.numel() // self.channels
            mean = values.mean(axes)
            variance = (values - per_channel(mean, values)).square().mean(axes)
            ctx.save(self._factor(variance), mean, values)
            ctx.new_state = (mean.clone(), variance * samples / at_least(samples - 1, 1))
        y = (values - per_channel(mean, values)) * per_channel(self._factor(variance), values)
        return y.to(x.dtype).reshape_as(x)

    def affine(self, training: bool, *sums: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self.uses_stored(training):
            return None
        mean, variance = statistics(*sums)
        return self._factor(variance), -mean * self._factor(variance)

    def as_torch(self, bottoms: Sequence[Shape], *sums: Tensor) -> Form | None:
        # (sqrt(v) + eps)^2 is v + 2 eps sqrt(v), plus an eps of eps^2.
        mean, variance = statistics(*sums)
        widened = variance + 2 * self.eps * variance.sqrt()
        return torch_batch_norm(len(bottoms[0]), mean, widened, self.eps**2, self._momentum)

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        mean, widened, weight = super().from_torch(module)
        return mean, ((widened + self.eps**2).sqrt() - self.eps).square(), weight

    def _factor(self, variance: Tensor) -> Tensor:
        return (variance.sqrt() + self.eps).reciprocal()

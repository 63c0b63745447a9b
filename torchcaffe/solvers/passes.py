"""An iteration's forward and backward passes, up to the gradients that its update takes."""

from torch import Tensor

from ..kernels import foreach
from ..kernels.cuda_graph import RECORDERS
from ..net import Net
from .buckets import Buckets
from .capture import CapturedPasses, run_eagerly
from .loss_scale import LossScale
from .ranks import Ranks
from .updater import gradients_of


class Passes:
    """After `run`, `overflow` is 1 if float16 overflowed, 0 if not, and None in other types."""

    def __init__(self, net: Net, ranks: Ranks, cuda_graphs: bool) -> None:
        self._net = net
        self._buckets = Buckets(net, ranks) if ranks.count > 1 else None
        # Ranks start their exchanges from within backward, which a graph would leave out.
        captures = cuda_graphs and net.device.type in RECORDERS and ranks.count == 1
        self.captured = CapturedPasses(net) if captures else None
        self.scale = LossScale(net.device) if net.precision == "fp16" else None
        self.overflow: Tensor | None = None

    def run(self, count: int, cleared: bool) -> Tensor:
        """Return the mean loss of that many batches. Their gradients add to the diffs if those
        were `cleared` already, and otherwise replace them.
        """
        if self.scale is None:
            return self._accumulate(count, cleared)
        net, before = self._net, self._net.loss_scale
        if cleared and net.learnable_params:  # a callback may have written to them since
            foreach.mul_(gradients_of(net), self.scale.factor)
        net.loss_scale = self.scale.factor
        try:
            loss = self._accumulate(count, cleared)
        finally:
            net.loss_scale = before  # a script's own backward is not scaled
        self.overflow = self.scale.remove_from(gradients_of(net))
        return loss

    def _accumulate(self, count: int, cleared: bool) -> Tensor:
        if self.captured and count > 1 and not cleared:  # one graph serves for every batch
            self._net.clear_param_diffs()
            cleared = True
        first, *others = (
            self._run_batch(overwrite=not (cleared or index), last=index == count - 1)
            for index in range(count)
        )
        return sum(others, first) / count if others else first

    def _run_batch(self, overwrite: bool, last: bool) -> Tensor:
        if self.captured:
            return self.captured.run(overwrite)
        if self._buckets and last:
            with self._buckets.averaging():
                return run_eagerly(self._net, overwrite)
        return run_eagerly(self._net, overwrite)

"""What both drivers need to run a BatchNorm, with any Scale after it, as one native call."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.precision import NARROW_TYPES
from ..kernels import batch_norm, foreach
from ..kernels.batch_norm import Trace
from .base import Normaliser
from .stock.batch_norm import statistics

_BLANKS_AT_ONCE = 2**15
_ALIGNMENT = 64  # values


class Tally:
    """The batch statistics of one forward, which `flush` adds to their sums in three kernels."""

    def __init__(self) -> None:
        self._waiting: dict[float, list[tuple[Tensor, ...]]] = defaultdict(list)  # by fraction
        self._storages: set[object] = set()  # of the sums that wait
        self._blank: Tensor | None = None

    def terms(self, how: Normaliser, x: Tensor, sums: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The mean and the variance for `normalise`: the stored ones, or zeros to be filled."""
        if self._storages and any(total.untyped_storage() in self._storages for total in sums):
            self.flush()  # layers share them
        if how.uses_stored:
            return statistics(*sums)
        size, blank = x.shape[1], self._blank
        step = -(-size // _ALIGNMENT) * _ALIGNMENT
        is_alike = blank is not None and (blank.dtype, blank.device) == (sums[0].dtype, x.device)
        if blank is None or not is_alike or len(blank) < 2 * step:
            blank = sums[0].new_zeros(max(2 * step, _BLANKS_AT_ONCE))
        self._blank = blank[2 * step :]
        return blank[:size], blank[step : step + size]

    def add(self, how: Normaliser, sums: Sequence[Tensor], mean: Tensor, variance: Tensor) -> None:
        """Take the `terms` once they are filled."""
        if not how.uses_stored:
            self._waiting[how.fraction].append((*sums, mean, variance))
            self._storages.update(total.untyped_storage() for total in sums)

    def flush(self) -> None:
        """Bring the sums up to date."""
        if not self._waiting:
            return
        with torch.no_grad():
            for fraction, entries in self._waiting.items():
                mean_sums, variance_sums, weight_sums, means, variances = zip(*entries, strict=True)
                foreach.mul_(mean_sums + variance_sums + weight_sums, fraction)
                foreach.add_(mean_sums + variance_sums, means + variances)
                foreach.add_(weight_sums, 1.0)
        self._waiting.clear()
        self._storages.clear()


def fits(how: Normaliser, x: Tensor, sums: Sequence[Tensor]) -> bool:
    """Whether torch's call gives Caffe's numbers. For one sample, or no variance, it does not."""
    channels, wide = len(sums[0]), sums[0].dtype
    has_samples = x.dim() > 1 and x.shape[1] == channels and x.numel() > channels
    has_type = wide == (torch.float32 if x.dtype in NARROW_TYPES else x.dtype)
    are_alike = all(total.dtype == wide and total.device == x.device for total in sums)
    return has_samples and has_type and are_alike and how.eps > 0


def normalise(
    how: Normaliser,
    x: Tensor,
    sums: Sequence[Tensor],
    scale: Tensor | None,
    bias: Tensor | None,
    tally: Tally,
) -> tuple[Tensor, Trace]:
    """The top of the Scale, or without one that of the BatchNorm, for inputs that `fits` takes."""
    mean, variance = tally.terms(how, x, sums)
    result = batch_norm.normalise(x, mean, variance, scale, bias, how.eps, not how.uses_stored)
    tally.add(how, sums, mean, variance)
    return result

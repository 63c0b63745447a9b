"""Multiplies the loss weights for one backward, so that small diffs survive in float16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .layer import NetLayer


@contextmanager
def scaled_loss_weights(layers: Sequence[NetLayer], scale: float | Tensor | None) -> Iterator[None]:
    """For the weights that are not a loss layer's own. Such a layer scales its results instead."""
    if scale is None:
        yield
        return
    weights = [w for layer in layers if not layer.scales_its_diffs for w in layer.loss_weights()]
    unscaled = [weight.clone() for weight in weights]
    try:
        for weight, values in zip(weights, unscaled, strict=True):
            weight.copy_(values * scale)
        yield
    finally:
        for weight, values in zip(weights, unscaled, strict=True):
            weight.copy_(values)

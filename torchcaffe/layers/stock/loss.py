"""What the loss layers have in common."""

from torch import Tensor

from ...core.shapes import Shape, show
from ...errors import ShapeError
from ...formats.schema import Message, enum_name, optional
from ..base import Layer
from ..helpers import at_least


class Loss(Layer):
    bottom_count = (2, 2)
    is_loss = True
    refused_bottoms: tuple[int, ...] = (1,)
    unforced_bottoms: tuple[int, ...] = (1,)

    def _require_same_batch(self, first: Shape, second: Shape) -> None:
        if not first or first[:1] != second[:1]:
            raise ShapeError(
                f"the bottoms must agree on axis 0, but have {show(first)} and {show(second)}"
            )


class NormalisedLoss(Loss):
    """A loss that obeys `loss_param`."""

    def _read_loss_param(self, settings: Message, default: str) -> None:
        self.ignore_label: int | None = optional(settings, "ignore_label")
        self.normalization = default
        if settings.HasField("normalization"):
            self.normalization = enum_name(settings, "normalization")
        elif settings.HasField("normalize"):
            self.normalization = "VALID" if settings.normalize else "BATCH_SIZE"

    def _normaliser(self, used: Tensor, batch: int) -> Tensor | int:
        """At least 1, so that a loss with every position ignored is 0."""
        if self.normalization == "VALID" and self.ignore_label is not None:
            return used.sum().clamp(min=1)
        sizes = {"FULL": used.numel(), "VALID": used.numel(), "BATCH_SIZE": batch, "NONE": 1}
        return at_least(sizes[self.normalization], 1)

"""Which priors MultiBoxLoss learns from: those that it gets most wrong."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .....errors import DefinitionError
from .....formats.schema import Message, enum_name, optional
from .....kernels.modes import uncompiled
from ..nms import suppress

_LEAST_AREA = 1e-5


@dataclass(frozen=True)
class Mining:
    """The settings of MAX_NEGATIVE, or with a `sample_size` those of HARD_EXAMPLE."""

    neg_pos_ratio: float
    neg_overlap: float
    sample_size: int | None
    nms_threshold: float  # 0 for no suppression
    top_k: int | None
    use_prior_for_nms: bool

    @classmethod
    def of(cls, settings: Message) -> "Mining | None":
        """From a MultiBoxLossParameter. None for NONE."""
        kind, nms = enum_name(settings, "mining_type"), settings.nms_param
        if optional(settings, "do_neg_mining") == (kind == "NONE"):
            raise DefinitionError(
                f"do_neg_mining contradicts mining_type: {kind}; give mining_type alone"
            )
        if kind == "NONE":
            return None
        if not settings.share_location:
            raise DefinitionError("share_location: false needs mining_type: NONE")
        if kind == "HARD_EXAMPLE" and settings.sample_size <= 0:
            raise DefinitionError("sample_size must be above 0")
        return cls(
            settings.neg_pos_ratio,
            settings.neg_overlap,
            settings.sample_size if kind == "HARD_EXAMPLE" else None,
            max(nms.nms_threshold, 0) if settings.HasField("nms_param") else 0,
            None if nms.top_k < 0 else nms.top_k,  # so it is 0 if it is not given
            settings.use_prior_for_nms,
        )

    def choose(
        self,
        losses: Tensor,
        positive: Tensor,
        negative: Tensor,
        overlaps: Tensor,
        eligible: Tensor,
        boxes: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The positives that stay, and all the priors whose class loss counts.

        Each argument fits (images, priors). `boxes`, for NMS, has an axis of 4 before those.
        """
        if self.sample_size is None:
            pool = eligible & negative & (overlaps < self.neg_overlap)
            wanted = (positive.sum(1, keepdim=True).float() * self.neg_pos_ratio).trunc()
            return positive, positive | self._hardest(losses, pool, wanted, boxes)
        wanted = overlaps.new_full((len(losses), 1), self.sample_size)
        taken = self._hardest(losses, eligible.expand_as(positive), wanted, boxes)
        return positive & taken, (positive | negative) & taken

    def _hardest(self, losses: Tensor, pool: Tensor, wanted: Tensor, boxes: Tensor) -> Tensor:
        order = losses.detach().where(pool, -torch.inf).argsort(descending=True, stable=True)
        ranked = pool.gather(1, order)
        if self.nms_threshold and not boxes.is_meta:
            boxes = boxes.expand(4, *order.shape).gather(2, order.expand(4, -1, -1))
            ranked = uncompiled(self._suppress)(boxes, ranked, wanted)
        return torch.zeros_like(ranked).scatter(1, order, ranked & (ranked.cumsum(1) <= wanted))

    def _suppress(self, boxes: Tensor, ranked: Tensor, wanted: Tensor) -> Tensor:
        """How long greedy suppression takes depends on the boxes, so this waits for the device."""
        sides = boxes[2:] - boxes[:2]
        enters = ranked & (sides[0] >= 0) & (sides.prod(0) >= _LEAST_AREA)
        kept = torch.zeros_like(ranked)
        for image, limit in enumerate(wanted[:, 0].clamp(0, ranked.shape[1]).long().tolist()):
            places = enters[image, : self.top_k].nonzero()[:, 0]
            survivors = suppress(boxes[:, image, places].T, self.nms_threshold, limit=limit)
            kept[image, places[survivors]] = True
        return kept

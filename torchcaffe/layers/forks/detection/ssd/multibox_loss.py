"""MultiBoxLoss."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from .....core.shapes import Shape
from .....errors import DefinitionError, UsageError
from .....formats.schema import Message, enum_name
from .....kernels.modes import can_read, is_plain, is_tracing, is_transforming
from ....base import Diffs
from ....context import Context
from ....helpers import at_least
from ....plain.ssd import move_boxes, widened
from ....registry import fork_layer
from ....stock.loss import NormalisedLoss
from .heads import check_coarse, check_heads, count_priors
from .matching import Matches, match
from .mining import Mining
from .truths import Truths, background_error, check_rows, signed

_FLT_MIN = torch.finfo(torch.float32).tiny
# More truths than this, for each image and in all, show that the data has crowds.
_CROWD, _LEAST_CROWD = 16, 256


@fork_layer("MultiBoxLoss", block="multibox_loss_param")
class MultiBoxLoss(NormalisedLoss):
    """SSD's loss over boxes and classes, from locations, logits, priors and truths.

    RefineDet adds two bottoms, its coarse scores and offsets.
    """

    # Boxes are (4, images, priors, classes) here, with an axis of 1 where they are shared.

    bottom_count = (4, 6)
    refused_bottoms = ()
    unforced_bottoms = (2, 3, 4, 5)
    allows_in_place = False
    _has_seen_crowds = False

    def __init__(self, spec: Message) -> None:
        settings = spec.multibox_loss_param
        self._read_loss_param(spec.loss_param, "VALID")
        self.ignore_label = None
        self.num_classes: int = settings.num_classes
        self.background_label_id = signed(settings.background_label_id)
        self.share_location: bool = settings.share_location
        self.code_type = enum_name(settings, "code_type")
        self.loc_loss_type = enum_name(settings, "loc_loss_type")
        self.conf_loss_type = enum_name(settings, "conf_loss_type")
        self.loc_weight: float = settings.loc_weight
        per_prediction = enum_name(settings, "match_type") == "PER_PREDICTION"
        self.overlap_threshold = settings.overlap_threshold if per_prediction else None
        self.mining = Mining.of(settings)
        self._use_prior_for_matching: bool = settings.use_prior_for_matching
        self._use_difficult_gt: bool = settings.use_difficult_gt
        self._variance_in_target: bool = settings.encode_variance_in_target
        self._agnostic: bool = settings.map_object_to_agnostic
        self._ignore_cross_boundary: bool = settings.ignore_cross_boundary_bbox
        self._bp_inside: bool = settings.bp_inside
        self._objectness_score: float = settings.objectness_score
        is_refinedets = len(spec.bottom) > 4 or settings.HasField("objectness_score")
        self._merge_objects = is_refinedets and self.num_classes == 2
        # A term that is not propagated leaves the value too.
        self._has_box_term, self._has_class_term = [*spec.propagate_down, True, True][:2]
        self._check(len(spec.bottom))

    def _check(self, bottoms: int) -> None:
        classes, background = self.num_classes, self.background_label_id
        if not classes:
            raise DefinitionError("give num_classes, counting the background")
        if self.conf_loss_type == "SOFTMAX" and not 0 <= background < classes:
            raise DefinitionError("with SOFTMAX, background_label_id must be below num_classes")
        if self._agnostic and (classes, background) not in ((2, 0), (1, -1)):
            raise DefinitionError(
                "map_object_to_agnostic needs num_classes: 2 and background_label_id: 0"
            )
        if bottoms == 6 and not self.share_location:
            raise DefinitionError("RefineDet's sixth bottom needs share_location: true")

    def reshape(
        self, loc: Shape, conf: Shape, priors: Shape, truths: Shape, *coarse: Shape
    ) -> list[Shape]:
        number = count_priors(priors)
        check_heads(loc, conf, number, 4 * self._boxes_per_prior, self.num_classes)
        check_rows(truths, 8, "truths")
        check_coarse(coarse, loc[0], number)
        return [()]

    def forward(
        self, ctx: Context, loc: Tensor, conf: Tensor, priors: Tensor, rows: Tensor, *coarse: Tensor
    ) -> Tensor:
        batch, number = loc.shape[0], priors.shape[2] // 4
        deltas = _as_boxes(widened(loc), batch, number, self._boxes_per_prior)
        logits = widened(conf).reshape(batch, number, self.num_classes)
        priors, variances = _as_boxes(priors[0].detach().to(deltas.dtype), 2, number).split(1, 1)
        truths, is_bad = self._read_truths(rows, batch)

        anchors = priors
        if len(coarse) == 2:
            anchors = self._decode(priors, _as_boxes(coarse[1], batch, number), variances)
        # RefineDet decodes from the priors as they were, except for the targets and bp_inside.
        candidates = (
            anchors if self._use_prior_for_matching else self._decode(priors, deltas, variances)
        )
        matches, ignored = self._match(candidates, truths, batch)
        positive, labels = matches.truth >= 0, truths.labels[matches.truth]
        goals = truths.boxes.T.to(deltas.dtype)[:, matches.truth]
        errors = self._box_errors(deltas, anchors, variances, goals).where(positive, 0)
        box_losses = self._box_losses(errors)
        class_losses, class_errors = self._class_losses(logits, labels, positive)

        counted = torch.ones_like(class_losses, dtype=torch.bool)
        if mining := self.mining:
            eligible = (truths.images == torch.arange(batch, device=loc.device)[:, None]).any(
                1, keepdim=True
            )
            if coarse:
                objectness = widened(coarse[0]).reshape(batch, number, 2)[..., 1]
                eligible = eligible & (objectness >= self._objectness_score)
            boxes = priors
            if mining.nms_threshold and not mining.use_prior_for_nms:
                boxes = self._decode(priors, deltas, variances)
            kept, counted = mining.choose(
                class_losses + box_losses[..., 0],
                positive[..., 0],
                ~positive[..., 0] if ignored is None else ~(positive | ignored)[..., 0],
                matches.overlap[..., 0],
                eligible,
                boxes[..., 0],
            )
            positive = kept[..., None]

        total, normaliser = deltas.new_zeros(()), self._divisor(positive).to(deltas.dtype)
        if self._has_box_term:
            total = total + self.loc_weight * box_losses.where(positive, 0).sum()
        if self._has_class_term:
            total = total + class_losses.where(counted, 0).sum()
        # What cannot be raised without a wait makes the loss NaN, and trains nothing.
        fails = is_bad | matches.unsettled
        ctx.save(errors, class_errors, positive & ~fails, counted & ~fails, normaliser)
        return (total / normaliser).where(~fails, torch.nan)

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        errors, class_errors, positive, counted, normaliser = ctx.saved
        weight, loc_diff, conf_diff = g / normaliser, None, None
        if ctx.needs[0] and self._has_box_term:
            # With encode_variance_in_target, the chain rule's second division is missing.
            slopes = errors if self.loc_loss_type == "L2" else errors.clamp(-1, 1)
            loc_diff = slopes.where(positive, 0) * (weight * self.loc_weight)
            loc_diff = loc_diff.movedim(0, 3).reshape(ctx.shapes[0])
        if ctx.needs[1] and self._has_class_term:
            conf_diff = (class_errors.where(counted[..., None], 0) * weight).reshape(ctx.shapes[1])
        return loc_diff, conf_diff

    @property
    def _boxes_per_prior(self) -> int:
        return 1 if self.share_location else self.num_classes

    def _divisor(self, positive: Tensor) -> Tensor:
        if self.normalization == "VALID":
            return positive.sum().clamp(min=1)
        batch, priors, _ = positive.shape
        size = {"FULL": batch * priors, "BATCH_SIZE": batch, "NONE": 1}[self.normalization]
        return positive.new_full((), at_least(size, 1), dtype=torch.long)

    def _decode(self, boxes: Tensor, deltas: Tensor, variances: Tensor) -> Tensor:
        scales = None if self._variance_in_target else variances
        return move_boxes(boxes, deltas.detach().to(boxes.dtype), scales, self.code_type)

    def _read_truths(self, rows: Tensor, batch: int) -> tuple[Truths, Tensor]:
        """Those that do not count get image -1. Also whether any has a wrong class."""
        truths = Truths.of(rows, self._merge_objects)
        counts = (truths.images >= 0) & (truths.images < batch)
        is_background = counts & (truths.labels == self.background_label_id)
        if not self._use_difficult_gt:
            counts = counts & ~truths.difficult
        is_unknown = counts & ((truths.labels < 0) | (truths.labels >= self.num_classes))
        if self._agnostic:
            is_unknown = torch.zeros_like(counts)
        if can_read(rows) and is_background.any():
            raise background_error("truth", self.background_label_id)
        if can_read(rows) and is_unknown.any():
            raise UsageError(
                f"a truth has class {int(truths.labels[is_unknown][0])}, but num_classes is "
                f"{self.num_classes}, counting the background; fix the data, or num_classes"
            )
        is_bad = (is_background | is_unknown).any()
        return truths._replace(images=truths.images.where(counts, -1)), is_bad

    def _match(
        self, candidates: Tensor, truths: Truths, batch: int
    ) -> tuple[Matches, Tensor | None]:
        """The matches and the ignored candidates, each as (images, priors, classes)."""
        classes, owners = candidates.shape[3], truths.images
        ignored = _are_outside(candidates).any(0) if self._ignore_cross_boundary else None
        if not (self.share_location or self._use_prior_for_matching):  # a list for each class
            has_list = (owners >= 0) & (truths.labels >= 0) & (truths.labels < classes)
            owners = (owners * classes + truths.labels).where(has_list, -1)
        found = match(
            candidates.transpose(2, 3).flatten(1, 2),
            None if ignored is None else ignored.transpose(1, 2).flatten(0, 1),
            truths.boxes,
            owners,
            batch * classes,
            self.overlap_threshold,
            self._may_wait(truths.boxes, batch),
        )
        truth, overlap = (x.unflatten(0, (batch, classes)).transpose(1, 2) for x in found[:2])
        if not self.share_location:
            own = truths.labels[truth] == torch.arange(self.num_classes, device=truth.device)
            truth = truth.where(own, -1)
        return Matches(truth, overlap, found.unsettled), ignored

    def _may_wait(self, truths: Tensor, batch: int) -> bool:
        """A fixed number of rounds may not settle a crowd, so data that has them is waited for."""
        if truths.is_meta or is_tracing() or is_transforming() or not is_plain(truths):
            return False
        self._has_seen_crowds |= len(truths) - 1 > max(_CROWD * batch, _LEAST_CROWD)
        return self._has_seen_crowds or can_read(truths)

    def _box_errors(
        self, deltas: Tensor, anchors: Tensor, variances: Tensor, goals: Tensor
    ) -> Tensor:
        targets = _encode(anchors, goals, self.code_type)
        if self._variance_in_target:
            errors = deltas / variances - targets / variances
        else:
            errors = deltas - targets / variances
        if not self._bp_inside:
            return errors
        boxes = (
            anchors if self._use_prior_for_matching else self._decode(anchors, deltas, variances)
        )
        return errors.where(~_are_outside(boxes), 0)

    def _box_losses(self, errors: Tensor) -> Tensor:
        squares, sizes = errors * errors / 2, errors.abs()
        return (
            squares if self.loc_loss_type == "L2" else squares.where(sizes < 1, sizes - 0.5)
        ).sum(0)

    def _class_losses(
        self, logits: Tensor, labels: Tensor, positive: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each prior's loss, and its probabilities less its targets."""
        background = self.background_label_id
        if self._agnostic:
            labels = torch.full_like(labels, background + 1)
        labels = labels.clamp(0, self.num_classes - 1)
        is_object = positive.any(2, keepdim=True)
        if self.conf_loss_type == "SOFTMAX":
            # A prior that several classes have matched learns the last of them.
            label = labels.where(positive, -1).amax(2, keepdim=True).where(is_object, background)
            p = logits.softmax(2)
            losses = -p.gather(2, label)[..., 0].clamp(min=_FLT_MIN).log()
            return losses, p.scatter_add(2, label, -p.new_ones(label.shape))
        targets = torch.zeros_like(logits).scatter_reduce(
            2, labels, positive.to(logits.dtype), "amax"
        )
        if self.mining:
            is_background = torch.arange(self.num_classes, device=logits.device) == background
            targets = targets + (is_background & ~is_object)
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.sum(2), logits.sigmoid() - targets


def _as_boxes(values: Tensor, images: int, priors: int, classes: int = 1) -> Tensor:
    return values.reshape(images, priors, classes, 4).movedim(3, 0).contiguous()


def _are_outside(boxes: Tensor) -> Tensor:
    return (boxes < 0) | (boxes > 1)


def _encode(boxes: Tensor, goals: Tensor, code_type: str) -> Tensor:
    """The deltas with which `move_boxes` gives the goals, before any variance."""
    if code_type == "CORNER":
        return goals - boxes
    size = boxes[2:] - boxes[:2]
    if code_type == "CORNER_SIZE":
        return (goals - boxes) / torch.cat([size, size])
    shift = (goals[:2] + goals[2:]) / 2 - (boxes[:2] + boxes[2:]) / 2
    return torch.cat([shift / size, ((goals[2:] - goals[:2]) / size).log()])

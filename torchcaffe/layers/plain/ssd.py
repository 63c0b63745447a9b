"""SSD's default boxes, its normalisation and its detections."""

import torch
from torch import Tensor, nn


class ScaledL2Norm(nn.Module):
    """Divides by the L2 norm of each position or sample, and applies a scale."""

    def __init__(
        self, num_scales: int, across_spatial: bool = False, eps: float = 1e-10
    ) -> None:
        super().__init__()
        self.num_scales = num_scales
        self.across_spatial = across_spatial
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(num_scales))

    def forward(self, x: Tensor) -> Tensor:
        return scaled_l2_norm(x, self.weight, self.across_spatial, self.eps)


@torch.fx.wrap
def scaled_l2_norm(x: Tensor, scale: Tensor, across: bool, eps: float) -> Tensor:
    """The norm is over the channels, or with `across` over all but the batch."""
    wide = widened(x)  # squares overflow in half precision
    dims = list(range(1, x.dim() if across else 2))
    norm = ((wide * wide).sum(dims, keepdim=True) + eps).sqrt()
    return (x / norm).to(x.dtype) * scale.reshape([-1] + [1] * (x.dim() - 2))


def widened(x: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class PriorBox(nn.Module):
    """Default boxes and their variances, (1, 2, 4 * boxes), in fractions of the image.

    Each cell gets a box of each size at each offset. Pairs go across, then down.
    Sizes, steps and each size's shift are in pixels, and offsets in cells.
    """

    def __init__(
        self,
        sizes: list[tuple[float, float]],
        offsets: list[tuple[float, float]],
        variance: list[float],
        clip: bool = False,
        step: tuple[float, float] | None = None,
        image_size: tuple[float, float] | None = None,
        shifts: list[tuple[float, float]] | None = None,
    ) -> None:
        super().__init__()
        self.sizes = sizes
        self.offsets = offsets
        self.variance = variance
        self.clip = clip
        self.step = step
        self.image_size = image_size
        self.shifts = shifts

    def forward(self, features: Tensor, image: Tensor) -> Tensor:
        return prior_boxes(
            features,
            image,
            self.sizes,
            self.offsets,
            self.variance,
            self.clip,
            self.step,
            self.image_size,
            self.shifts,
        )


@torch.fx.wrap
def prior_boxes(
    features: Tensor,
    image: Tensor,
    sizes: list[tuple[float, float]],
    offsets: list[tuple[float, float]],
    variance: list[float],
    clip: bool,
    step: tuple[float, float] | None,
    image_size: tuple[float, float] | None,
    shifts: list[tuple[float, float]] | None,
) -> Tensor:
    """What PriorBox gives. Only the shapes of the features and the image count."""
    dtype, device = torch.promote_types(features.dtype, torch.float32), features.device
    rows: list[list[float]] = []
    for index, (width, height) in enumerate(sizes):
        dx, dy = (0.0, 0.0) if shifts is None else shifts[index]
        rows += [[x, y, dx, dy, width, height] for x, y in offsets]
    boxes = torch.tensor(rows, dtype=dtype, device=device)
    edges: list[Tensor] = []
    for axis in range(2):
        cells, extent = features.shape[3 - axis], boxes.new_ones(1)
        if image_size is None:
            extent = extent * image.shape[3 - axis]
        else:
            extent = extent * list(image_size)[axis]
        places = torch.arange(cells, dtype=dtype, device=device)[:, None]
        places = places + boxes[:, axis]
        centres = (
            places * (extent / cells) if step is None else places * list(step)[axis]
        )
        if shifts is not None:
            centres = centres + boxes[:, 2 + axis]
        for side in (-0.5, 0.5):
            edge = ((centres + side * boxes[:, 4 + axis]) / extent).unsqueeze(axis)
            edges.append(edge.expand(features.shape[2], features.shape[3], -1))
    left, right, top, bottom = edges
    corners = torch.stack([left, top, right, bottom], 3)
    corners = corners.clamp(0, 1) if clip else corners
    variances = torch.tensor(variance, dtype=dtype, device=device).expand_as(corners)
    return torch.stack([corners, variances]).reshape(1, 2, -1).to(features.dtype)


class DetectionOutput(nn.Module):
    """Decodes boxes, and suppresses those that overlap a better one of their class.

    The result is (1, 1, rows, 7): image, class, score and corners, by image, class and
    score. If the batch has no detection, each image gets a row of its number and -1s.
    """

    def __init__(
        self,
        num_classes: int,
        code_type: str = "CENTER_SIZE",
        confidence_threshold: float | None = None,
        nms_threshold: float = 0.3,
        top_k: int | None = None,
        keep_top_k: int | None = None,
        eta: float = 1.0,
        background_label_id: int = 0,
        share_location: bool = True,
        variance_encoded_in_target: bool = False,
        normalized_bbox: bool = True,
        clip: bool = False,
        clip_results: bool = False,
        objectness_score: float | None = None,
        outline_values: int = 0,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.code_type = code_type
        self.confidence_threshold = confidence_threshold
        self.nms_threshold = nms_threshold
        self.top_k = top_k
        self.keep_top_k = keep_top_k
        self.eta = eta
        self.background_label_id = background_label_id
        self.share_location = share_location
        self.variance_encoded_in_target = variance_encoded_in_target
        self.normalized_bbox = normalized_bbox
        self.clip = clip
        self.clip_results = clip_results
        self.objectness_score = objectness_score
        self.outline_values = outline_values

    def forward(
        self,
        loc: Tensor,
        conf: Tensor,
        priors: Tensor,
        extra: Tensor | None = None,
        coarse_loc: Tensor | None = None,
    ) -> Tensor:
        """`extra` is the image, or with `objectness_score` the coarse scores."""
        boxes, scores = self.decode(loc, conf, priors, extra, coarse_loc)
        return self.select(boxes.detach(), scores.detach()).to(loc.dtype)

    def decode(
        self,
        loc: Tensor,
        conf: Tensor,
        priors: Tensor,
        extra: Tensor | None = None,
        coarse_loc: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        boxes = decode_boxes(
            loc.detach(),
            priors,
            coarse_loc,
            1 if self.share_location else self.num_classes,
            self.outline_values,
            self.code_type,
            self.variance_encoded_in_target,
            0.0 if self.normalized_bbox else 1.0,
        )
        if self.clip:
            boxes = clip_boxes(boxes, None if self.normalized_bbox else extra)
        return boxes, class_scores(conf, self.num_classes, extra, self.objectness_score)

    def select(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return detect(
            boxes,
            scores,
            self.background_label_id,
            self.confidence_threshold,
            self.top_k,
            self.keep_top_k,
            self.nms_threshold,
            self.eta,
            0.0 if self.normalized_bbox else 1.0,
            self.clip_results,
        )


@torch.fx.wrap
def decode_boxes(
    loc: Tensor,
    priors: Tensor,
    coarse_loc: Tensor | None,
    per_prior: int,
    outline_values: int,
    code_type: str,
    variance_in_target: bool,
    offset: float,
) -> Tensor:
    """Boxes (N, priors, per_prior, 4 + outline_values). `coarse_loc` moves first."""
    batch, count = loc.shape[0], priors.shape[2] // 4
    # With the coordinates on the first axis, the arithmetic runs along long rows.
    deltas = widened(loc).reshape(batch, count, per_prior, 4 + outline_values)
    deltas = deltas.permute(3, 0, 2, 1).contiguous()
    columns = priors[0].to(deltas.dtype).reshape(priors.shape[1], 1, 1, count, 4)
    columns = columns.permute(0, 4, 1, 2, 3).contiguous()
    anchors, variances = columns[0], None if variance_in_target else columns[1]
    if coarse_loc is not None:
        coarse = coarse_loc.to(deltas.dtype).reshape(batch, 1, count, 4)
        coarse = coarse.permute(3, 0, 1, 2).contiguous()
        anchors = move_boxes(anchors, coarse, variances, code_type, offset)
    boxes = move_boxes(anchors, deltas[:4], variances, code_type, offset)
    if outline_values > 0:
        boxes = torch.cat([boxes, outline(anchors, deltas[4:], columns[1])])
    return torch.stack(boxes.unbind(), 3).transpose(1, 2)


def move_boxes(
    boxes: Tensor,
    deltas: Tensor,
    variances: Tensor | None,
    code_type: str,
    offset: float = 0.0,
) -> Tensor:
    """The first axis has xmin, ymin, xmax and ymax. `offset` is added to each side."""
    if variances is not None:
        deltas = deltas * variances
    if code_type == "CORNER":
        return boxes + deltas
    low, high = boxes[:2], boxes[2:]
    size = high - low + offset if offset > 0 else high - low
    if code_type == "CORNER_SIZE":
        return boxes + deltas * torch.cat([size, size])
    centre, half = deltas[:2] * size + (low + size / 2), deltas[2:].exp() * size / 2
    return torch.cat([centre - half, centre + half])


def outline(boxes: Tensor, deltas: Tensor, variances: Tensor) -> Tensor:
    """From 8 values, four corners. From 5, a rotated box: two points and a height."""
    left, top, right, bottom = boxes.unbind()
    size, points = boxes[2:] - boxes[:2], deltas.shape[0] // 2
    moves = torch.cat([variances[:2]] * points) * deltas[: 2 * points]
    moves = moves * torch.cat([size] * points)
    if points == 4:
        return moves + torch.stack([left, top, right, top, right, bottom, left, bottom])
    centre = (boxes[:2] + boxes[2:]) / 2
    height = (variances[3:] * deltas[4:]).exp() * size[1:]
    return torch.cat([moves + torch.cat([centre, centre]), height])


@torch.fx.wrap
def clip_boxes(boxes: Tensor, image: Tensor | None) -> Tensor:
    """To the pixels of the image, or without one to [0, 1]."""
    if image is None:
        return boxes.clamp(0, 1)
    ends = [boxes.new_ones(1) * (image.shape[axis] - 1) for axis in [3, 2, 3, 2]]
    return torch.minimum(boxes, torch.cat(ends)).clamp(min=0)


@torch.fx.wrap
def class_scores(
    conf: Tensor, classes: int, coarse: Tensor | None, least: float | None
) -> Tensor:
    """(N, priors, classes). A prior whose objectness is under `least` is class 0's."""
    scores = widened(conf).flatten(1).unflatten(1, [-1, classes])
    if coarse is not None and least is not None:
        objectness = widened(coarse).flatten(1)[:, 1::2, None]
        first = (torch.arange(classes, device=conf.device) == 0).to(scores.dtype)
        scores = torch.where(objectness < least, first, scores)
    return scores


@torch.fx.wrap
def detect(
    boxes: Tensor,
    scores: Tensor,
    background: int,
    floor: float | None,
    top_k: int | None,
    keep_top_k: int | None,
    threshold: float,
    eta: float,
    offset: float,
    clip: bool,
) -> Tensor:
    """DetectionOutput's rows. Ties go to the lower class, then to the earlier prior."""
    batch, count, classes = scores.shape
    images = torch.arange(batch, device=scores.device)[:, None, None]
    labels = torch.arange(classes, device=scores.device)[:, None]
    lowest = -float("inf")

    scores = scores.transpose(1, 2)
    wanted = (scores > (lowest if floor is None else floor)) & (labels != background)
    scores, order = scores.where(wanted, lowest).sort(descending=True, stable=True)
    if top_k is not None:  # with a slice, an export would need that many priors
        leading = torch.arange(min(count, top_k), device=scores.device)
        scores, order = scores[:, :, leading], order[:, :, leading]
    boxes = boxes[images, order, labels % boxes.shape[2]]  # classes may share one

    kept = nms(boxes, scores > lowest, keep_top_k, threshold, eta, offset).flatten(1)
    if keep_top_k is not None:
        rivals = scores.flatten(1).where(kept, lowest)
        ranks = rivals.argsort(descending=True, stable=True).argsort()
        kept = kept & (ranks < keep_top_k)

    heads = [x.to(scores.dtype).expand_as(scores) for x in [images, labels, scores]]
    rows = torch.cat([torch.stack(heads, 3), boxes.clamp(0, 1) if clip else boxes], 3)
    blanks = rows.new_full([batch, rows.shape[3] - 1], -1)
    blanks = torch.cat([images[:, 0].to(rows.dtype), blanks], 1)
    chosen = torch.cat([kept.flatten(), (~kept.any()).expand(batch)])
    return torch.cat([rows.flatten(0, 2), blanks])[chosen][None, None]


def nms(
    boxes: Tensor,
    waiting: Tensor,
    limit: int | None,
    threshold: float,
    eta: float,
    offset: float,
) -> Tensor:
    """Marks what greedy suppression keeps of each list of boxes, which come best first.

    Only those that are `waiting` take part, and a list may end once it has `limit`.
    """
    corners = boxes[..., :4].movedim(-1, 0).contiguous()
    waiting = waiting.contiguous()
    bar = boxes.new_full([1], threshold)
    state = (waiting, torch.zeros_like(waiting), torch.zeros_like(corners[0]), bar)
    exporting = False if torch.jit.is_scripting() else torch.compiler.is_exporting()
    if exporting:
        return nms_in_a_graph(corners, state, limit, eta, offset)
    while bool(goes_on(state, limit)):
        state = keep_next(corners, state, eta, offset)
    return state[1]


@torch.jit.unused
def nms_in_a_graph(
    corners: Tensor,
    state: tuple[Tensor, Tensor, Tensor, Tensor],
    limit: int | None,
    eta: float,
    offset: float,
) -> Tensor:
    """The loop of `nms`, as torch.export can record it."""
    kept: Tensor = torch.while_loop(
        lambda *state: goes_on(state, limit),
        lambda *state: keep_next(corners, state, eta, offset),
        state,
    )[1]
    return kept


def goes_on(state: tuple[Tensor, Tensor, Tensor, Tensor], limit: int | None) -> Tensor:
    """Whether any list may keep another box."""
    waiting, kept, _, _ = state
    return (
        waiting.any()
        if limit is None
        else (waiting.any(-1) & (kept.sum(-1) < limit)).any()
    )


def keep_next(
    corners: Tensor,
    state: tuple[Tensor, Tensor, Tensor, Tensor],
    eta: float,
    offset: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keeps each list's first waiting box, and drops those that now overlap too much.

    The state also has each box's largest overlap with a kept one, and the threshold.
    """
    waiting, kept, largest, bar = state
    first = waiting & (waiting.cumsum(-1) == 1)
    box = corners.where(first, 0.0).sum(-1, keepdim=True)
    sides = torch.minimum(box[2:], corners[2:]) - torch.maximum(box[:2], corners[:2])
    shared = (sides + offset).where(sides >= 0, 0.0).prod(0)
    areas = [(x[2:] - x[:2] + offset).prod(0) for x in [box, corners]]
    overlaps = shared / (areas[0] + areas[1] - shared)
    largest = overlaps.where(overlaps > largest, largest)
    bar = torch.where(bar > 0.5, bar * eta, bar)
    return waiting & ~first & (largest <= bar), kept | first, largest, bar

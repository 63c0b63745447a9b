"""Random one-layer nets for the detectors' layers, each with the loop that judges it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from . import cascade_loops as cascade
from . import region_loops as regions
from .fork_case import Case

DRAWS = {}


@dataclass
class Draw(Case):
    has_backward: bool = False  # its loop takes `g`


def drawn(**variants):
    """Registers a function of a generator; or one for each name, with those further arguments."""

    def register(draw):
        for name, arguments in (variants or {draw.__name__: ()}).items():
            DRAWS[name] = lambda rng, arguments=arguments: draw(rng, *arguments)
        return draw

    return register


def rounded(values):
    return np.float32(values).astype(float)


def normal(rng, *shape):
    return rounded(rng.normal(size=shape))


def boxes(rng, number, low=0, high=40):
    corners = np.sort(rng.uniform(low, high, (number, 2, 2)), 1).reshape(number, 4)
    return rounded(np.column_stack([rng.integers(0, 2, number), corners]))


def _regions(rng, kind, block, loop, more="", **settings):
    """Regions on half pixels, beyond the edges, and inside out."""
    x, bins, scale = normal(rng, 2, 2, *rng.integers(2, 9, 2)), rng.integers(1, 5, 2), 0.5
    rois = boxes(rng, 5, -6, 22)
    rois[::2, 1:] = (rois[::2, 1:] * 2).round() / 2
    rois[0, 1:] = rois[0, [3, 2, 1, 4]]
    text = f"{block} {{ pooled_h: {bins[0]} pooled_w: {bins[1]} spatial_scale: {scale} {more} }}"
    loop = partial(loop, bins=bins, scale=scale, **settings)
    return Draw(kind, text, [x, rois], loop, discrete=(1,), has_backward=True)


@drawn()
def corner_align(rng):
    pad = rng.choice([0, 0.25])
    more = f"pad_ratio: {pad}"
    return _regions(rng, "ROIAlign", "roi_pooling_param", regions.corner_align, more, pad=pad)


@drawn(mean_align=(2,), adaptive_align=(-1,))
def mean_align(rng, ratio):
    more = f"sampling_ratio: {ratio}"
    return _regions(rng, "ROIAlign", "roi_align_param", regions.mean_align, more, ratio=ratio)


@drawn(padded_pooling=(False,), ms_cnn_pooling=(True,))
def padded_pooling(rng, ms_cnn):
    more, loop = f"pad_ratio: 0.25 {'ms_cnn: true' * ms_cnn}", regions.padded_pool
    draw = _regions(rng, "ROIPooling", "roi_pooling_param", loop, more, pad=0.25, ms_cnn=ms_cnn)
    return replace(draw, true_gradient=not ms_cnn)


@drawn()
def roi_warping(rng):
    draw = _regions(rng, "ROIWarping", "roi_warping_param", regions.warp)
    return replace(draw, discrete=(), true_gradient=False)


@drawn()
def rotated_pooling(rng):
    draw = _regions(rng, "RotateROIPooling", "rotate_pooling_param", regions.rotated_pool)
    x = draw.bottoms[0].round()
    rois = rounded(np.column_stack([boxes(rng, 4, 0, 14), rng.uniform(-90, 180, 4)]))
    info = np.array([[2 * x.shape[2] - 1, 2 * x.shape[3], 1]], float)
    return replace(draw, bottoms=[x, rois, info], discrete=(1, 2))


@drawn()
def mask_resize(rng):
    x, size = normal(rng, 2, 2, *rng.integers(1, 9, 2)), rng.integers(1, 9, 2)
    text = f"mask_resize_param {{ output_height: {size[0]} output_width: {size[1]} }}"
    loop = partial(regions.resize_mask, size=size)
    return Draw("MaskResize", text, [x], loop, true_gradient=False, has_backward=True)


@drawn()
def mask_loss(rng):
    bottoms = [normal(rng, 3, 4), *rounded(rng.random((2, 3, 4)))]
    draw = Draw("SigmoidCrossEntropyLoss", "", bottoms, regions.weighted_sigmoid_loss)
    return replace(draw, discrete=(1, 2), fork_options=("mnc_loss",), has_backward=True)


@drawn()
def mask_pooling(rng):
    def loop(x, masks, g=None):
        return x * masks if g is None else [g * masks, (g * x).sum(1, keepdims=True)]

    bottoms = [normal(rng, 2, 3, 2, 4), normal(rng, 2, 1, 2, 4)]
    return Draw("MaskPooling", "", bottoms, loop, has_backward=True)


@drawn(
    upsample_bilinear=("height_scale: 2 width_scale: 3", (6, 12)),
    upsample_nearest=("height_scale: 3 width_scale: 2 mode: NEAREST", (9, 8)),
    upsample_to_size=("height: 7 width: 3 height_scale: 2 width_scale: 2 mode: NEAREST", (7, 3)),
    upsample_like=("mode: BILINEAR", (5, 6)),
)
def sized_upsample(rng, settings, size):
    def loop(x, *like):
        return regions.upsample(x, size, "NEAREST" not in settings)

    like = [] if "height" in settings else [normal(rng, 2, 1, *size)]
    bottoms, text = [normal(rng, 2, 2, 3, 4), *like], f"upsample_param {{ {settings} }}"
    return Draw("Upsample", text, bottoms, loop, discrete=(1,))


@drawn(softmax_ohem=("SoftmaxWithLossOHEM",), softmax_ranking=("SoftmaxWithLoss",))
def softmax_terms(rng, kind):
    bottoms = [normal(rng, 4, 3, 1, 2), rounded(rng.integers(-1, 3, (4, 1, 1, 2)))]
    text = "loss_param { ignore_label: -1 } loss_weight: [1, 0, 0]"
    loop = partial(regions.softmax_terms, ignore=-1)
    return Draw(kind, text, bottoms, loop, tops="y p terms", discrete=(1,), true_gradient=False)


@drawn(
    smooth_l1_ohem=("SmoothL1LossOHEM", "", 6),
    smooth_l1_ohem_fixed=("SmoothL1LossOHEM", "normalization: PRE_FIXED", 2.5),
    smooth_l1_fixed=("SmoothL1Loss", "normalization: PRE_FIXED", 2.5),
)
def smooth_l1_terms(rng, kind, normalization, divisor):
    text = f"loss_param {{ {normalization} pre_fixed_normalizer: 2.5 }} loss_weight: [1, 0]"
    bottoms = [normal(rng, 3, 4, 1, 2) for _ in range(3)]
    loop = partial(regions.smooth_l1_terms, divisor=divisor)
    draw = Draw(kind, text, bottoms, loop, tops="y terms", discrete=(2,), true_gradient=False)
    return replace(draw, has_backward=True)


@drawn()
def box_annotator(rng):
    shape = 9, 1, 1, 1
    bottoms = [boxes(rng, 9).reshape(9, 5, 1, 1), normal(rng, *shape), normal(rng, *shape).round()]
    text = "box_annotator_ohem_param { roi_per_img: 3 ignore_label: -7 }"
    loop = partial(regions.annotate, number=3, ignore=-7)
    return Draw("BoxAnnotatorOHEM", text, [*bottoms, normal(rng, 9, 4, 1, 1)], loop, tops="y w")


@drawn(yolov2=(0.2,), yolov2_nothing=(1,))
def yolov2(rng, least):
    text = "side: 4 num_box: 2 num_classes: 3 coords: 4 biases: [1, 2, 3, 1.5] nms_threshold: 0.3"
    text = f"detection_output_param {{ {text} confidence_threshold: {least} }}"
    loop = partial(regions.yolov2, biases=[(1, 2), (3, 1.5)], classes=3, least=least)
    return Draw(
        "DetectionOutput", text, [normal(rng, 1, 16, 4, 4)], partial(loop, most_overlap=0.3)
    )


def _coding(more=""):
    return f"bbox_reg_param {{ {cascade.CODING} {more} }}"


def _fields(sizes):
    return f"field_w: {[w for w, _ in sizes]} field_h: {[h for _, h in sizes]}"


@drawn(
    **{f"box_group_output_{mode}": (False, mode, 0.3) for mode in ("IOU", "IOMU", "IOFU")},
    **{f"box_output_{mode}": (True, mode, 0.3) for mode in ("IOU", "IOMU")},
    box_group_output_nothing=(False, "IOU", 99),
    box_output_nothing=(True, "IOU", 99),
)
def proposals(rng, ms_cnn, mode, least):
    limits = int(rng.choice([0, 12])), int(rng.choice([0, 5]))
    text = f'fg_thr: {least} nms_type: "{mode}" min_size: 6 {cascade.LIMITS} '
    text += f"max_nms_num: {limits[0]} max_post_nms_num: {limits[1]} "
    if ms_cnn:
        kind, block, loop = "BoxOutput", "box_output_param", cascade.box_output
        groups = [([(10, 14)], 8), ([(20, 16)], 16)]
        bottoms = [normal(rng, 2, 7, 4, 5), normal(rng, 2, 7, 2, 3)]
        text += f"{_fields([(10, 14), (20, 16)])} downsample_rate: [8, 16]"
    else:
        kind, block, loop = "BoxGroupOutput", "box_group_output_param", cascade.box_group_output
        groups = [([(10, 14), (12, 8)], 8), ([(20, 16)], 16)]
        shapes = (4, 2, 3, 4), (4, 4, 3, 4), (2, 2, 2, 3), (2, 4, 2, 3)
        bottoms = [normal(rng, *shape) for shape in shapes]
        text += " ".join(f"box_group_param {{ {_fields(s)} stride: {n} }}" for s, n in groups)
    text = f"{block} {{ {text} }} {_coding()}"
    return Draw(kind, text, bottoms, lambda *b: loop(b, groups, least, mode, limits), tops="y s")


@drawn(decode_bbox=("test",), decode_bbox_train=("train",))
def decode_bbox(rng, phase):
    bottoms = [normal(rng, 12, 8) * 2, boxes(rng, 12, 0, 12), rounded(rng.random((12, 6)))]
    text = f"decode_bbox_param {{ gt_iou_thr: 0.8 }} {_coding()}"
    bottoms = bottoms[: 2 + (phase == "train")]
    return Draw("DecodeBBox", text, bottoms, lambda *b: cascade.decode(*b)[0], phase=phase)


@drawn(route=(8, 16), route_low=(12, None), route_high=(None, 0.5), route_nearest=(90, 99))
def scale_route(rng, low, high):
    ends = " ".join(f"{name}_scale: {n}" for name, n in (("low", low), ("high", high)) if n)
    bottoms, text = [boxes(rng, 8), normal(rng, 8, 3)], f"scale_route_param {{ {ends} }}"
    return Draw("ScaleRoute", text, bottoms, lambda *b: cascade.route(b, low, high), tops="y z")


@drawn()
def hard_mining(rng):
    bottoms = [normal(rng, 9, 1).round(), boxes(rng, 9), normal(rng, 9, 2)]
    text = "hard_mining_param { num_roi_per_image: 2 num_image: 3 }"
    return Draw("HardMining", text, bottoms, partial(cascade.mine, each=2, images=3), tops="y z")


@drawn(targets=(-1, 4, False), targets_filled=(20, 2, False), ms_cnn_targets=(-1, 4, True))
def proposal_target(rng, batch, classes, ms_cnn):
    truth = np.column_stack([boxes(rng, 4), rng.integers(1, 4, 4), [0, 0, 0, 1]])
    truth[:, 3:5] += 5
    near = truth[[0, 0, 1, 2, 3], :5] + normal(rng, 5, 5) * [0, 1, 1, 1, 1]
    rois = rounded(np.concatenate([near, boxes(rng, 7), boxes(rng, 10, 50, 90)]))
    text = f"cls_num: 4 batch_size: {batch} fg_fraction: 0.75 bg_thr_hg: 0.4 iou_weighted: true"
    text += "" if ms_cnn else " bbox_thr_lw: 0.6 bbox_thr_hg: 0.9"
    coding = _coding(f"cls_aware: {classes > 2} {'ms_cnn: true' * ms_cnn}")
    settings = batch, classes, ms_cnn, (0, 10) if ms_cnn else (0.6, 0.9)
    return Draw(
        "ProposalTarget",
        f"proposal_target_param {{ {text} }} {coding}",
        [rois, rounded(truth)],
        lambda *b: cascade.proposal_targets(*b, *settings),
        tops="y labels targets inside outside matched weights",
    )


@drawn(box_accuracy=(3, False), box_accuracy_shared=(2, False), ms_cnn_box_accuracy=(3, True))
def box_accuracy(rng, classes, ms_cnn):
    labels, shares = rng.integers(0, 3, 12), rng.choice([0.6, 1], 12)
    matched = rounded(np.column_stack([labels, boxes(rng, 12, 0, 9)[:, 1:], shares]))
    bottoms = [normal(rng, 12, 4 * classes), boxes(rng, 12, 0, 9), matched]
    text = _coding(f"cls_aware: {classes > 2} {'ms_cnn: true' * ms_cnn}")
    loop = partial(cascade.box_accuracy, ms_cnn=ms_cnn)
    return Draw("BboxAccuracy", text, bottoms, loop, tops="y before")


def anchor_head(rng, ms_cnn, classes, size=(3, 5)):
    """The bottoms, the anchors' sizes and the settings that losses and accuracies share."""
    sizes = [(10, 14)] if ms_cnn else [(10, 14), (12, 8)]
    shape = 2 * len(sizes), 1, *size
    head = normal(rng, shape[0], classes + 4, *size)
    labels = rng.choice(3, shape, p=[0.86, 0.07, 0.07])
    true = [rng.uniform(3, 25, shape) for _ in range(4)]
    truth = rounded(np.concatenate([labels, *true, rng.uniform(0, 0.8, shape)], 1))
    fields = (
        "field_w: 10 field_h: 14 downsample_rate: 8" if ms_cnn else f"{_fields(sizes)} stride: 8"
    )
    text = f"cls_num: {classes} objectness: {classes == 2} {fields} {cascade.LIMITS}"
    return [*np.split(head, [] if ms_cnn else [classes], 1), truth], sizes, text


@drawn(group_accuracy=(False, 1), ms_cnn_accuracy=(True, 1), ms_cnn_top_2=(True, 2))
def anchor_accuracy(rng, ms_cnn, top_k):
    bottoms, sizes, text = anchor_head(rng, ms_cnn, 3 if top_k > 1 else rng.integers(2, 4))
    kind, text = "DetectionGroupAccuracy", f"detection_group_accuracy_param {{ {text} }}"
    if ms_cnn:
        kind, text = (
            kind.replace("Group", ""),
            f"{text.replace('group_', '')[:-1]} top_k: {top_k} }}",
        )

    def loop(*b):
        return cascade.anchor_accuracy(np.concatenate(b[:-1], 1), b[-1], sizes, top_k, ms_cnn)

    return Draw(kind, f"{text} {_coding()}", bottoms, loop, tops="y overlap")


@drawn(
    group_loss=(False, True, False),
    group_loss_weighted=(False, False, True),
    ms_cnn_loss=(True, True, False),
    ms_cnn_loss_weighted=(True, False, True),
)
def anchor_loss(rng, ms_cnn, is_smooth, is_weighted):
    bottoms, sizes, text = anchor_head(rng, ms_cnn, rng.integers(2, 4))
    text += f" bg_multiple: 2 lambda: 0.5 pos_neg_weighted: {is_weighted}"
    if ms_cnn:
        text += f' sample_mode: "bootstrap" bb_smooth: {is_smooth} iou_weighted: {is_weighted}'
        kind, text = "DetectionLoss", f"detection_loss_param {{ {text} }}"
    else:
        text += ' neg_mining_type: "bootstrap"' + ' bbox_loss_type: "Euclidean_L2"' * (
            not is_smooth
        )
        kind, text = "DetectionGroupLoss", f"detection_group_loss_param {{ {text} }}"

    def loop(*b, g=None):
        head = np.concatenate(b[:-1], 1)
        return cascade.anchor_loss(head, b[-1], sizes, ms_cnn, is_smooth, is_weighted, g)

    draw = Draw(kind, f"{text} {_coding()}", bottoms, loop, true_gradient=False, has_backward=True)
    return replace(draw, discrete=(len(bottoms) - 1,))

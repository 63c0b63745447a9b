"""Random one-layer nets for the chip vendors' layers, each with the loop that judges it."""

from functools import partial

import numpy as np

from . import fork_loops as loops
from . import ssd_loops as ssd
from . import vendor_loops as vendors
from .detection_draws import normal, rounded
from .fork_case import Case

_NO_DIFFS = {"discrete": (0, 1), "true_gradient": False}


def _picture(rng, channels=2):
    return normal(rng, 2, channels, *rng.integers(5, 9, 2))


def _window(rng, least=1):
    kernel, stride = rng.integers(least, 4, 2), rng.integers(1, least + 2, 2)
    stride = np.minimum(stride, kernel) if least > 1 else stride
    text = "kernel_h: {} kernel_w: {} stride_h: {} stride_w: {}".format(*kernel, *stride)
    return kernel, stride, text


def _sides(sides):
    if sides is None:
        return "pad_type: 1"
    return "pad_t: {} pad_b: {} pad_l: {} pad_r: {}".format(*np.ravel(sides))


def _uneven(rng):
    sides = rng.integers(-1, 3, (2, 2))
    sides[1, 1] = sides[1, 0] + 1 + (sides[1, 0] < 0)
    return sides


def convolution(rng, is_same):
    (kernel, stride, window), (dilation, group) = _window(rng), rng.integers(1, 3, 2)
    sides, x = None if is_same else _uneven(rng), normal(rng, 2, 2, *rng.integers(7, 10, 2))
    text = f"num_output: 4 {window} {_sides(sides)} dilation: {dilation} group: {group}"
    loop = partial(vendors.convolve, sides=sides, stride=stride, dilation=dilation, group=group)
    blobs = [normal(rng, 4, 2 // group, *kernel), normal(rng, 4)]
    return Case("Convolution", f"convolution_param {{ {text} }}", [x], loop, blobs)


def deconvolution(rng):
    (kernel, stride, window), sides = _window(rng), _uneven(rng)
    text = f"convolution_param {{ num_output: 3 {window} {_sides(sides)} }}"
    loop = partial(vendors.deconvolve, sides=sides, stride=stride)
    x, blobs = normal(rng, 2, 2, 6, 7), [normal(rng, 2, 3, *kernel), normal(rng, 3)]
    return Case("Deconvolution", text, [x], loop, blobs)


def pooling(rng, method, padding):
    (kernel, stride, window), round_up = _window(rng, 2), bool(rng.integers(2))
    sides = None if padding == "same" else rng.integers(0, kernel[:, None], (2, 2))
    if padding == "uneven":
        sides[1] = 1, 0
    elif padding == "even":
        sides[:] = 1
    padded = "pad: 1" if (padding, method) == ("even", "AVE_EXC_PAD") else _sides(sides)
    text = f"pooling_param {{ pool: {method} {window} {padded} ceil_mode: {round_up} }}"
    settings = {"kernel": kernel, "stride": stride, "sides": sides, "round_up": round_up}
    return Case("Pooling", text, [_picture(rng)], partial(vendors.pool, method=method, **settings))


def limited_relu(rng, is_plain):
    slope, maximum, minimum = (0, 0, 0) if is_plain else rng.choice([0, 0.25, 4, -1], 3)
    relu6 = is_plain or bool(rng.integers(2)) or not (maximum > 0 or minimum)
    text = f"negative_slope: {slope} relu6: {relu6} maximum: {maximum} minimum: {minimum}"
    loop = loops.each(lambda v: vendors.limit(v, slope, relu6, maximum, minimum))
    x = rounded(5 * _picture(rng))
    return Case("ReLU", f"relu_param {{ {text} }}", [x], loop, true_gradient=is_plain)


def hard_swish(rng):
    loop = loops.each(lambda v: v * min(max(v + 3, 0), 6) / 6)
    return Case("HardSwish", "", [rounded(3 * _picture(rng))], loop)


def broadcasting(rng, kind):
    shapes = [np.where(rng.integers(3, size=4), (2, 3, 4, 2), 1) for _ in "ab"]
    bottoms = [normal(rng, *shapes[0]), normal(rng, *shapes[1][rng.integers(4) :])]
    return Case(kind, "", bottoms, np.add if kind == "Add" else np.multiply)


def mul_by_blob(rng):
    text = "mul_param { mul_shape: [2, 1, 1] }"
    return Case("Mul", text, [_picture(rng)], np.multiply, [normal(rng, 2, 1, 1)])


def darknet_batch_norm(rng, phase):
    def loop(x, means, variances, weight):
        mean, variance = loops.moments(x) if phase == "train" else (means, variances) / weight
        return (x - mean[:, None, None]) / (np.sqrt(variance) + 0.25)[:, None, None]

    blobs = [normal(rng, 2), abs(normal(rng, 2)), np.array([2.0])]
    text = "batch_norm_param { eps: 0.25 add_eps_before_sqrt: false }"
    is_true = phase == "test"  # in TRAIN the fork keeps BVLC's backward
    return Case("BatchNorm", text, [_picture(rng)], loop, blobs, phase=phase, true_gradient=is_true)


def squeeze(rng):
    axes = [(), (1,), (1, 3), (-1,)][rng.integers(4)]
    text = f"squeeze_param {{ axis: {list(axes)} }}"
    return Case("Squeeze", text, [normal(rng, 2, 1, 3, 1)], lambda x: x.squeeze(axes or None))


def pad(rng):
    sides = rng.integers(0, 3, (4, 2))
    text = f"pad_param {{ paddings: {sides.ravel().tolist()} constant_values: 1.5 }}"
    loop = partial(np.pad, pad_width=sides, constant_values=1.5)
    return Case("Pad", text, [normal(rng, 2, 2, 3, 4)], loop)


def depth_to_space(rng, order):
    x = normal(rng, 2, 2, 3, 8) if order == "NHWC" else normal(rng, 2, 8, 2, 3)
    text = f'depth_to_space_param {{ block_size: 2 data_format: "{order}" }}'
    return Case("DepthToSpace", text, [x], lambda x: vendors.depth_to_space(x, 2, order))


def pixel_shuffler(rng):
    text, x = "reshape_param { pixelshuffler: 2 }", normal(rng, 2, 8, 2, 3)
    return Case("Reshape", text, [x], lambda x: vendors.depth_to_space(x, 2, "CRD"))


def blocks(rng, to_batch):
    block, sides = rng.integers(1, 4, 2), rng.integers(0, 2, (2, 2))
    shape, listed = f"block_shape: {block.tolist()}", sides.ravel().tolist()
    if to_batch:
        x = normal(rng, 2, *(3 * block - sides.sum(1)), 2)
        text = f"space_to_batch_nd_param {{ {shape} paddings: {listed} }}"
        return Case("SpaceToBatchND", text, [x], lambda x: vendors.space_to_batch(x, block, sides))
    x = normal(rng, 2 * block.prod(), 3, 4, 2)
    text = f"batch_to_space_nd_param {{ {shape} crops: {listed} }}"
    return Case("BatchToSpaceND", text, [x], lambda x: vendors.batch_to_space(x, block, sides))


def resize(rng, linear, flag):
    x, axis = normal(rng, 2, *rng.integers(2, 7, 3)), rng.integers(1, 3)
    sizes = rng.integers(1, 12, 2)
    text = "output_height: {} output_width: {}".format(*sizes)
    if rng.integers(2):
        scales = rng.choice([0.5, 1.5, 2, 2], 2)
        text = "scale_height: {} scale_width: {}".format(*scales)
        sizes = (x.shape[axis : axis + 2] * scales).astype(int)
    text += f' data_format: "{"NHWC" if axis == 1 else "NCHW"}"' + f" {flag}: true" * bool(flag)
    kind, block = ("Bilinear", "bilinear") if linear else ("NearestNeighbor", "nearest_neighbor")
    loop = partial(vendors.resize, first_axis=axis, sizes=sizes, flag=flag, linear=linear)
    return Case(f"Resize{kind}", f"resize_{block}_param {{ {text} }}", [x], loop)


def upsample_darknet(rng):
    text = "upsample_darknet_param { stride: 3 }"
    return Case("UpsampleDarknet", text, [normal(rng, 2, 2, 2, 3)], lambda x: loops.nearest(x, 3))


def converted_priors(rng, order):
    cells, image = rng.integers(1, 4, 2), rng.integers(100, 200, 2)
    clip, yx_order = bool(rng.integers(2)), order == "ssd" or bool(rng.integers(2))
    text = "min_size: [60, 90] max_size: [70, 130] aspect_ratio: [2, 3]"
    text += f" {order}: true" * (order in ("tf", "keras"))
    text = "box_width: [60, 90] box_height: [70, 130]" if order == "listed" else text
    text += f" clip: {clip} yx_order: {yx_order} variance: [0.1, 0.1, 0.2, 0.3]"
    want = vendors.converted_priors(
        cells, image, order, (60, 90), (70, 130), [2, 3], clip, yx_order
    )
    bottoms = [np.zeros((1, 1, *cells)), np.zeros((1, 1, *image))]
    return Case("PriorBox", f"prior_box_param {{ {text} }}", bottoms, lambda *_: want, **_NO_DIFFS)


def _priors(*maps):
    """Two boxes on each cell."""
    parts = [ssd.prior_boxes(cells, (50, 50), [20], [40], variance=(0.25,)) for cells in maps]
    return rounded(np.concatenate(parts, 2))


def _selection(rng):
    floor, most = rng.choice([0.1, 0.5, 2], p=[0.45, 0.45, 0.1]), rng.integers(2, 9)
    text = (
        f"code_type: CENTER_SIZE confidence_threshold: {floor} keep_top_k: {most} "
        "nms_param { nms_threshold: 0.4 top_k: 9 }"
    )
    settings = {"code_type": "CENTER_SIZE", "confidence_threshold": floor, "keep_top_k": most}
    return text, settings | {"nms_param": {"nms_threshold": 0.4, "top_k": 9}}


def unjoined_detections(rng, batch=2):
    (text, settings), maps = _selection(rng), [(2, 3), (1, 2)]
    scores = [rounded(rng.random((batch, 3, 2, height * width))) for height, width in maps]
    bottoms = [*scores, *(normal(rng, batch, 8, *cells) for cells in maps), _priors(*maps)]
    text = f"detection_output_param {{ num_classes: 3 no_permute: true nbottom: 2 {text} }}"
    loop = partial(vendors.unjoined_detections, num_classes=3, **settings)
    return Case("DetectionOutput", text, bottoms, loop)


def extended_detections(rng):
    text, settings = _selection(rng)
    bottoms = [normal(rng, 2, 2, 3, 8), rounded(rng.random((2, 24))), _priors((2, 3))]
    text = f"detection_output_param {{ num_classes: 2 {text} }}"
    loop = partial(vendors.extended_detections, **settings)
    return Case("DetectionOutputExtended", text, bottoms, loop)


def grn(rng, dummy):
    def loop(x):
        return x / np.sqrt(0.5 + sum(x[:, c] ** 2 for c in range(x.shape[1])))[:, None]

    text = f"grn_param {{ bias: 0.5 dummy_backward: {dummy} }}"
    return Case("GRN", text, [_picture(rng, 3)], loop, true_gradient=not dummy)


def scale_filter(rng, phase):
    factor, text = 1.5 if phase == "train" else 1, "min_scale: 1.5 max_scale: 1.5"
    block = f"scale_filter_param {{ {text} }}"
    return Case("ScaleFilter", block, [_picture(rng)], lambda x: factor * x, phase=phase)


def _variants(draw, *choices):
    return {
        "_".join([draw.__name__, *map(str, choice)]).lower(): lambda rng, c=choice: draw(rng, *c)
        for choice in (choices or [()])
    }


_BOTH, _PHASES = ((False,), (True,)), (("test",), ("train",))
_FLAGS = ("", "align_corners", "half_pixel_centers")
_METHODS, _PADDINGS = ("MAX", "AVE", "AVE_EXC_PAD"), ("same", "even", "uneven")

TOOLBOX = (
    _variants(grn, *_BOTH) | _variants(scale_filter, *_PHASES) | _variants(extended_detections)
)
SYNOPSYS = {
    **_variants(convolution, *_BOTH),
    **_variants(pooling, *((method, padding) for method in _METHODS for padding in _PADDINGS)),
    **_variants(limited_relu, *_BOTH),
    **_variants(broadcasting, ("Add",), ("Mul",)),
    **_variants(darknet_batch_norm, *_PHASES),
    **_variants(depth_to_space, ("NHWC",), ("NCHW",), ("DCR",), ("CRD",)),
    **_variants(blocks, *_BOTH),
    **_variants(resize, *((True, flag) for flag in (*_FLAGS, "pytorch_half_pixel"))),
    **_variants(resize, *((False, flag) for flag in (*_FLAGS, "half_pixel_onnx"))),
    **_variants(converted_priors, ("tf",), ("keras",), ("ssd",), ("listed",)),
    **{
        draw.__name__: draw
        for draw in (
            *(deconvolution, hard_swish, mul_by_blob, squeeze, pad, pixel_shuffler),
            *(upsample_darknet, unjoined_detections),
        )
    },
}
DRAWS = SYNOPSYS | TOOLBOX

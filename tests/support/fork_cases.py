"""One-layer nets for the forks' layers whose shapes do not depend on values."""

import math
from importlib import import_module
from pkgutil import iter_modules

import numpy as np

from . import fork_loops as loops
from .fork_case import Case, normal, positive, rng
from .forks import __path__ as _tasks


def nd(block, more="", **shapes):
    listed = " ".join(f"{name}_shape {{ dim: {list(dims)} }}" for name, dims in shapes.items())
    return f"{block}_param {{ {listed} {more} }}"


def _nd_pool(x, method, **window):
    settings = nd("pooling", f"pool: {method}", **window)
    return Case("NdPooling", settings, [x], lambda x: loops.pool(x, method, **window))


def _global_pool(method):
    settings = nd("pooling", f"pool: {method} global_pooling: true", kernel=(1, 1, 1))
    window = {"kernel": CLIP.shape[2:], "stride": (1, 1, 1), "pad": (0, 0, 0)}
    return Case("NdPooling", settings, [CLIP], lambda x: loops.pool(x, method, **window))


def _interp(settings, size, crop=(0, 0), opencv=False):
    block = f"interp_param {{ {settings} }}"
    return Case("Interp", block, [X], lambda x: loops.interp(x, size, *crop), opencv=opencv)


def _reorg(x, stride, reverse, opencv=False):
    block = f"reorg_param {{ stride: {stride} {'reverse: true' * reverse} }}"
    return Case("Reorg", block, [x], lambda x: loops.reorg(x, stride, reverse), opencv=opencv)


def _nearest(x, scale):
    block = f"upsample_param {{ scale: {scale} }}"
    return Case("Upsample", block, [x], lambda x: loops.nearest(x, scale))


def _unpool(settings, size):
    x = normal(2, 2, 2, 3)
    mask = np.array([rng.permutation(math.prod(size))[:6] for _ in range(4)]).reshape(x.shape)
    bottoms, block = [x, mask.astype(float)], f"upsample_param {{ {settings} }}"
    return Case("Upsample", block, bottoms, lambda *b: loops.unpool(*b, size), discrete=(1,))


def _smooth_l1(count, sigma):
    bottoms, block = (
        [normal(3, 4) for _ in range(count)],
        f"smooth_l1_loss_param {{ sigma: {sigma} }}",
    )
    return Case(
        "SmoothL1Loss",
        block,
        bottoms,
        lambda *b: loops.smooth_l1(*b, sigma=sigma),
        discrete=(2, 3),
        true_gradient=count != 3,  # inside weights alone are left out of it
    )


def _by_batch(eps, scale_at):
    def loop(x, *blobs):
        return loops.normalise(x, *loops.moments(x), eps, *blobs[scale_at : scale_at + 2])

    return loop


def _bn(x, scale, shift, mean, variance):
    return loops.normalise(x, mean, variance, 0.01, scale, shift)


def _nvidia(x, mean, variance, factor, scale, shift):
    return loops.normalise(x, mean, variance, 1e-5, scale, shift)


def _intel(x, mean, variance, factor, *affine):
    return loops.normalise(x, mean / factor, variance / factor, 1e-5, *affine)


X, CLIP = normal(2, 4, 4, 6), normal(2, 2, 4, 5, 6)
SCALE, SHIFT, MEAN, VARIANCE = normal(4), normal(4), normal(4), positive(4)
BN_BLOBS = [blob.reshape(1, 4, 1, 1) for blob in (SCALE, SHIFT, MEAN, VARIANCE)]
NVIDIA_BLOBS = [MEAN, VARIANCE, np.ones(1), SCALE, SHIFT]
INTEL_BLOBS = [MEAN, VARIANCE, np.array([2.5]), SCALE, SHIFT]
ROIS = np.array([[0, 0, 0, 11, 7], [1, 1, 3, 9, 5], [1, 4.6, 2.2, 5, 3], [0, -3, -5, 30, 9]], float)

CASES = {
    "relu6": Case("ReLU6", "", [X * 5], loops.each(lambda v: min(max(v, 0), 6)), opencv=True),
    "relu6_slope": Case(
        "ReLU6",
        "relu6_param { negative_slope: 0.25 }",
        [X * 5],
        loops.each(lambda v: min(v if v > 0 else v / 4, 6)),
    ),
    "mish": Case(
        "Mish",
        "",
        [X * 3],
        loops.each(lambda v: v * math.tanh(math.log1p(math.exp(v)))),
        opencv=True,
    ),
    "ceil_mode": Case(
        "Pooling",
        "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }",
        [X],
        lambda x: loops.pool(x, "MAX", (3, 3), (2, 2), (0, 0), math.floor),
        opencv=True,
    ),
    "scale_train": Case(
        "Dropout",
        "dropout_param { dropout_ratio: 0.25 scale_train: false }",
        [X],
        lambda x: x * 0.75,
        opencv=True,
    ),
    "convolution_depthwise": Case(
        "ConvolutionDepthwise",
        "convolution_param { num_output: 4 kernel_size: 3 stride: 2 pad: 1 }",
        [X],
        lambda *v: loops.convolve(*v, stride=2, pad=1, group=4),
        [normal(4, 1, 3, 3), normal(4)],
        opencv=True,
    ),
    "convolution_depthwise_bare": Case(
        "ConvolutionDepthwise",
        "convolution_param { kernel_h: 2 kernel_w: 3 dilation: 2 group: 3 bias_term: false }",
        [X],
        lambda *v: loops.convolve(*v, None, stride=1, pad=0, dilation=2, group=4),
        [normal(4, 1, 2, 3)],
    ),
    "depthwise_convolution": Case(
        "DepthwiseConvolution",
        "convolution_param { num_output: 8 group: 4 kernel_size: 3 }",
        [X],
        lambda *v: loops.convolve(*v, stride=1, pad=0, group=4),
        [normal(8, 1, 3, 3), normal(8)],
    ),
    "shuffle": Case(
        "ShuffleChannel",
        "shuffle_channel_param { group: 2 }",
        [normal(2, 6, 2, 3)],
        lambda x: loops.shuffle(x, 2),
        opencv=True,
    ),
    "axpy": Case("Axpy", "", [normal(2, 4, 1, 1), X, normal(*X.shape)], loops.axpy),
    "axpy_flat": Case("Axpy", "", [normal(2, 4), X, normal(*X.shape)], loops.axpy),
    "nearest": _nearest(X[:, :2], 2),
    "nearest_by_3": _nearest(normal(2, 2, 3), 3),
    "nearest_by_1": _nearest(X, 1),
    "unpool": _unpool("", (4, 6)),
    "unpool_pad_out": _unpool("scale_h: 2 scale_w: 3 pad_out_h: true", (3, 9)),
    "unpool_size": _unpool("upsample_h: 5 upsample_w: 7 scale: 3", (5, 7)),
    "reorg": _reorg(normal(1, 8, 4, 6), 2, False, opencv=True),
    "reorg_by_3": _reorg(normal(2, 9, 3, 6), 3, False),
    "reorg_reverse": _reorg(normal(2, 8, 2, 3), 2, True),
    "interp_size": _interp("height: 7 width: 4", (7, 4), opencv=True),
    "interp_zoom": _interp("zoom_factor: 2", (7, 11), opencv=True),
    "interp_shrink": _interp("shrink_factor: 4", (1, 2)),
    "interp_one_factor_first": _interp("zoom_factor: 1 height: 9 width: 9", (4, 6)),
    "interp_size_before_both": _interp(
        "zoom_factor: 3 shrink_factor: 2 height: 2 width: 3", (2, 3)
    ),
    "interp_both": _interp("zoom_factor: 3 shrink_factor: 2", (4, 7)),
    "interp_cropped": _interp("zoom_factor: 2 pad_beg: -1 pad_end: -1", (3, 7), (1, 1)),
    "bn": Case("BN", "bn_param { eps: 0.01 }", [X], _bn, BN_BLOBS),
    "bn_flat_blobs": Case(
        "BN", "bn_param { eps: 0.01 }", [normal(3, 4)], _bn, [b.reshape(1, 4) for b in BN_BLOBS]
    ),
    "bn_train": Case("BN", "", [X], _by_batch(1e-5, 0), BN_BLOBS, phase="train"),
    "bn_frozen": Case(
        "BN", "bn_param { eps: 0.01 frozen: true }", [X], _bn, BN_BLOBS, phase="train"
    ),
    "bn_inverse_std": Case(
        "BN",
        "",
        [X],
        lambda x, scale, shift, mean, inverse: (x - mean) * inverse * scale + shift,
        BN_BLOBS,
        fork_options=("bn_inverse_std",),
    ),
    "segnet_bn_by_weights": Case("BN", "", [X], _by_batch(1e-9, 0), BN_BLOBS[:2]),
    "segnet_bn_tops": Case(
        "BN",
        "bn_param { bn_mode: LEARN }",
        [X],
        lambda x, *b: (
            _by_batch(1e-9, 0)(x, *b),
            *(m.reshape(1, 4, 1, 1) for m in loops.moments(x)),
        ),
        BN_BLOBS[:2],
        tops="y mean variance",
    ),
    "segnet_bn_inference": Case(
        "BN", "bn_param { bn_mode: INFERENCE }", [X], lambda x, a, b: x * a + b, BN_BLOBS[:2]
    ),
    "nvidia": Case(
        "BatchNorm",
        "batch_norm_param { scale_bias: true }",
        [X],
        _nvidia,
        NVIDIA_BLOBS,
        opencv=True,
    ),
    "nvidia_by_filler": Case(
        "BatchNorm",
        "batch_norm_param { scale_filler { value: 1 } eps: 1e-9 }",
        [X],
        _nvidia,
        [MEAN, VARIANCE / 2**16, np.array([3.0]), SCALE / 256, SHIFT],
    ),
    "nvidia_old_order": Case(
        "BatchNorm",
        "param { lr_mult: 1 } param { lr_mult: 1 }",
        [X],
        lambda x, scale, shift, mean, variance, _: _nvidia(x, mean, variance, 1, scale, shift),
        [*BN_BLOBS, np.full((1, 1, 1, 1), 5000.0)],
    ),
    "nvidia_train": Case(
        "BatchNorm",
        "batch_norm_param { scale_bias: true }",
        [X],
        _by_batch(1e-5, 3),
        NVIDIA_BLOBS,
        phase="train",
    ),
    "intel_by_weights": Case("BatchNorm", "", [X], _intel, INTEL_BLOBS),
    "intel_without_bias": Case("BatchNorm", 'engine: "MKLDNN"', [X], _intel, INTEL_BLOBS[:4]),
    "intel_train": Case(
        "BatchNorm",
        "batch_norm_param { use_weight_bias: true bias_term: false }",
        [X],
        _by_batch(1e-5, 3),
        INTEL_BLOBS[:4],
        phase="train",
    ),
    "roi_pooling": Case(
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }",
        [X, ROIS],
        lambda *v: loops.roi_pool(*v, (2, 3), 0.5),
        discrete=(1,),
        opencv=True,
    ),
    "psroi_pooling": Case(
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }",
        [normal(2, 8, 4, 6), ROIS],
        lambda *v: loops.psroi_pool(*v, 2, 2, 0.5),
        discrete=(1,),
        opencv=True,
    ),
    "smooth_l1": _smooth_l1(2, 1),
    "smooth_l1_inside": _smooth_l1(3, 1),
    "smooth_l1_both": _smooth_l1(4, 1.5),
    "smooth_l1_fast_rcnn": Case(
        "SmoothL1Loss",
        "loss_param { normalization: FULL }",
        [X, X[::-1] * 2],
        loops.smooth_l1,
        fork_options=("fast_rcnn_loss",),
    ),
    "smooth_l1_rfcn": Case(
        "SmoothL1Loss",
        "",
        [X, X[::-1] * 2],
        lambda a, b: loops.smooth_l1(a, b) / (a.shape[2] * a.shape[3]),
        fork_options=("rfcn_loss",),
    ),
    "hed_loss": Case(
        "SigmoidCrossEntropyLoss",
        "",
        [X, (X[::-1] > 0.5).astype(float)],
        lambda x, labels: loops.balanced_loss(x, labels)[0],
        discrete=(1,),
        fork_options=("hed_loss",),
    ),
    "center_loss": Case(
        "CenterLoss",
        "center_loss_param { num_output: 3 }",
        [normal(4, 2, 3), np.array([2.0, 0, 2, 2])],
        loops.center_loss,
        [normal(3, 6)],
        discrete=(1,),
        true_gradient=False,
    ),
    "unit_norm": Case("Normalize", "", [normal(3, 5)], lambda x: loops.unit_norm(x, "L2")[0]),
    "unit_norm_l1": Case(
        "Normalize",
        'normalize_param { normalize_type: "L1" bp_norm: true }',
        [X],
        lambda x: loops.unit_norm(x, "L1"),
        tops="y norm",
    ),
    "unit_norm_l2": Case(
        "Normalize",
        "normalize_param { bp_norm: true }",
        [X],
        lambda x: loops.unit_norm(x, "L2"),
        tops="y norm",
    ),
    "crop_center": Case(
        "CropCenter",
        "crop_center_param { crop_size: [0, 1, 1, 2] }",
        [X],
        lambda x: x[:, 1:3, 1:3, 2:4],
    ),
    "nd_convolution": Case(
        "NdConvolution",
        nd("convolution", "num_output: 2", kernel=(2, 3, 3), stride=(1, 2, 3), pad=(0, 1, 0)),
        [CLIP[:1]],
        lambda x, w, b: loops.convolve(x, w, b.ravel(), stride=(1, 2, 3), pad=(0, 1, 0)),
        [normal(2, 2, 2, 3, 3), normal(1, 1, 1, 1, 2)],
    ),
    "nd_max": _nd_pool(CLIP, "MAX", kernel=(1, 2, 3), stride=(1, 2, 2), pad=(0, 1, 0)),
    "nd_mean": _nd_pool(CLIP, "AVE", kernel=(2, 3, 3), stride=(2, 2, 1), pad=(0, 1, 2)),
    "nd_max_planar": _nd_pool(X, "MAX", kernel=(3, 2), stride=(2, 2), pad=(0, 1)),
    "nd_mean_planar": _nd_pool(X, "AVE", kernel=(2, 2), stride=(2, 2), pad=(0, 1)),
    "nd_global_max": _global_pool("MAX"),
    "nd_global_mean": _global_pool("AVE"),
}
# Where a fork's gradient is not the derivative: from the top's diff, the bottoms and the blobs.
GRADIENTS = {}
for _task in iter_modules(_tasks):
    _more = import_module(f".forks.{_task.name}", __package__)
    assert not _more.CASES.keys() & CASES.keys()
    CASES |= _more.CASES
    GRADIENTS |= getattr(_more, "GRADIENTS", {})

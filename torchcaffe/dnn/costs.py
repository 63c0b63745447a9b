"""OpenCV's own count of a layer's operations, which `getFLOPS` gives."""

from ..core.shapes import Shape, count
from ..graph import Node
from ..layers.forks.detection.ssd.prior_box import PriorBox
from ..layers.stock.convolution import Convolution, Deconvolution
from ..layers.stock.lrn import LRN
from ..layers.stock.mvn import MVN
from ..layers.stock.pointwise import Power
from ..layers.stock.pooling import Pooling

# For each value of each bottom, by OpenCV's name of the type.
_PER_VALUE = {
    **dict.fromkeys(("AbsVal", "HardSwish", "Log", "PReLU", "ReLU", "TanH"), 1),
    **dict.fromkeys(("ELU", "ReLU6", "Scale"), 2),
    **dict.fromkeys(("BatchNorm", "Exp", "Mish", "Sigmoid", "Swish"), 3),
    "Softmax": 4,
    "BNLL": 5,
    "Reorg": 21,
}


def flops(kind: str, node: Node | None, bottoms: list[Shape], tops: list[Shape]) -> int:
    """`node` is None for the first of the two layers that OpenCV makes of one."""
    layer, values = node and node.layer, sum(map(count, bottoms))
    if kind in _PER_VALUE:
        return _PER_VALUE[kind] * values
    if kind == "Eltwise":
        return len(bottoms) * count(bottoms[0])
    if kind == "MVN":
        mean_only = isinstance(layer, MVN) and not layer.normalize_variance
        return 6 * values + 3 * count(bottoms[0][: 1 if mean_only else 2])
    if node is None:
        return 0
    if isinstance(layer, Convolution | Deconvolution):  # whose groups it does not count
        products = 2 * count(node.param_specs[0].shape[2:]) * bottoms[0][1]
        if isinstance(layer, Deconvolution):
            return products * values
        return (products + 1) * count(tops[0])
    if kind == "InnerProduct":
        return 3 * count(node.param_specs[0].shape) * count(tops[0][:-1])
    if isinstance(layer, Pooling):
        area = count(layer.window.kernel) if layer.window else 1
        return (area + (layer.pool != "MAX")) * count(tops[0])
    if kind in ("ROIPooling", "PSROIPooling"):
        return 2 * count(tops[0])
    if kind == "Dropout" and not node.message.dropout_param.scale_train:
        return 2 * values
    if isinstance(layer, Power):
        return (2 if node.message.power_param.power == 1 else 10) * values
    if isinstance(layer, LRN):
        return _lrn_flops(node, bottoms[0])
    if isinstance(layer, PriorBox):
        boxes = len(layer.priors.sizes) * len(layer.priors.offsets)
        return 4 * boxes * sum(count(shape[2:]) for shape in bottoms)
    return node.layer.flops(bottoms, tops)


def _lrn_flops(node: Node, x: Shape) -> int:
    settings = node.message.lrn_param
    size: int = settings.local_size
    if settings.norm_region == settings.WITHIN_CHANNEL:
        return count(x) * (2 * size**2 + 2)
    reach, channels = (size - 1) // 2, x[1]
    sliding = size + 2 * (channels - size) if reach < channels else 0
    return (x[0] * (2 * min(reach, channels) + 4 * channels) + sliding) * count(x[2:])

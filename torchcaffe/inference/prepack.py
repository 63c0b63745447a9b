"""Lays weights out for oneDNN once, where a plain call does so every time."""

from torch import Tensor

from ..layers import onednn
from ..layers.convolution import Convolution
from ..layers.inner_product import InnerProduct
from ..shapes import Shape, count


def is_worth_packing(weight: Tensor, top: Shape) -> bool:
    work = count(top) * count(weight.shape[1:])
    return work >= onednn.LEAST_WORK // 4 and onednn.has_kernels_for(weight)


def prepacked(
    layer: Convolution | InnerProduct,
    weight: Tensor,
    bottom: Shape,
    top: Shape,
    earlier: Tensor | None,
) -> Tensor | None:
    """The weights for a call at those shapes; None where the layer's own forward is better.

    A convolution's layout depends on the shapes. Given another, oneDNN takes ten times as long.
    """
    if not is_worth_packing(weight, top):
        return None
    if isinstance(layer, InnerProduct):
        return onednn.ops._reorder_linear_weight(weight) if earlier is None else earlier
    if not layer.geometry.fits(bottom[2:]):
        return None
    _, stride, pad, dilation = layer.geometry
    reorder = onednn.ops._reorder_convolution_weight
    return reorder(weight, pad, stride, dilation, layer.group, bottom)

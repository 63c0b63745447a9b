"""The layer types of BVLC Caffe. Importing a file registers those in it.

Pooling, Eltwise and Convolution are the examples to follow.
"""

from . import (  # noqa: F401
    activations,
    batch_norm,
    class_losses,
    convolution,
    distance_losses,
    dropout,
    eltwise,
    im2col,
    inner_product,
    joining,
    lrn,
    metrics,
    mvn,
    pointwise,
    pooling,
    recurrent,
    reduction,
    scale,
    selection,
    softmax,
    sources,
    spp,
    views,
)

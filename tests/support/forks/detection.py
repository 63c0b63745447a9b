"""Cases for detectors other than SSD. Their random draws are tried in test_detector_layers.py."""

import numpy as np

from .. import fork_loops as loops
from ..detection_draws import DRAWS
from ..fork_case import Case, normal

_DRAWN = (
    *("corner_align", "mean_align", "padded_pooling", "roi_warping", "mask_resize", "mask_pooling"),
    *("upsample_bilinear", "upsample_nearest", "upsample_to_size", "upsample_like", "mask_loss"),
    *("softmax_ohem", "softmax_ranking", "smooth_l1_ohem_fixed", "group_loss", "ms_cnn_loss"),
)

CASES = {name: DRAWS[name](np.random.default_rng(1)) for name in _DRAWN} | {
    "upsample_stride": Case(
        "Upsample",
        "upsample_param { scale: 3 stride: 2 }",
        [normal(2, 2, 2, 3)],
        lambda x: 3 * loops.nearest(x, 2),
    ),
    "upsample_strides": Case(
        "Upsample",
        "upsample_param { stride_w: 3 }",
        [normal(2, 2, 2, 3)],
        lambda x: x.repeat(2, 2).repeat(3, 3),
    ),
    "bottom_up_embed": Case(
        "Embed",
        "embed_param { input_dim: 3 num_output: 4 }",
        [np.array([[2.0], [0], [2]])],
        lambda x, table, bias: np.array([table[int(index)] + bias for (index,) in x]),
        [normal(3, 4), normal(4)],
        discrete=(0,),
        fork_options=("bottom_up_embed",),
    ),
}

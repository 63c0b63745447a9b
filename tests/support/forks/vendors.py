"""Cases for the chip vendors' layers. Their random draws are tried in test_vendor_layers.py."""

import numpy as np

from ..fork_case import Case, normal
from ..vendor_draws import DRAWS

_DRAWN = (
    *("convolution_false", "convolution_true", "deconvolution", "limited_relu_true", "hard_swish"),
    *("pooling_max_same", "pooling_max_even", "pooling_ave_uneven", "pooling_ave_exc_pad_uneven"),
    *("broadcasting_add", "broadcasting_mul", "mul_by_blob", "darknet_batch_norm_test", "squeeze"),
    *("pad", "depth_to_space_nhwc", "pixel_shuffler", "blocks_false", "blocks_true", "grn_false"),
    *("resize_true_align_corners", "resize_false_", "upsample_darknet", "converted_priors_tf"),
    "scale_filter_train",
)

CASES = {f"vendor_{name}": DRAWS[name](np.random.default_rng(1)) for name in _DRAWN} | {
    "filled_parameter": Case(
        "Parameter",
        "parameter_param { shape { dim: [2, 3] } filler { value: 2 } }",
        [],
        lambda weight: weight,
        [normal(2, 3)],
    ),
}

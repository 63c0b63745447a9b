"""What the schema cannot say of forks' fields: the values that we take, and other spellings."""

import re

_FUSED = "Intel Caffe's fused layers are not supported; use the model's unfused prototxt"

# Harmless at their default, and refused at any other value. By message and field: the way out.
DEFAULT_ONLY = {
    ("BatchNormParameter", "relu"): _FUSED,
    ("BatchNormParameter", "stats_batch_size"): "statistics are taken over the whole batch",
    ("ConcatParameter", "per_fla_fuse"): _FUSED,
    ("ConvolutionParameter", "fusion_type"): _FUSED,
    ("ConvolutionParameter", "negative_slope"): _FUSED,
    ("ConvolutionParameter", "relu"): _FUSED,
    ("DataParameter", "shuffle"): "shuffle the database when you make it",
    ("InnerProductParameter", "negative_slope"): _FUSED,
    ("InnerProductParameter", "relu"): _FUSED,
    ("NetParameter", "quantize"): (
        "from its second pass on, TI's fork rounds to ranges that follow the pictures it has seen. "
        "Remove the line to run in floats, as its first pass does"
    ),
    ("PoolingParameter", "avg_include_pad"): "padding always counts in a mean, as in BVLC Caffe",
    ("ReLUParameter", "fuse"): _FUSED,
    ("SoftmaxParameter", "normalize_type"): "the scores always go through a softmax",
    ("SolverParameter", "sparse_mode"): "remove it to train all weights, also those of 0",
    ("Yolov3DetectionOutputParameter", "gaussian_box"): "remove the layer to get the raw heads",
}

# One number in Caffe, and one for each axis in a fork. A list goes into this BlobShape instead.
LISTED_BY_FORKS = {
    ("PoolingParameter", "kernel_size"): "kernel_shape",
    ("PoolingParameter", "stride"): "stride_shape",
    ("PoolingParameter", "pad"): "pad_shape",
}
# Integers that are floats in some fork, whose files say 2.0.
FLOAT_IN_FORKS = {("UpsampleParameter", "scale")}

_NAMES = re.compile(rf"\b({'|'.join(sorted({name for _, name in DEFAULT_ONLY}))})\s*[:#]")


def may_have_default_only(text: str) -> bool:
    """Whether a prototxt is worth searching for the fields in DEFAULT_ONLY."""
    return _NAMES.search(text) is not None

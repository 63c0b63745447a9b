"""Keeps the fork fields that the schema takes in from being ignored in silence."""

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
    ("LossParameter", "weight_by_label_freqs"): "an InfogainLoss layer can weight classes",
    ("PoolingParameter", "avg_include_pad"): "padding always counts in a mean, as in BVLC Caffe",
    ("ReLUParameter", "fuse"): _FUSED,
    ("SolverParameter", "eval_type"): "detectors can be run, but not trained or scored",
    ("Yolov3DetectionOutputParameter", "gaussian_box"): "remove the layer to get the raw heads",
}

_NAMES = re.compile(rf"\b({'|'.join(sorted({name for _, name in DEFAULT_ONLY}))})\s*[:#]")


def may_have_default_only(text: str) -> bool:
    """Whether a prototxt is worth searching for them."""
    return _NAMES.search(text) is not None

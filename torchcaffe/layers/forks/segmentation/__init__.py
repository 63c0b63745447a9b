"""Segmentation and edges: SegNet, DeconvNet, DeepLab, PSPNet, PSANet, CRF-as-RNN, HED and RCF."""

from . import (  # noqa: F401
    class_weights,
    crf_rnn,
    crops,
    deeplab,
    hed,
    metrics,
    psanet,
    pspnet,
    segnet,
    unpooling,
)

"""Synopsys' Caffe, whose models were converted from TensorFlow, ONNX and Darknet."""

from . import batch_norm, convolution, elementwise, moves, pooling, resizing, ssd  # noqa: F401

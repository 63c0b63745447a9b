"""MobileNet, ShuffleNet, SENet and their like."""

from . import activations, depthwise, senet, shufflenet  # noqa: F401

"""Optical flow."""

from . import augmentation, correlation, losses, pixelwise, resizing, warp, writer  # noqa: F401

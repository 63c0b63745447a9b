"""Optical flow."""

from . import (  # noqa: F401
    augmentation,
    correlation,
    losses,
    pixelwise,
    random_augmentation,
    resizing,
    warp,
    writer,
)

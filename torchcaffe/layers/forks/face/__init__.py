"""Faces and people."""

from . import (  # noqa: F401
    center_loss,
    distance_losses,
    flip,
    focal_loss,
    guided_dropout,
    insanity,
    margins,
    matching,
    pose,
    products,
    scales,
    sphereface,
    tuned_margin,
    unit_norm,
    variants,
    wing_loss,
)

"""Cascade R-CNN and its forerunner, MS-CNN."""

from . import anchor_accuracy, anchor_loss, box_output, clues, routing, targets  # noqa: F401

"""Nets over clips."""

from . import batch_reduction, c3d, gather, nd, p3d  # noqa: F401

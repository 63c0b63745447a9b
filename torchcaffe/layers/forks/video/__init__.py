"""Nets over clips."""

from . import c3d, gather, nd, p3d  # noqa: F401

"""Nets over clips."""

from . import nd  # noqa: F401

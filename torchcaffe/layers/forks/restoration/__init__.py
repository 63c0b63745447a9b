"""Nets that turn a picture into a better one."""

from . import waifu2x  # noqa: F401

"""Intel's and NVIDIA's BatchNorm."""

from . import intel, nvidia  # noqa: F401

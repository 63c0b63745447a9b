"""Chip vendors' forks: NVIDIA's, Intel's, Synopsys' and TI's."""

from . import checks, intel, nvidia, synopsys, toolbox, toolbox_detection  # noqa: F401

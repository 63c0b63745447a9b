"""pycaffe's Net and Blob, on torchcaffe."""

from ._blob import Blob
from ._net import TEST, TRAIN, Net

__version__ = "1.0.0"  # of the interface; scripts test it

__all__ = ["TEST", "TRAIN", "Blob", "Net", "set_mode_cpu"]


def set_mode_cpu() -> None:
    """Nets of this package always run on the CPU."""

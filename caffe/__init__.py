"""pycaffe, on torchcaffe: scripts that `import caffe` run unchanged."""

from ._blob import Blob
from ._net import TEST, TRAIN, Net

__version__ = "1.0.0"  # of the interface; scripts test it

__all__ = ["TEST", "TRAIN", "Blob", "Net"]

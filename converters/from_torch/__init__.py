"""Any PyTorch module to files that stock Caffe 1.0 runs."""

from .convert import to_caffe

__all__ = ["to_caffe"]

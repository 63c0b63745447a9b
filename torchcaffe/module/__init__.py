"""PyTorch's driver: an nn.Module under autograd."""

from .layer import LayerModule
from .loading import load
from .model import CaffeModule

__all__ = ["CaffeModule", "LayerModule", "load"]

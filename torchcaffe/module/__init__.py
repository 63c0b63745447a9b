"""PyTorch's driver: an nn.Module under autograd."""

from .layer import LayerModule
from .model import CaffeModule, load

__all__ = ["CaffeModule", "LayerModule", "load"]

"""A loaded model in PyTorch's own types, and as source."""

from .building import to_torch
from .source import to_source

__all__ = ["to_source", "to_torch"]

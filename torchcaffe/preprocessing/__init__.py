"""Pictures to a net's input."""

from .choosing import transform
from .module import Transform

__all__ = ["Transform", "transform"]

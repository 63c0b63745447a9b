"""Caffe's driver: blobs, and an explicit backward pass."""

from .layer import NetLayer
from .net import Net

__all__ = ["Net", "NetLayer"]

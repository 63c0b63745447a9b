"""Runs a net without blobs: one Program and one loop, for the module, `optimize` and `dnn`."""

from .optimize import OptimizedModule, optimize

__all__ = ["OptimizedModule", "optimize"]

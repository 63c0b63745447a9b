"""Caffe's data: its layers, for a Net, and its databases, for a DataLoader."""

from .datasets import DatumDataset

__all__ = ["DatumDataset"]

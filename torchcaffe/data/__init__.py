"""Caffe's data: its layers, for a Net, and its databases, for a DataLoader."""

from .datasets import DatumDataset
from .ssd.dataset import AnnotatedDataset

__all__ = ["AnnotatedDataset", "DatumDataset"]

"""Tensors, shapes, devices and limits, on which everything else rests."""

"""SSD, Faster R-CNN, R-FCN and YOLO."""

from . import fast_rcnn, proposal, rfcn, ssd, yolo  # noqa: F401

"""SSD, the R-CNN family and YOLO."""

from . import (  # noqa: F401
    bottom_up,
    cascade,
    fast_rcnn,
    mnc,
    ohem,
    proposal,
    rfcn,
    roi_align,
    rotated,
    smooth_l1,
    ssd,
    upsample,
    yolo,
)

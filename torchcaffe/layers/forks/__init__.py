"""Layer types from Caffe's forks, each fork's in a file or folder of its own."""

from . import (  # noqa: F401
    activations,
    depthwise,
    dropout,
    face,
    fast_rcnn,
    hed,
    intel,
    nvidia,
    proposal,
    pspnet,
    rfcn,
    segnet,
    senet,
    shufflenet,
    ssd,
    video,
    waifu2x,
    yolo,
)

"""Layer types from Caffe's forks, by task."""

from . import (  # noqa: F401
    detection,
    dropout,
    face,
    flow,
    mobile,
    reshape,
    restoration,
    segmentation,
    text,
    vendors,
    video,
)

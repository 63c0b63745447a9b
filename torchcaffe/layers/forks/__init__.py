"""Layer types from Caffe's forks, by task."""

from . import detection, dropout, face, mobile, restoration, segmentation, vendors, video  # noqa: F401

"""SegNet, PSPNet and HED."""

from . import hed, pspnet, segnet  # noqa: F401

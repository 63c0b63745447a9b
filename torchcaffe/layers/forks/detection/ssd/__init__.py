"""The layers of Wei Liu's SSD fork."""

from .detection_output import DetectionOutput
from .normalize import Normalize
from .permute import Permute
from .prior_box import PriorBox, PriorBoxClustered

__all__ = ["DetectionOutput", "Normalize", "Permute", "PriorBox", "PriorBoxClustered"]

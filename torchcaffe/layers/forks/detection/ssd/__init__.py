"""The layers of Wei Liu's SSD fork, and of its relatives."""

from . import relatives
from .detection_evaluate import DetectionEvaluate
from .detection_output import DetectionOutput
from .multibox_loss import MultiBoxLoss
from .normalize import Normalize
from .permute import Permute
from .prior_box import PriorBox, PriorBoxClustered

__all__ = [
    "DetectionEvaluate",
    "DetectionOutput",
    "MultiBoxLoss",
    "Normalize",
    "Permute",
    "PriorBox",
    "PriorBoxClustered",
    "relatives",
]

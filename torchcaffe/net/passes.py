"""What a net tells its layers about the pass that they run in."""

from typing import NamedTuple

from torch import Tensor

from .param_diffs import ParamDiffs


class Forward(NamedTuple):
    fed: bool  # the data layers have run
    backward_follows: bool  # at once, with no code of the user's in between


class Backward(NamedTuple):
    param_diffs: ParamDiffs
    loss_scale: float | Tensor | None  # None for 1

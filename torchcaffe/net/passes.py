"""What a net tells its layers about the pass that they run in."""

from typing import NamedTuple

from torch import Tensor

from ..layers.normalising import Tally
from .param_diffs import ParamDiffs


class Forward(NamedTuple):
    last: int  # the position of the layer at which it ends
    may_join: bool  # nobody looks at the blobs between two layers
    tally: Tally
    fed: bool  # the data layers have run
    backward_follows: bool  # at once, with no code of the user's in between


class Backward(NamedTuple):
    last: int
    may_join: bool
    param_diffs: ParamDiffs
    loss_scale: float | Tensor | None  # None for 1

"""The type in which a layer computes, where tensors of several meet."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ..core.precision import NARROW_TYPES


def working_types(
    precision: str, bottoms: Sequence[Tensor], has_statistics: bool, narrow: torch.dtype | None
) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The type for a layer's inputs, and the one for its tops; None leaves them as they are.

    Statistics are sums that a narrow type cannot hold, so their layers compute in float32.
    """
    if len(bottoms) == 0 or (narrow is None and not has_statistics):
        return None, None
    widest = reduce(torch.promote_types, [x.dtype for x in bottoms])
    if widest == torch.float64:
        return None, None
    if narrow is None:
        given = bottoms[0].dtype
        return (torch.float32, given) if given in NARROW_TYPES else (None, None)
    wanted = {"narrow": narrow, "any": widest, "full": torch.float32}[precision]
    return (torch.float32, wanted) if has_statistics else (wanted, None)

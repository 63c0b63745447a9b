"""Schedules that go by a layer's own forwards. As in the forks, no snapshot keeps the count."""

import torch
from torch import Tensor

from ...context import Context


def count_forward(ctx: Context, like: Tensor) -> Tensor:
    """How many forwards were counted before this one, in that tensor's type."""
    zero = torch.zeros(1, dtype=torch.int64, device=like.device)
    before = ctx.state[0].to(like.device) if ctx.state else zero
    ctx.new_state = (before + 1,)
    return before.to(like.dtype)

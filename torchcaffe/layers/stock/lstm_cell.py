"""One step of an LSTM, from Caffe's lstm_unit_layer.cpp."""

import torch
from torch import Tensor


def step(c: Tensor, raw_gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The new c and h, and the activated gates. Their order is i, f, o, g."""
    i, f, o, g = raw_gates.chunk(4, -1)
    i, o, g = i.sigmoid(), o.sigmoid(), g.tanh()
    f = torch.where(cont == 0, 0, cont * f.sigmoid())
    c = f * c + i * g
    return c, o * c.tanh(), torch.cat([i, f, o, g], -1)


def with_last_gates_swapped(rows: Tensor) -> Tensor:
    """Between Caffe's order of the gates and torch's, which is i, f, g, o."""
    i, f, third, fourth = rows.chunk(4)
    return torch.cat([i, f, fourth, third])


def step_backward(
    c_diff: Tensor, h_diff: Tensor, c_before: Tensor, c: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """The diffs of the previous c and of the raw gates."""
    i, f, o, g = gates.chunk(4, -1)
    squashed = c.tanh()
    total = c_diff + h_diff * o * (1 - squashed * squashed)
    gate_diffs = [
        total * g * i * (1 - i),
        total * c_before * f * (1 - f),  # f includes cont: the true derivative only for 0 and 1
        h_diff * squashed * o * (1 - o),
        total * i * (1 - g * g),
    ]
    return total * f, torch.cat(gate_diffs, -1)

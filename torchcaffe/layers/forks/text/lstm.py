"""Junhyuk Oh's Lstm, as CTPN and caffe_ocr have it."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....core.fillers import Filler
from ....core.shapes import Shape, count, show
from ....errors import DefinitionError, ShapeError
from ....formats.schema import Message
from ....kernels.onednn import Kernel
from ...base import Diffs, Layer, Param
from ...context import Context
from ...forms import Form, holding
from ...registry import fork_layer
from ...stock import lstm_cell


@fork_layer("Lstm", block="lstm_param")
class Lstm(Layer):
    """CTPN's and caffe_ocr's. (T, N, ...) to (T, N, H), from 0 unless markers say to go on."""

    bottom_count = (1, 2)
    allows_in_place = False
    reads_inputs = unrolls_axis_0 = True
    refused_bottoms: tuple[int, ...] = (1,)
    unforced_bottoms: tuple[int, ...] = (1,)

    def __init__(self, spec: Message) -> None:
        settings = spec.lstm_param
        self.num_output: int = settings.num_output
        self.clipping_threshold: float = settings.clipping_threshold
        self._weight_filler = Filler.from_message(settings.weight_filler)
        self._bias_filler = Filler.from_message(settings.bias_filler)
        self.carries_state = len(spec.bottom) == 2
        if not self.carries_state:
            self.refused_bottoms = self.unforced_bottoms = ()
        if not self.num_output:
            raise DefinitionError("num_output must be above 0")

    def setup(self, x: Shape, *markers: Shape) -> list[Param]:
        self.features, width = count(x[2:]), 4 * self.num_output
        return [
            Param("weight_x", (width, self.features), self._weight_filler),
            Param("weight_h", (width, self.num_output), self._weight_filler),
            Param("bias", (width,), self._bias_filler),
        ]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        return [(1, 1, count(stored.get(0, ())[-1:])), (1,)][: 1 + self.carries_state]

    def reshape(self, x: Shape, markers: Shape | None = None) -> list[Shape]:
        if len(x) < 3 or count(x[2:]) != self.features or not x[0]:
            wanted = self.features if len(x) > 2 else "features"
            raise ShapeError(f"the bottom must be (T, N, {wanted}), but has shape {show(x)}")
        if markers is not None and not count(markers[:1]) == count(markers) >= x[0] + x[1] - 1:
            raise ShapeError(
                f"a bottom of shape {show(x)} needs {x[0] * x[1]} markers, all on axis 0, but "
                f"they have shape {show(markers)}"
            )
        return [(*x[:2], self.num_output)]

    def caution(self, x: Shape, *markers: Shape) -> str | None:
        if markers and x[1] > 1:
            return "as in its fork, stream n takes marker t + n at step t, and not t * N + n"
        return None

    def forward(self, ctx: Context, x: Tensor, *others: Tensor) -> Tensor:
        *markers, weight_x, weight_h, bias = others
        drive = F.linear(x.flatten(2), weight_x, bias)
        goes_on = self._goes_on(x, markers)
        h = c = drive.new_zeros(x.shape[1], self.num_output)
        if ctx.state and ctx.state[0].shape[0] >= x.shape[1]:
            h, c = (state[: x.shape[1]].to(drive) for state in ctx.state)
        outputs, cells, gates = [h], [c], []
        for t in range(x.shape[0]):
            raw = drive[t] + F.linear(goes_on[t] * h, weight_h)
            c, h, activated = lstm_cell.step(c, raw, goes_on[t])
            outputs.append(h)
            cells.append(c)
            gates.append(activated)
        if any(ctx.needs):
            ctx.save(torch.stack(outputs[:-1]), torch.stack(cells), torch.stack(gates))
        if markers:
            ctx.new_state = h, c
        return torch.stack(outputs[1:])

    def _goes_on(self, x: Tensor, markers: Sequence[Tensor]) -> Tensor:
        """(T, N, 1), or (T, 1, 1) for all streams: 0 where a sequence starts, and else 1."""
        steps, streams = (torch.arange(size, device=x.device) for size in x.shape[:2])
        flags = markers[0].flatten()[steps[:, None] + streams] if markers else steps[:, None]
        return (flags != 0).to(x.dtype)[..., None]

    def kernel(self, ctx: Context, x: Tensor, *others: Tensor) -> Kernel | None:
        is_native = x.is_cpu and x.dtype == others[-1].dtype == torch.float32 and x.numel() > 0
        return self._natively if is_native and not (self.carries_state or any(ctx.needs)) else None

    def _natively(self, ctx: Context, x: Tensor, *params: Tensor) -> Tensor:
        weights = [*map(lstm_cell.with_last_gates_swapped, params), torch.zeros_like(params[2])]
        start = x.new_zeros(1, x.shape[1], self.num_output)
        return torch.lstm(x.flatten(2), (start, start), weights, True, 1, 0, False, False, False)[0]

    def backward(self, ctx: Context, g: Tensor) -> Diffs:
        x, *markers, weight_x, weight_h, _ = ctx.inputs
        fed, cells, gates = ctx.saved
        goes_on = self._goes_on(x, markers)
        h_diff = c_diff = torch.zeros_like(g[0])
        diffs = []
        for t in reversed(range(g.shape[0])):
            c_diff, diff = lstm_cell.step_backward(
                c_diff, g[t] + h_diff, cells[t], cells[t + 1], gates[t]
            )
            if self.clipping_threshold > 0:
                diff = diff.clamp(-self.clipping_threshold, self.clipping_threshold)
            # As the fork's GPU code. Its CPU code hands every stream's share to the first.
            h_diff = goes_on[t] * (diff @ weight_h)
            diffs.append(diff)
        rows, fed = torch.cat(diffs[::-1]), fed.flatten(0, 1)
        if markers:  # W_h's diff ignores them; and of the state carried in, all but stream 0
            position = torch.arange(fed.shape[0], device=g.device)[:, None]
            fed = fed * ((position == 0) | (position >= g.shape[1]))
        return (
            (rows @ weight_x).reshape(x.shape) if ctx.needs[0] else None,
            *[None] * len(markers),
            rows.T @ x.reshape(-1, self.features) if ctx.needs[-3] else None,
            rows.T @ fed if ctx.needs[-2] else None,
            rows.sum(0) if ctx.needs[-1] else None,
        )

    def resumes(self, x: Tensor, markers: Tensor) -> Tensor:
        return self._goes_on(x, [markers])[0].any()

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 8 * count(tops[0]) * (self.features + self.num_output)

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form | None:
        if self.carries_state:
            return None
        weight_x, weight_h, bias = map(lstm_cell.with_last_gates_swapped, params)
        lstm = holding(
            nn.LSTM(self.features, self.num_output),
            weight_ih_l0=weight_x,
            weight_hh_l0=weight_h,
            bias_ih_l0=bias,
            bias_hh_l0=torch.zeros_like(bias),
        )
        flattening = [nn.Flatten(2)] if len(bottoms[0]) > 3 else []
        return [*flattening, lstm, lambda found: found[0]]

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        weight_x, weight_h, *biases = map(lstm_cell.with_last_gates_swapped, module.parameters())
        return [weight_x, weight_h, biases[0] + biases[1]]

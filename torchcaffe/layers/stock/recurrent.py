"""LSTM, RNN and LSTMUnit. The first two have the arithmetic of Caffe's unrolled nets."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.fillers import Filler
from ...core.shapes import Shape, count, show
from ...errors import DefinitionError, ShapeError
from ...formats.schema import Message
from ..base import Diffs, Layer, Param, Tops
from ..context import Context
from ..forms import Form, holding
from ..helpers import aten
from ..plain import recurrent as plain
from ..registry import stock_layer
from . import lstm_cell


class _Recurrent(Layer):
    """Bottoms: x (T, N, ...), cont (T, N), a static input if any, then the exposed states.

    Each step's raw gates are W_x x + b + W_static static + W_h (cont * h).
    """

    reads_inputs = True
    writes_all_diffs = True
    refused_bottoms = unforced_bottoms = (1,)
    constant_tops = (1, 2)
    unrolls_axis_0 = True
    _state_count: int
    _gate_count: int

    def __init__(self, spec: Message) -> None:
        settings = spec.recurrent_param
        self.num_output: int = settings.num_output
        self.expose_hidden: bool = settings.expose_hidden
        self.carries_state = not self.expose_hidden
        if not self.num_output:
            raise DefinitionError("num_output must be above 0")
        exposed = self._state_count * self.expose_hidden
        self.bottom_count, self.top_count = (2 + exposed, 3 + exposed), (1 + exposed, 1 + exposed)
        self._bottoms = len(spec.bottom)
        self._has_static = self._bottoms == 3 + exposed
        self._weight_filler = Filler.from_message(settings.weight_filler)
        self._bias_filler = Filler.from_message(settings.bias_filler)

    def setup(self, x: Shape, cont: Shape, *others: Shape) -> list[Param]:
        width = self._gate_count * self.num_output
        self._features = count(x[2:])
        self._static_features = count(others[0][1:]) if self._has_static else 0
        static = Param("weight_static", (width, self._static_features), self._weight_filler)
        return [
            Param("weight_x", (width, self._features), self._weight_filler),
            Param("bias", (width,), self._bias_filler),
            *([static] if self._has_static else []),
            Param("weight_h", (width, self.num_output), self._weight_filler),
        ]

    def guess_bottoms(self, stored: Mapping[int, Shape]) -> list[Shape]:
        features, static_features = (count(stored.get(index, ())[-1:]) for index in (0, 2))
        return [(1, 1, features), (1, 1), (1, static_features)]

    def reshape(self, x: Shape, cont: Shape, *others: Shape) -> list[Shape]:
        if len(x) < 2 or cont != x[:2]:
            raise ShapeError(f"x and cont must be (T, N, ...) and (T, N): {show(x)}, {show(cont)}")
        if count(x[2:]) != self._features:
            raise ShapeError(
                f"x has shape {show(x)}, but the weights are for (T, N, {self._features})"
            )
        if self._has_static:
            static, wanted = others[0], (x[1], self._static_features)
            if (*static[:1], count(static[1:])) != wanted:
                raise ShapeError(f"the static input has shape {show(static)}, not {show(wanted)}")
        states = others[self._has_static :]
        for state in states:
            if state != (1, x[1], self.num_output):
                wanted_text = show((1, x[1], self.num_output))
                raise ShapeError(f"an initial state has shape {show(state)}, not {wanted_text}")
        return [(*x[:2], self.num_output), *states]

    def forward(self, ctx: Context, *inputs: Tensor) -> Tops:
        x, cont = inputs[:2]
        weight_x, bias, *weights = inputs[self._bottoms :]
        drive = F.linear(x.reshape(*cont.shape, self._features), weight_x, bias)
        if self._has_static:
            static = inputs[2].reshape(x.shape[1], self._static_features)
            drive = drive + F.linear(static, weights[0])
        if self.expose_hidden:
            states = [state[0] for state in inputs[2 + self._has_static : self._bottoms]]
        else:
            states = self._carried(ctx, drive)
        y, states = self._run(ctx, drive, cont[..., None], states, weights[self._has_static :])
        if self.expose_hidden:
            return [y, *(state[None] for state in states)]
        ctx.new_state = states
        return y

    def backward(self, ctx: Context, g: Tensor, *ignored: Tensor) -> Diffs:
        # No gradient enters through the final states, or leaves through the initial ones.
        x, cont = ctx.inputs[:2]
        first = self._bottoms
        weights = ctx.inputs[first + 2 + self._has_static :]
        gates_diff, later_diffs = self._run_backward(ctx, g, cont[..., None], weights)
        rows, by_stream = gates_diff.flatten(0, 1), gates_diff.sum(0)
        diffs: list[Tensor | None] = [None] * len(ctx.needs)
        if ctx.needs[0]:
            diffs[0] = (rows @ ctx.inputs[first]).reshape(x.shape)
        if ctx.needs[first]:
            diffs[first] = rows.T @ x.reshape(rows.shape[0], self._features)
        diffs[first + 1] = by_stream.sum(0)
        if self._has_static:
            static = ctx.inputs[2]
            diffs[2] = (by_stream @ ctx.inputs[first + 2]).reshape(static.shape)
            diffs[first + 2] = by_stream.T @ static.reshape(x.shape[1], self._static_features)
        diffs[-len(weights) :] = [rows.T @ ctx.saved[0].flatten(0, 1), *later_diffs]
        return diffs

    def resumes(self, x: Tensor, cont: Tensor, *others: Tensor) -> Tensor:
        return cont[0].ne(0).any()

    def _carried(self, ctx: Context, drive: Tensor) -> list[Tensor]:
        """The last call's final states. As in Caffe, more streams than before start from 0."""
        streams = drive.shape[1]
        if ctx.state and ctx.state[0].shape[0] >= streams:
            return [state[:streams].to(drive) for state in ctx.state]
        return [drive.new_zeros(streams, self.num_output)] * self._state_count

    def _run(
        self, ctx: Context, drive: Tensor, cont: Tensor, states: list[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the top and the final states. Save cont * h of every step first."""
        raise NotImplementedError

    def _run_backward(
        self, ctx: Context, g: Tensor, cont: Tensor, weights: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the diff of the raw gates, and those of the parameters after W_h."""
        raise NotImplementedError

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        per_step = count(tops[0]) * (self._features + self.num_output)
        return 2 * self._gate_count * (per_step + count(tops[0][1:]) * self._static_features)

    def as_torch(self, bottoms: Sequence[Shape], *params: Tensor) -> Form:
        weight_x, bias, *weights = params
        if self._has_static:  # it is one more input, which every step repeats
            weight_x = torch.cat([weight_x, weights.pop(0)], 1)

        def arguments(x: Tensor, cont: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            steps, streams = cont.shape[0], cont.shape[1]
            x = x if len(bottoms[0]) == 3 else x.reshape(steps, streams, -1)
            if self._has_static:
                x = torch.cat([x, others[0].reshape(1, streams, -1).expand(steps, -1, -1)], 2)
            states = list(others[self._has_static :])
            return (x, cont, torch.stack(states)) if states else (x, cont)

        def tops(found: Tensor) -> tuple[Tensor, ...]:
            return found[0], *(found[1][index] for index in range(self.top_count[0] - 1))

        return [arguments, self._torch_module(weight_x, bias, *weights), tops]

    def _torch_module(self, /, *params: Any) -> nn.Module:
        raise NotImplementedError

    def _caffes_order(self, weight_x: Tensor, bias: Tensor, *others: Tensor) -> list[Tensor]:
        if not self._has_static:
            return [weight_x, bias, *others]
        return [weight_x[:, : self._features], bias, weight_x[:, self._features :], *others]


@stock_layer("LSTM")
class LSTM(_Recurrent):
    """Static input and `expose_hidden` (h, then c). State carries over between calls."""

    _state_count, _gate_count = 2, 4

    def _run(
        self, ctx: Context, drive: Tensor, cont: Tensor, states: list[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        h, c = states
        fed, cells, gates, outputs = [], [c], [], []
        for t in range(drive.shape[0]):
            fed.append(cont[t] * h)
            c, h, activated = lstm_cell.step(c, drive[t] + F.linear(fed[t], weights[0]), cont[t])
            cells.append(c)
            gates.append(activated)
            outputs.append(h)
        if any(ctx.needs):
            ctx.save(torch.stack(fed), torch.stack(cells), torch.stack(gates))
        return torch.stack(outputs), [h, c]

    def _run_backward(
        self, ctx: Context, g: Tensor, cont: Tensor, weights: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        _, cells, gates = ctx.saved
        h_diff = c_diff = torch.zeros_like(g[0])
        diffs = []
        for t in reversed(range(g.shape[0])):
            c_diff, gates_diff = lstm_cell.step_backward(
                c_diff, g[t] + h_diff, cells[t], cells[t + 1], gates[t]
            )
            h_diff = cont[t] * (gates_diff @ weights[0])
            diffs.append(gates_diff)
        return torch.stack(diffs[::-1]), []

    def _torch_module(self, *params: Tensor) -> nn.Module:
        module = plain.LSTM(params[0].shape[1], self.num_output)
        _hold_gates(module.lstm, *map(lstm_cell.with_last_gates_swapped, params))
        return module

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        weight_x, weight_h, *biases = map(lstm_cell.with_last_gates_swapped, module.parameters())
        return self._caffes_order(weight_x, biases[0] + biases[1], weight_h)


@stock_layer("RNN")
class RNN(_Recurrent):
    """h = tanh(gates), and the top is tanh(W_o h + b_o). Otherwise as LSTM."""

    _state_count, _gate_count = 1, 1

    def setup(self, x: Shape, cont: Shape, *others: Shape) -> list[Param]:
        return [
            *super().setup(x, cont, *others),
            Param("weight_o", (self.num_output, self.num_output), self._weight_filler),
            Param("bias_o", (self.num_output,), self._bias_filler),
        ]

    def _run(
        self, ctx: Context, drive: Tensor, cont: Tensor, states: list[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        (h,), (weight_h, weight_o, bias_o) = states, weights
        fed, steps = [], []
        for t in range(drive.shape[0]):
            fed.append(cont[t] * h)
            h = (drive[t] + F.linear(fed[t], weight_h)).tanh()
            steps.append(h)
        hidden = torch.stack(steps)
        y = F.linear(hidden, weight_o, bias_o).tanh()
        if any(ctx.needs):
            ctx.save(torch.stack(fed), hidden, y.clone())
        return y, [h]

    def _run_backward(
        self, ctx: Context, g: Tensor, cont: Tensor, weights: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        _, hidden, y = ctx.saved
        g = aten.tanh_backward(g, y)
        from_top = g @ weights[1]
        h_diff = torch.zeros_like(g[0])
        diffs = []
        for t in reversed(range(g.shape[0])):
            diffs.append(aten.tanh_backward(from_top[t] + h_diff, hidden[t]))
            h_diff = cont[t] * (diffs[-1] @ weights[0])
        rows = g.flatten(0, 1)
        return torch.stack(diffs[::-1]), [rows.T @ hidden.flatten(0, 1), rows.sum(0)]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return super().flops(bottoms, tops) + 2 * count(tops[0]) * self.num_output

    def _torch_module(self, *params: Tensor) -> nn.Module:
        module = plain.RNN(params[0].shape[1], self.num_output)
        _hold_gates(module.rnn, *params[:3])
        holding(module.output, weight=params[3], bias=params[4])
        return module

    def from_torch(self, module: nn.Module) -> Sequence[Tensor]:
        weight_x, weight_h, bias_x, bias_h, *output = module.parameters()
        return self._caffes_order(weight_x, bias_x + bias_h, weight_h, *output)


@stock_layer("LSTMUnit")
class LSTMUnit(Layer):
    """One LSTM step: c, raw gates and cont in; c and h out."""

    bottom_count = (3, 3)
    top_count = (2, 2)
    reads_inputs = reads_tops = True
    writes_all_diffs = True
    refused_bottoms = unforced_bottoms = (2,)

    def reshape(self, c: Shape, gates: Shape, cont: Shape) -> list[Shape]:
        if len(c) != 3 or c[0] != 1 or gates != (*c[:2], 4 * c[2]) or cont != c[:2]:
            raise ShapeError(
                "the bottoms must be (1, N, H), (1, N, 4H) and (1, N), but have shapes "
                f"{show(c)}, {show(gates)} and {show(cont)}"
            )
        return [c, c]

    def forward(self, ctx: Context, c: Tensor, raw_gates: Tensor, cont: Tensor) -> Tops:
        c, h, gates = lstm_cell.step(c, raw_gates, cont[..., None])
        ctx.save(gates)
        return c, h

    def backward(self, ctx: Context, c_diff: Tensor, h_diff: Tensor) -> Diffs:
        return lstm_cell.step_backward(c_diff, h_diff, ctx.inputs[0], ctx.tops[0], ctx.saved[0])

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return plain.LSTMUnit()


def _hold_gates(module: nn.Module, weight_x: Tensor, bias: Tensor, weight_h: Tensor) -> None:
    """Caffe has one bias, so torch's second is 0 and does not learn."""
    weights = {"weight_ih_l0": weight_x, "weight_hh_l0": weight_h}
    holding(module, **weights, bias_ih_l0=bias, bias_hh_l0=torch.zeros_like(bias))

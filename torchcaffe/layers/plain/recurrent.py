"""torch's recurrent modules, under Caffe's rule for where a sequence starts."""

import torch
from torch import Tensor, nn


class Recurrence(nn.Module):
    """Takes x (T, N, features) and cont (T, N), which is 0 where a sequence starts.

    It returns the outputs, and the final states in a stack. Without `start`, a stream
    goes on from where the last call left it. An export cannot, and gives NaN instead.
    """

    hidden_size: int
    states: int

    def __init__(self) -> None:
        super().__init__()
        self.kept = torch.zeros(0, 0, 0, 0)

    def run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def forward(
        self, x: Tensor, cont: Tensor, start: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        keeps_state, in_one_go = start is None, True
        if not torch.jit.is_scripting():
            if isinstance(x, torch.fx.Proxy):  # it cannot follow the loop below
                path = x.tracer.path_of_module(self)
                return x.tracer.create_proxy("call_module", path, (x, cont, start), {})
            keeps_state = keeps_state and not torch.compiler.is_exporting()
            in_one_go = not torch.compiler.is_compiling() and not torch.jit.is_tracing()
        cont = cont.to(x.dtype).unsqueeze(2)
        state = x.new_zeros(self.states, 1, x.shape[1], self.hidden_size)
        if start is not None:
            state = start
        elif not keeps_state:
            state = state.masked_fill(cont[0] != 0, torch.nan)
        elif self.kept.shape[2] >= x.shape[1]:
            state = self.kept[:, :, : x.shape[1]].to(x)

        steps = x.shape[0] if in_one_go and bool((cont[1:] == 1).all()) else 1
        outputs = []
        for t in range(0, x.shape[0], steps):
            y, state = self.run(x[t : t + steps], state * cont[t])
            outputs.append(y)
        if keeps_state:
            self.kept = state.detach()
        return torch.cat(outputs), state


class LSTM(Recurrence):
    """Its states are h and c."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.states = input_size, hidden_size, 2
        self.lstm = nn.LSTM(input_size, hidden_size)

    def run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, (h, c) = self.lstm(x, (state[0], state[1]))
        return y, torch.stack([h, c])


class RNN(Recurrence):
    """Its outputs are a layer of their own, on top of h."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.states = input_size, hidden_size, 1
        self.rnn = nn.RNN(input_size, hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)

    def run(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, h = self.rnn(x, state[0])
        return self.output(y).tanh(), h.unsqueeze(0)


class LSTMUnit(nn.Module):
    """One step of an LSTM, from c and the raw gates i, f, o and g."""

    def forward(self, c: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
        i, f, o, g = gates.chunk(4, -1)
        c = cont.unsqueeze(2) * f.sigmoid() * c + i.sigmoid() * g.tanh()
        return c, o.sigmoid() * c.tanh()

"""Launches a program's kernels as one CUDA graph, for as long as its inputs keep their size."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.precision import is_tf32_allowed
from ..errors import warn
from ..kernels import modes
from ..kernels.cuda_graph import RECORDERS, WORTHWHILE, Work
from .conditions import Conditions
from .loop import Children, Runner
from .passes.compiled import is_traceable, is_users
from .program import Program, Step

_WARM_UP = 2  # eager calls alike, before a capture
_CHECKS = 2  # replays that are compared with an eager call


@dataclass
class _Graph:
    replay: Work
    inputs: list[Tensor]
    outputs: list[Tensor]
    replays: int = 0


class Replayer:
    """Records the steps up to the first that runs foreign code, reads values or keeps state.

    A graph reads the folded weights that its steps keep for one size. So there is one at a time,
    and every call must come through here.
    """

    def __init__(self, program: Program, source: str, device: torch.device) -> None:
        steps = program.steps
        length = next((i for i, step in enumerate(steps) if not _is_recordable(step)), len(steps))
        self._head, self._rest = map(Runner, program.split(length))
        self._source, self._recorder = source, RECORDERS[device.type](device)
        self._lock = threading.Lock()
        self._graph: _Graph | None = None
        self._key: object = None
        self._steady, self._warm_up, self._given_up = 0, _WARM_UP, not length

    @property
    def is_replaying(self) -> bool:
        return self._graph is not None and self._graph.replays >= _CHECKS

    def run(
        self,
        children: Children,
        inputs: Sequence[Tensor],
        conditions: Conditions,
        laps: list[float] | None,
    ) -> list[Tensor]:
        is_watched = laps is not None or not conditions.is_eager or modes.is_observed()
        if self._given_up:
            values = self._head.run({}, inputs, conditions, None, laps)
        else:
            with self._lock:
                stream = None if is_watched else self._recorder.stream_for_replay()
                key = [(x.shape, x.dtype) for x in inputs], conditions, stream, is_tf32_allowed()
                if key != self._key or stream is None or not all(map(modes.is_plain, inputs)):
                    self._drop_graph()
                self._key = key
                values = self._run_head(inputs, conditions, laps)
        return self._rest.run(children, values, conditions, None, laps)

    def _drop_graph(self) -> None:
        if self._graph:
            self._warm_up = _WARM_UP if self._graph.replays >= WORTHWHILE else 4 * self._warm_up
        self._graph, self._steady = None, 0

    def _run_head(
        self, inputs: Sequence[Tensor], conditions: Conditions, laps: list[float] | None
    ) -> list[Tensor]:
        if not self._graph and self._steady >= self._warm_up and not self._given_up:
            self._try_capture(inputs, conditions)
        if not (graph := self._graph):
            values = self._head.run({}, inputs, conditions, None, laps)
            self._steady += 1
            return values
        for place, x in zip(graph.inputs, inputs, strict=True):
            place.copy_(x)
        graph.replay()
        graph.replays += 1
        if graph.replays > _CHECKS:
            return [y.clone() for y in graph.outputs]
        values = self._head.run({}, inputs, conditions)
        if not _agree(graph.outputs, values):
            self._give_up("its results differ from an eager call's")
        return values

    @torch.inference_mode(False)  # or later calls outside that mode could not write the inputs
    @torch.no_grad()
    def _try_capture(self, inputs: Sequence[Tensor], conditions: Conditions) -> None:
        places, results = [x.clone() for x in inputs], list[list[Tensor]]()

        def work() -> None:
            results.append(self._head.run({}, places, conditions))

        try:
            work()
            # A net that draws random numbers could not be checked.
            if self._recorder.rehearse(work) and _agree(*results):
                self._graph = _Graph(self._recorder.record(work), places, results[-1])
            else:
                self._given_up = True
        except RuntimeError as error:  # if the net is at fault, the eager call says so again
            self._give_up(str(error).partition("\n")[0])

    def _give_up(self, reason: str) -> None:
        self._graph, self._given_up = None, True
        warn(
            f"{self._source}: the optimized copy goes on without a CUDA graph, which is only "
            f"slower ({reason}); cuda_graphs=False skips the attempt"
        )


def _is_recordable(step: Step) -> bool:
    """A user's layer may count its calls, or read settings that change."""
    return is_traceable(step) and not is_users(step)


def _agree(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> bool:
    """Kernels that sum in no fixed order differ in their last bits."""
    for x, y in zip(found, wanted, strict=True):
        largest = float(y.nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0.0
        tolerance = 1e-5 if y.element_size() > 2 else 1e-2
        if not torch.allclose(x, y, rtol=0, atol=tolerance * largest, equal_nan=True):
            return False
    return True

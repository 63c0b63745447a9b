"""What a solver tells its log and its recorders. Only rank 0 tells anything."""

import time
from collections.abc import Callable

from torch import Tensor

from ..log import logger
from ..net import Net
from .detection import Precisions
from .scores import current_outputs, scores

Recorder = Callable[[str, float, int], object]


class Report:
    def __init__(self, rank: int, iteration: Callable[[], int]) -> None:
        self._is_silent, self._iteration = rank != 0, iteration
        self._last_display = (0, 0.0)
        self.recorders: list[Recorder] = []

    def log(self, line: str) -> None:
        if not self._is_silent:
            logger.info("%s", line, stacklevel=2)

    def record(self, name: str, value: float) -> float:
        for record in () if self._is_silent else self.recorders:
            record(name, value, self._iteration())
        return value

    def record_loss(self, loss: Tensor | None) -> float:
        assert loss is not None
        return self.record("train/total_loss", float(loss))

    def start_clock(self) -> None:
        self._last_display = (self._iteration(), time.perf_counter())

    def progress(self, net: Net, loss: Tensor | None, interval: int) -> None:
        value, (first, start) = self.record_loss(loss), self._last_display
        self.start_clock()  # only now, when a GPU has given the loss
        iteration, lapse = self._last_display[0], self._last_display[1] - start
        pace = f"{(iteration - first) / (lapse or 1):g} iter/s, {lapse:g}s/{interval} iters"
        self.log(f"Iteration {iteration} ({pace}), loss = {value:g}")
        self.outputs("Train", "train", net, current_outputs(net))

    def outputs(self, kind: str, tag: str, net: Net, outputs: dict[str, Tensor]) -> None:
        for number, score in enumerate(scores(net, outputs)):
            self.log(f"    {kind} net output #{number}: {score}")
            if outputs[score.name].numel() == 1:
                self.record(f"{tag}/{score.name}", score.value)

    def detections(self, tag: str, outputs: dict[str, Precisions], per_class: bool) -> None:
        for number, (name, precisions) in enumerate(outputs.items()):
            precisions.log(per_class)
            mean = self.record(f"{tag}/{name}", precisions.mean)
            self.log(f"    Test net output #{number}: {name} = {mean:g}")

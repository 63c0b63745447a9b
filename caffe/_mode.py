"""What pycaffe keeps for the whole process: the device, phase, seed, log and rank."""

import logging
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

import torchcaffe
from torchcaffe.core.devices import gpu_or_cpu, time_when_idle
from torchcaffe.data.opening import FEEDS
from torchcaffe.errors import warn
from torchcaffe.log import logger

TRAIN = 0
TEST = 1


@dataclass
class _Mode:
    device: torch.device
    gpu: int
    phase: int | None = None


_mode = _Mode(torch.device("cpu"), 0)


def current_device() -> torch.device:
    return _mode.device


def check_mode(net: torchcaffe.Net) -> None:
    if _mode.device.type == "cuda" and net.device.type == "cpu":
        warn("this net stays on the CPU; call caffe.set_mode_gpu() before making it")


def set_mode_cpu() -> None:
    _mode.device = torch.device("cpu")


def set_mode_gpu() -> None:
    """Nets and solvers made from now on use the GPU. Without one, this warns."""
    _mode.device = gpu_or_cpu(_mode.gpu, "caffe.set_mode_gpu")


def set_device(device_id: int) -> None:
    if torch.cuda.is_available():
        device = gpu_or_cpu(device_id, "caffe.set_device")
        _mode.device = device if _mode.device.type == "cuda" else _mode.device
    _mode.gpu = device_id


def current_phase() -> int | None:
    return _mode.phase


def set_phase_test() -> None:
    """The phase of the nets that are made without one, as before 2015."""
    _mode.phase = TEST


def set_phase_train() -> None:
    _mode.phase = TRAIN


def set_random_seed(seed: int) -> None:
    torch.manual_seed(seed)


def layer_type_list() -> list[str]:
    return sorted({*torchcaffe.layer_types(), *FEEDS, "Python"})


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Level 1 or more silences the log, which always goes to stderr."""
    logger.setLevel(logging.INFO + 10 * level)


def log(line: str | bytes) -> None:
    logger.info("%s", os.fsdecode(line), stacklevel=2)


def has_nccl() -> bool:
    """There is no `caffe.NCCL`. Under torchrun, solvers train together by themselves."""
    return False


def solver_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def solver_rank() -> int:
    return dist.get_rank() if solver_count() > 1 else 0


def set_solver_count(count: int) -> None:
    _require_as_it_is(count, solver_count())


def set_solver_rank(rank: int) -> None:
    _require_as_it_is(rank, solver_rank())


def set_multiprocess(enabled: bool) -> None:
    """Ranks are always processes here."""


def _require_as_it_is(wanted: int, actual: int) -> None:
    if wanted != actual:
        raise torchcaffe.UsageError(
            "ranks cannot be set up by hand; start a single-GPU script with torchrun, or use "
            "`torchcaffe train -gpu 0,1`"
        )


class Timer:
    """Milliseconds between `start` and `stop`, with the GPU's work included."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._lapse = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = time_when_idle(_mode.device)

    def stop(self) -> None:
        if self._started is not None:
            self._lapse, self._started = time_when_idle(_mode.device) - self._started, None

    @property
    def ms(self) -> float:
        """Reading it stops the timer."""
        self.stop()
        return 1000 * self._lapse

"""pycaffe's solvers."""

from collections.abc import Callable, Iterable
from os import fsdecode
from typing import ClassVar

import torchcaffe
from torchcaffe.core.fixed import FixedAttributes, FixedList
from torchcaffe.core.options import with_original_crop
from torchcaffe.solvers.ranks import under_torchrun
from torchcaffe.solvers.settings import SolverFile

from ._mode import check_mode, current_device
from ._net import FileName, Net, missing_file_as_runtime_error


class Solver(FixedAttributes):
    """Each subclass applies its own rule, whatever the file's `type` says."""

    _fixed = ("net", "test_nets", "param")
    _type: ClassVar[str | None] = None

    def __init__(self, solver_file: FileName, *, fork_options: Iterable[str] = ()) -> None:
        device = current_device()
        with missing_file_as_runtime_error():
            file = SolverFile(fsdecode(solver_file))
            file.param.type = self._type or file.param.type
            self._solver = torchcaffe.Solver(
                file,
                device=device.type if under_torchrun() else device,  # each rank takes its own GPU
                fork_options=with_original_crop(fork_options),
                allow_python=True,
            )
        self.param = self._solver.param
        self.net = Net(self._solver.net)
        self.test_nets = FixedList(map(Net, self._solver.test_nets))

    @property
    def iter(self) -> int:
        return self._solver.iter

    @property
    def lr(self) -> float:
        return self._solver.lr

    def step(self, iterations: int) -> None:
        check_mode(self._solver.net)
        self._solver.step(iterations)

    def solve(self, resume_file: FileName | None = None) -> None:
        check_mode(self._solver.net)
        with missing_file_as_runtime_error():
            self._solver.solve(None if resume_file is None else fsdecode(resume_file))

    def apply_update(self) -> None:
        self._solver.apply_update()

    def snapshot(self) -> None:
        self._solver.snapshot()

    def restore(self, state_file: FileName) -> None:
        with missing_file_as_runtime_error():
            self._solver.restore(fsdecode(state_file))

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        self._solver.add_callback(on_start, on_gradients_ready)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(SGDSolver):
    _type = "Nesterov"


class AdaGradSolver(SGDSolver):
    _type = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _type = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _type = "AdaDelta"


class AdamSolver(SGDSolver):
    _type = "Adam"


def get_solver(solver_file: FileName, *, fork_options: Iterable[str] = ()) -> Solver:
    """The solver of the type that the file names."""
    with missing_file_as_runtime_error():
        name = SolverFile(fsdecode(solver_file)).param.type
    kinds = (SGDSolver, NesterovSolver, AdaGradSolver, RMSPropSolver, AdaDeltaSolver, AdamSolver)
    chosen = next((kind for kind in kinds if kind.__name__ == f"{name}Solver"), Solver)
    return chosen(solver_file, fork_options=fork_options)

"""Runs an optimizer and its scheduler on a Net's blobs."""

from functools import cached_property

from torch import Tensor

from ..core.blob import to_array, to_tensor
from ..core.shapes import show
from ..errors import DefinitionError, WeightsError
from ..formats import StoredBlob
from ..formats.solver_state import Plateau, SolverState
from ..net import Net
from .configure import make_optimizer, make_scheduler
from .schedule import LRPolicy
from .settings import SolverFile


def weights_of(net: Net) -> list[Tensor]:
    return [blob.data_memory.writable(blob.shape) for blob in net.learnable_params]


def gradients_of(net: Net) -> list[Tensor]:
    return [blob.diff_memory.writable(blob.shape) for blob in net.learnable_params]


class Updater:
    def __init__(self, file: SolverFile, net: Net) -> None:
        self._file, self._net = file, net
        self._tensors = [blob.data for blob in net.learnable_params]
        multiplied = zip(self._tensors, net.learnable_definitions, strict=True)
        self.optimizer = make_optimizer(file, [(t, p.lr_mult, p.decay_mult) for t, p in multiplied])
        self.iteration = 0
        self._current_step, self._first_plateau = 0, Plateau()

    @cached_property
    def scheduler(self) -> LRPolicy:
        """Made on first use: as in Caffe, a solver that never updates needs no lr_policy."""
        if self._file.param.lr_policy == "poly" and self._file.param.max_iter < 1:
            raise DefinitionError(f"{self._file.source}: the poly policy needs a max_iter above 0")
        scheduler = make_scheduler(self._file, self.optimizer)
        scheduler.move_to(self.iteration, self._current_step)
        scheduler.plateau = self._first_plateau
        return scheduler

    @property
    def rate(self) -> float:
        return self.scheduler.rate(self._file.param.base_lr)

    def has_lost_weights(self) -> bool:
        """A frozen mask may be infinite on purpose. This waits for the device."""
        return any(
            w.isnan().any() if p.spec.learned and not p.lr_mult else not w.isfinite().all()
            for w, p in zip(weights_of(self._net), self._net.learnable_definitions, strict=True)
        )

    def update(self, skip: Tensor | None) -> None:
        scheduler, groups = self.scheduler, self.optimizer.param_groups
        base_lrs = [self._file.param.base_lr * group["lr_mult"] for group in groups]
        if base_lrs != scheduler.base_lrs:  # scripts write to base_lr
            scheduler.base_lrs = base_lrs
            scheduler.move_to(self.iteration, scheduler.current_step)
        weights, gradients = weights_of(self._net), gradients_of(self._net)
        for tensor, data, diff in zip(self._tensors, weights, gradients, strict=True):
            if tensor.data_ptr() != data.data_ptr():  # the net now shares another's weights
                tensor.data = data
            if tensor.grad is not diff:
                tensor.grad = diff
        self.optimizer.step(skip=skip)
        scheduler.step()
        self.iteration, self._current_step = self.iteration + 1, scheduler.current_step

    def history(self) -> list[Tensor]:
        """In a solver state's order: each kind in turn, for every parameter, frozen ones too."""
        kinds = zip(*map(self.optimizer.history, self._tensors), strict=True)
        return [tensor for kind in kinds for tensor in kind]

    def state(self, learned_net: str) -> SolverState:
        history = [StoredBlob(to_array(tensor)) for tensor in self.history()]
        plateau = self.scheduler.plateau if self._file.param.lr_policy == "plateau" else None
        return SolverState(self.iteration, learned_net, self._current_step, history, plateau)

    def check_fit(self, state: SolverState) -> None:
        history, way_out = (
            self.history(),
            "keep the net and solver type, or fine-tune from the weights",
        )
        if len(state.history) != len(history):
            raise WeightsError(
                f"it holds {len(state.history)} history blobs, but {self._file.param.type} on this "
                f"net needs {len(history)}; {way_out}"
            )
        owners = [param.owner for param in self._net.learnable_definitions]
        for index, (stored, tensor) in enumerate(zip(state.history, history, strict=True)):
            # Caffe's HDF5 cannot hold a blob without axes, and older states have four.
            if stored.data.squeeze().shape != tuple(tensor.squeeze().shape):
                raise WeightsError(
                    f"its history for {owners[index % len(owners)].label} has shape "
                    f"{show(stored.data.shape)}, not {show(tensor.shape)}; {way_out}"
                )

    def load(self, state: SolverState) -> None:
        for stored, tensor in zip(state.history, self.history(), strict=True):
            tensor.copy_(to_tensor(stored.data, tensor.dtype).view_as(tensor))
        self.iteration, self._current_step = state.iteration, state.current_step
        for group in self.optimizer.param_groups:
            group["iteration"] = state.iteration
        self._first_plateau = state.plateau or Plateau()
        if "scheduler" in vars(self):
            self.scheduler.plateau = self._first_plateau
            self.scheduler.move_to(state.iteration, state.current_step)

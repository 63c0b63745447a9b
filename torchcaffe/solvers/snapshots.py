"""Snapshots, in Caffe's layout and under Caffe's names."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..core.blob import to_array
from ..core.limits import MAX_MESSAGE_BYTES
from ..errors import DivergenceError, UsageError, WeightsError, warn
from ..formats import hdf5, read_weights
from ..formats.files import FilePath, check_destination, replacing
from ..formats.schema import enum_name
from ..formats.solver_state import read_solver_state, write_solver_state
from ..graph.weights import match_weights
from ..log import logger
from ..net import Net
from .settings import SolverFile
from .starting import weights_of_state
from .updater import Updater

_WAY_OUT = "change snapshot_prefix, or rename that file"
_FEW = 1000  # more snapshots than that are found faster by listing their folder


class Snapshots:
    """As in Caffe, a snapshot replaces an earlier run's of the same name. But it never replaces a
    file that this run started from, and weights that are lost or untrained replace nothing.
    """

    def __init__(
        self, file: SolverFile, net: Net, updater: Updater, weights: Sequence[FilePath]
    ) -> None:
        self._file, self._net, self._updater = file, net, updater
        self._initial = [Path(path).resolve() for path in weights]
        self._restored: list[Path] = []  # the last state, and its weights if it has any
        self._restored_iteration: int | None = None

    @property
    def _as_hdf5(self) -> bool:
        return enum_name(self._file.param, "snapshot_format") == "HDF5"

    def _paths(self, iteration: int) -> tuple[str, str]:
        stem, suffix = f"{self._file.snapshot_prefix()}_iter_{iteration}", ".h5" * self._as_hdf5
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    # What is better known before the training than after it

    def check_names(self) -> None:
        if self._as_hdf5:
            names = (layer.name for layer in self._net.layers if layer.blobs)
            hdf5.check_names(self._file.source, names, "remove snapshot_format: HDF5")

    def check_writable(self) -> None:
        prefix = self._file.snapshot_prefix()
        try:
            tempfile.TemporaryFile(dir=Path(f"{prefix}_iter").parent).close()
        except OSError as error:
            raise UsageError(
                f"{self._file.source}: snapshots cannot be written to {prefix!r} "
                f"({error.strerror}); make its folder, or change snapshot_prefix"
            ) from None
        if not self._as_hdf5 and self._largest_file() > MAX_MESSAGE_BYTES:
            raise UsageError(
                f"{self._file.source}: a binary snapshot holds at most 2 GB, and this net's would "
                "be larger; set snapshot_format: HDF5"
            )

    def check_coming(self, iterations: range) -> None:
        """Look at the files that the snapshots of those iterations would replace."""
        if not iterations:
            return
        self.check_writable()
        for iteration in iterations if len(iterations) <= _FEW else self._saved_among(iterations):
            for path in self._paths(iteration):
                check_destination(path)
                if self._is_input(path):
                    raise self._input_error(path)

    def _saved_among(self, iterations: range) -> set[int]:
        files = Path(self._paths(0)[0]).parent.iterdir()
        numbers = {int(n) for file in files for n in re.findall("_iter_([0-9]+)", file.name)}
        return {number for number in numbers if number in iterations}

    def _largest_file(self) -> int:
        """In bytes. The weights have a shared blob under each sharer."""
        net, kinds = self._net, len(self._updater.optimizer.history_names)
        stored = sum(blob.count() for layer in net.layers for blob in layer.blobs)
        history = kinds * sum(blob.count() for blob in net.learnable_params)
        values = max(stored * (1 + self._file.param.snapshot_diff), history)
        return int(values * max(4, net.dtype.itemsize))

    # Saving

    def save(self) -> str:
        """The weights go first, so that no state ever names a file that is missing."""
        weights, state = self._paths(self._updater.iteration)
        if inputs := [path for path in (weights, state) if self._is_input(path)]:
            if not self._is_saved_in(weights):  # as it is on resuming a run that has ended
                raise self._input_error(inputs[0])
        elif Path(weights).exists():
            self._check_replacing(weights, state)
        kind = "HDF5" if self._as_hdf5 else "binary proto"
        with ExitStack() as stack:
            new_weights: FilePath = weights
            new_state: FilePath = state
            if Path(state).exists() and not inputs:  # a full disk must not leave half of each pair
                new_state = stack.enter_context(replacing(state, keep_suffix=False))
                new_weights = stack.enter_context(replacing(weights, keep_suffix=False))
            logger.info("Snapshotting to %s file %s", kind, weights)
            if not inputs:
                self._net.save(new_weights, diff=self._file.param.snapshot_diff, hdf5=self._as_hdf5)
            logger.info("Snapshotting solver state to %s file %s", kind, state)
            if state not in inputs:
                write_solver_state(new_state, self._updater.state(weights), self._as_hdf5)
        return state

    def _check_replacing(self, weights: str, state: str) -> None:
        iteration, source = self._updater.iteration, self._file.source
        if self._updater.has_lost_weights():
            raise DivergenceError(
                f"{source}: the weights are NaN or infinite at iteration {iteration}, so they do "
                f"not replace {weights}; lower base_lr or set clip_gradients"
            )
        if iteration == self._restored_iteration:
            untrained = not any(map(self._is_saved_in, self._restored[1:]))
        else:  # with a state beside it, that file is from iteration 0 as well
            untrained = not (iteration or self._initial or Path(state).exists())
        if untrained:
            raise UsageError(
                f"{source}: nothing has been trained yet, and a snapshot would replace {weights}; "
                f"{_WAY_OUT}"
            )

    def _is_input(self, path: str) -> bool:
        inputs = filter(Path.exists, (*self._initial, *self._net.files, *self._restored))
        return Path(path).exists() and any(given.samefile(path) for given in inputs)

    def _input_error(self, path: str) -> UsageError:
        return UsageError(
            f"{self._file.source}: a snapshot would replace {path}, which this run starts from; "
            f"{_WAY_OUT}"
        )

    def _is_saved_in(self, path: FilePath) -> bool:
        """Whether that file holds all of the net's present weights."""
        if not Path(path).exists():
            return False
        stored = match_weights(self._net.graph, read_weights(path)).values
        return all(
            param in stored
            and np.array_equal(stored[param].data.ravel(), to_array(blob.data).ravel())
            for param, blob in zip(
                self._net.learnable_definitions, self._net.learnable_params, strict=True
            )
        )

    # Restoring

    def restore(self, path: FilePath) -> None:
        """An error changes nothing."""
        state = read_solver_state(path)
        try:
            self._updater.check_fit(state)
        except WeightsError as error:
            raise WeightsError(f"{path}: {error}") from None
        if weights := weights_of_state(Path(path), state):
            self._net.copy_from(read_weights(weights))
        else:
            warn(f"{path}: this state names no weights, so the net keeps those that it has")
        self._updater.load(state)
        self._restored = [Path(file).resolve() for file in (path, weights) if file]
        self._restored_iteration = state.iteration

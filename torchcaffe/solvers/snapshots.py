"""Snapshots, in Caffe's layout and under Caffe's names."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError, WeightsError
from ..formats import StoredWeights, read_weights
from ..formats.files import FilePath, missing_file, require_file
from ..formats.schema import enum_name
from ..formats.solver_state import read_solver_state, write_solver_state
from ..log import logger
from ..net import Net
from .settings import SolverFile
from .updater import Updater


def check_writable(file: SolverFile) -> None:
    prefix = file.snapshot_prefix()
    try:
        tempfile.TemporaryFile(dir=Path(f"{prefix}_iter").parent).close()
    except OSError as error:
        raise UsageError(
            f"{file.source}: snapshots cannot be written to {prefix!r} ({error.strerror}); make "
            "its folder, or change snapshot_prefix"
        ) from None


def save(file: SolverFile, net: Net, updater: Updater) -> str:
    """The weights go first, so that no state ever names a file that is missing."""
    as_hdf5 = enum_name(file.param, "snapshot_format") == "HDF5"
    stem, suffix = f"{file.snapshot_prefix()}_iter_{updater.iteration}", ".h5" if as_hdf5 else ""
    weights, state = f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"
    kind = "HDF5" if as_hdf5 else "binary proto"
    logger.info("Snapshotting to %s file %s", kind, weights)
    net.save(weights, diff=file.param.snapshot_diff, hdf5=as_hdf5)
    logger.info("Snapshotting solver state to %s file %s", kind, state)
    write_solver_state(state, updater.state(weights), as_hdf5)
    return state


def restore(path: FilePath, net: Net, updater: Updater) -> None:
    """An error changes nothing."""
    state = read_solver_state(path)
    try:
        updater.check_fit(state)
    except WeightsError as error:
        raise WeightsError(f"{path}: {error}") from None
    if state.learned_net:
        # The path as written counts first, as in Caffe. But snapshots get moved, as a pair.
        beside = Path(path).with_name(
            state.learned_net.replace("\\", "/").rpartition("/")[2] or "_"
        )
        weights = next((p for p in (Path(state.learned_net), beside) if p.is_file()), None)
        if weights is None:
            raise missing_file(state.learned_net, f"the weights of {path}; put them beside it")
        net.copy_from(weights)
    updater.load(state)


def initial_weights(lists: Iterable[FilePath], source: str) -> StoredWeights | None:
    """Files to fine-tune from, as one. A string may list several with commas; later ones win."""
    merged = None
    for item in lists:
        for path in [part.strip() for part in item.split(",")] if isinstance(item, str) else [item]:
            require_file(path, f"the weights for {source}")
            logger.info("Finetuning from %s", path)
            weights = read_weights(path)
            merged = weights if merged is None else _overlay(merged, weights)
    return merged


def _overlay(earlier: StoredWeights, later: StoredWeights) -> StoredWeights:
    names = {layer.name for layer in later.layers if layer.blobs}
    layers = [layer for layer in earlier.layers if layer.name not in names] + later.layers
    source = f"{earlier.source} and {later.source}"
    return replace(later, layers=layers, source=source, hdf5=earlier.hdf5 or later.hdf5)

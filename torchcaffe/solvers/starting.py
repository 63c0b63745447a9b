"""Finds the weights that a run starts from: those to fine-tune, or those of a solver state."""

import filecmp
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..errors import WeightsError
from ..formats import StoredWeights, read_weights
from ..formats.files import FilePath, missing_file, require_file
from ..formats.solver_state import SolverState
from ..log import logger

_STATE = re.compile(r"(.*)\.solverstate(\.h5)?", re.DOTALL)


def weights_files(lists: Iterable[FilePath]) -> list[FilePath]:
    """A string may list several with commas."""
    files: list[FilePath] = []
    for item in lists:
        files += [part.strip() for part in item.split(",")] if isinstance(item, str) else [item]
    return files


def initial_weights(files: Iterable[FilePath], source: str) -> StoredWeights | None:
    """Files to fine-tune from, as one. Later ones win."""
    merged = None
    for path in files:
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


def weights_of_state(path: Path, state: SolverState) -> Path | None:
    """Caffe takes the path in the state. But pairs get copied and renamed, and a later run may have
    written to that path, so the file beside the state comes first.
    """
    named = state.learned_net
    name = named.replace("\\", "/").rpartition("/")[2]
    # Any other name was put there on purpose. Weights from 2014 have no suffix.
    usual = re.fullmatch(rf"(.*_iter_{state.iteration})(\.caffemodel(?:\.h5)?)?", name, re.DOTALL)
    candidates = []
    for place in (path.resolve(), path):  # `latest.solverstate` may be a link
        twins = []
        if own := _STATE.fullmatch(place.name):
            suffix = (usual[2] or "") if usual else f".caffemodel{own[2] or ''}"
            twins = [place.parent / f"{own[1]}{suffix}"]
        candidates += [*twins, place.parent / name] if usual or not name else [place.parent / name]
    weights = next((file for file in (*candidates, Path(named)) if file.is_file()), None)
    if weights is None:
        if named:
            raise missing_file(named, f"the weights of {path}; put them beside it")
        return None
    if usual and weights.name == name:
        _refuse_another_pair(path, weights, usual[1])
    if not (Path(named).is_file() and weights.samefile(named)):
        logger.info("Restoring the weights beside the state, %s", weights)
    return weights


def _refuse_another_pair(path: Path, weights: Path, stem: str) -> None:
    theirs = weights.with_name(f"{stem}.solverstate{'.h5' * (weights.suffix == '.h5')}")
    if theirs.is_file() and not (theirs.samefile(path) or filecmp.cmp(theirs, path, shallow=False)):
        raise WeightsError(
            f"{path}: it names {weights}, but those weights go with another state, {theirs}; put "
            "its own weights beside it, under its name with .caffemodel for .solverstate"
        )

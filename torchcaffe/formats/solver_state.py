"""Solver states, binary and HDF5."""

import os
from dataclasses import dataclass

import h5py
import numpy as np
from google.protobuf.message import DecodeError

from ..errors import FormatError, UsageError
from . import blobs, hdf5, schema
from .blobs import StoredBlob
from .caffemodel import MAX_BYTES
from .files import FilePath, failed_download, read_message, replacing
from .framing import Chunks, framed

_LEARNED_NET, _HISTORY = 2, 3  # field numbers


@dataclass(frozen=True)
class SolverState:
    iteration: int
    learned_net: str  # the weights' path, as it was written; may be empty
    current_step: int
    history: list[StoredBlob]


def read_solver_state(path: FilePath) -> SolverState:
    """The content says which format it is."""
    try:
        return _read_hdf5(path) if hdf5.is_hdf5(path) else _read_binary(path)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def write_solver_state(path: FilePath, state: SolverState, as_hdf5: bool) -> None:
    (_write_hdf5 if as_hdf5 else _write_binary)(path, state)


def _read_binary(path: FilePath) -> SolverState:
    content = read_message(path)
    try:
        message = schema.bvlc().SolverState.FromString(content)
    except DecodeError:
        message = None
    if message is None or not message.HasField("iter"):
        raise FormatError(failed_download(content[:1024].decode(errors="replace")) or _NOT_A_STATE)
    history = [blobs.from_bytes(blob.SerializeToString()) for blob in message.history]
    return SolverState(
        message.iter, os.fsdecode(message.learned_net), message.current_step, history
    )


def _write_binary(path: FilePath, state: SolverState) -> None:
    message = schema.bvlc().SolverState
    chunks: Chunks = [message(iter=state.iteration).SerializeToString()]
    chunks += framed(_LEARNED_NET, [os.fsencode(state.learned_net)])
    for blob in state.history:
        chunks += framed(_HISTORY, blobs.encode(blob))
    chunks.append(message(current_step=state.current_step).SerializeToString())
    if sum(map(len, chunks)) > MAX_BYTES:
        raise UsageError(f"{path}: a binary state holds at most 2 GB; set snapshot_format: HDF5")
    with replacing(path, keep_suffix=False) as temporary, temporary.open("wb") as file:
        file.writelines(chunks)


def _read_hdf5(path: FilePath) -> SolverState:
    try:
        with h5py.File(path, "r") as file:
            found = hdf5.own_datasets(file)
            count = sum(name.startswith("history/") for name in found)
            history = [hdf5.numbers(found[f"history/{index}"]) for index in range(count)]
            named = np.asarray(found["learned_net"][()]).item() if "learned_net" in found else ""
            return SolverState(
                int(hdf5.numbers(found["iter"]).item()),
                os.fsdecode(named),
                int(hdf5.numbers(found["current_step"]).item()),
                [StoredBlob(array.astype(np.result_type(array, np.float32))) for array in history],
            )
    except hdf5.DAMAGE:
        raise FormatError(_NOT_A_STATE) from None


def _write_hdf5(path: FilePath, state: SolverState) -> None:
    with hdf5.creating(path) as file:
        file["iter"] = np.array([state.iteration], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        name = os.fsencode(state.learned_net)
        file["learned_net"] = np.array(name, f"S{len(name) + 1}")  # Caffe needs the final NUL
        history = file.create_group("history")
        for index, blob in enumerate(state.history):
            history[str(index)] = blob.data


_NOT_A_STATE = (
    "this is not a solver state, or it is cut off; give a .solverstate to resume, or give a "
    ".caffemodel as weights"
)

"""Solver states, binary and HDF5."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import h5py
import numpy as np
from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError

from ..errors import FormatError, UsageError
from . import blobs, hdf5, schema
from .blobs import StoredBlob
from .caffemodel import MAX_BYTES
from .files import FilePath, failed_download, read_message, replacing
from .framing import Chunks, framed

_LEARNED_NET, _HISTORY = 2, 3  # field numbers


class Plateau(NamedTuple):
    """What the SSD fork and PVANet add for their plateau policy. BVLC's Caffe skips it."""

    minimum_loss: float = 1e38
    iter_last_event: int = 0  # of the last new minimum, or drop of the rate


@dataclass(frozen=True)
class SolverState:
    iteration: int
    learned_net: str  # the weights' path, as it was written; may be empty
    current_step: int
    history: list[StoredBlob]
    plateau: Plateau | None = None


def read_solver_state(path: FilePath) -> SolverState:
    """The content says which format it is."""
    try:
        return _read_hdf5(path) if hdf5.is_hdf5(path) else _read_binary(path)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def write_solver_state(path: FilePath, state: SolverState, as_hdf5: bool) -> None:
    (_write_hdf5 if as_hdf5 else _write_binary)(path, state)


@cache
def _fork_fields() -> Any:
    """A SolverState with only the fields of `Plateau`, under their numbers on the wire."""
    file = descriptor_pb2.FileDescriptorProto(name="plateau.proto", package="caffe")
    message = file.message_type.add(name="SolverState")
    message.field.add(name="minimum_loss", number=5, type="TYPE_FLOAT")
    message.field.add(name="iter_last_event", number=6, type="TYPE_INT32")
    return schema.View(file).SolverState


def _read_binary(path: FilePath) -> SolverState:
    content = read_message(path)
    try:
        message = schema.bvlc().SolverState.FromString(content)
    except DecodeError:
        message = None
    if message is None or not message.HasField("iter"):
        raise FormatError(failed_download(content[:1024].decode(errors="replace")) or _NOT_A_STATE)
    history = [blobs.from_bytes(blob.SerializeToString()) for blob in message.history]
    message.ClearField("history")
    fork, plateau = _fork_fields().FromString(message.SerializeToString()), None
    if fork.HasField("minimum_loss"):
        plateau = Plateau(fork.minimum_loss, fork.iter_last_event)
    return SolverState(
        message.iter, os.fsdecode(message.learned_net), message.current_step, history, plateau
    )


def _write_binary(path: FilePath, state: SolverState) -> None:
    message = schema.bvlc().SolverState
    chunks: Chunks = [message(iter=state.iteration).SerializeToString()]
    chunks += framed(_LEARNED_NET, [os.fsencode(state.learned_net)])
    for blob in state.history:
        chunks += framed(_HISTORY, blobs.encode(blob))
    chunks.append(message(current_step=state.current_step).SerializeToString())
    if state.plateau:
        chunks.append(_fork_fields()(**state.plateau._asdict()).SerializeToString())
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
            plateau = None
            if "minimum_loss" in found:
                lowest, event = (hdf5.numbers(found[name]).item() for name in Plateau._fields)
                plateau = Plateau(float(lowest), int(event))
            return SolverState(
                int(hdf5.numbers(found["iter"]).item()),
                os.fsdecode(named),
                int(hdf5.numbers(found["current_step"]).item()),
                [StoredBlob(array.astype(np.result_type(array, np.float32))) for array in history],
                plateau,
            )
    except hdf5.DAMAGE:
        raise FormatError(_NOT_A_STATE) from None


def _write_hdf5(path: FilePath, state: SolverState) -> None:
    with hdf5.creating(path) as file:
        file["iter"] = np.array([state.iteration], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        if state.plateau:
            file["minimum_loss"] = np.array([state.plateau.minimum_loss], np.float32)
            file["iter_last_event"] = np.array([state.plateau.iter_last_event], np.int32)
        name = os.fsencode(state.learned_net)
        file["learned_net"] = np.array(name, f"S{len(name) + 1}")  # Caffe needs the final NUL
        history = file.create_group("history")
        for index, blob in enumerate(state.history):
            history[str(index)] = blob.data


_NOT_A_STATE = (
    "this is not a solver state, or it is cut off; give a .solverstate to resume, or give a "
    ".caffemodel as weights"
)

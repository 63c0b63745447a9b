"""Keeps a conversion from replacing a good file with something that cannot take its place."""

from collections.abc import Collection, Iterable
from pathlib import Path

from torch import Tensor

from torchcaffe.errors import UsageError, quoted
from torchcaffe.formats.files import FilePath, is_binary

from . import state_files

HDF5_SUFFIXES = (".h5", ".hdf5")
CAFFE_SUFFIXES = (".caffemodel", *HDF5_SUFFIXES)
EXPORT_SUFFIXES = (".onnx", ".pt2")

TEXT_SUFFIXES = (".prototxt", ".pbtxt", ".txt")
_OTHER_BINARY_SUFFIXES = (".safetensors", ".solverstate", ".binaryproto", ".npy", *EXPORT_SUFFIXES)


def holds_binary(path: FilePath) -> bool:
    with Path(path).open("rb") as file:
        return is_binary(file.read(1024).decode(errors="replace"))


def require_place_for_text(output: FilePath) -> None:
    # .pt names many prototxt files too, so there only the content tells.
    named_binary = Path(output).suffix.lower() in (*CAFFE_SUFFIXES, *_OTHER_BINARY_SUFFIXES)
    if named_binary or (_is_taken(output) and holds_binary(output)):
        raise UsageError(
            f"{output}: a prototxt would be written in place of weights or another binary file; "
            "check the order of the files, and name this one .prototxt"
        )


def require_place_for_weights(output: FilePath) -> None:
    foreign = (*TEXT_SUFFIXES, *state_files.SUFFIXES, *_OTHER_BINARY_SUFFIXES)
    if Path(output).suffix.lower() in foreign:
        raise UsageError(
            f"{output}: Caffe's binary weights would be written under this name; check the order "
            "of the files, and name this one .caffemodel"
        )


def keep_trained(
    output: FilePath, tensors: Iterable[tuple[str, Tensor]], filled: Collection[str] = ()
) -> None:
    """Weights that are not finite, or that the `filled` layers made up, go into a new file only."""
    if not _is_taken(output):
        return
    if filled:
        fault = f"no weights were given for {quoted(filled)}, so fillers would replace it"
    elif broken := dict.fromkeys(name for name, t in tensors if not t.isfinite().all()):
        fault = f"the new weights of {quoted(broken)} hold NaN or infinity"
    else:
        return
    raise UsageError(
        f"{output}: this file exists, and {fault}; to write those, choose a new name or remove it"
    )


def _is_taken(path: FilePath) -> bool:
    return Path(path).is_file() and Path(path).stat().st_size > 0

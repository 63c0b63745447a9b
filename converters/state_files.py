"""state_dicts in .pt and .safetensors files."""

import errno
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchcaffe.core.extras import require
from torchcaffe.errors import FormatError, WeightsError, quoted
from torchcaffe.formats.files import FilePath

SUFFIXES = (".pt", ".pth", ".safetensors")


def kind_of(path: FilePath) -> str | None:
    """By content: ".pt", ".safetensors", or None for anything else."""
    with Path(path).open("rb") as file:
        start = file.read(9)
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):  # a zip, or torch's older format
        return ".pt"
    # The length of a JSON header, as 8 bytes, then that header.
    return ".safetensors" if start[4:] == b"\0\0\0\0{" else None


def read(path: FilePath, kind: str) -> Mapping[str, Any]:
    if kind == ".safetensors":
        safetensors = require("safetensors", "safetensors")
        try:
            return require("safetensors.torch", "safetensors").load_file(str(path))
        except safetensors.SafetensorError as error:
            raise FormatError(f"{path}: this safetensors file is damaged ({error})") from None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise FormatError(
            f"{path}: this holds more than tensors, and reading it could run code; save it again "
            "with torch.save(model.state_dict(), ...)"
        ) from None
    except (RuntimeError, OSError, EOFError) as error:
        reason = str(error).split(". ")[0]
        raise FormatError(f"{path}: this is not a whole state_dict file ({reason})") from None


def write(path: Path, state: Mapping[str, Tensor]) -> None:
    if path.suffix.lower() != ".safetensors":
        with path.open("wb") as file:  # given a name, torch would put it in the archive
            try:
                torch.save(dict(state), file)
            except RuntimeError as error:  # in closing the archive, it buries a full disk's error
                raise error.__context__ or error from None
        return
    seen: set[int] = set()
    separate = {}
    for key, tensor in state.items():  # the format cannot tie tensors
        separate[key] = tensor.clone() if id(tensor) in seen else tensor
        seen.add(id(tensor))
    library = require("safetensors.torch", "safetensors")
    try:
        library.save_file(separate, str(path), metadata={"format": "pt"})
    except require("safetensors", "safetensors").SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from None


def check_is_state(state: object, source: str) -> None:
    if not isinstance(state, Mapping):
        raise WeightsError(f"{source} is a {type(state).__name__}; give model.state_dict()")
    if nested := [str(key) for key, value in state.items() if isinstance(value, Mapping)]:
        raise WeightsError(
            f"{source} is a checkpoint, with more under {quoted(nested)}; give its state_dict alone"
        )

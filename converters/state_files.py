"""Writes state_dicts as .pt and .safetensors files."""

import errno
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from torchcaffe.core.extras import require

SUFFIXES = (".pt", ".pth", ".safetensors")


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

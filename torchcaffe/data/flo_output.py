"""FlowNet's FLOWriter in a Net, which writes Middlebury's .flo files."""

import struct
from pathlib import Path

from torch import Tensor

from ..core.blob import to_array
from ..core.shapes import Shape
from ..errors import UsageError
from ..formats.files import replacing
from ..formats.schema import Message
from ..layers import Context
from ..layers.forks.flow.writer import FLOWriter

_TAG = b"PIEH"


class FLOOutput(FLOWriter):
    """A file for each item of each forward, numbered from 0. It replaces only .flo files."""

    def __init__(self, spec: Message) -> None:
        super().__init__(spec)
        settings = spec.writer_param
        self._prefix, self._suffix = settings.prefix, settings.suffix
        self._forwards = 0

    def caution(self, flow: Shape) -> None:
        return None

    def forward(self, ctx: Context, flow: Tensor) -> Tensor:
        if (self.file or self.folder) and not flow.is_meta:
            Path(self.folder).mkdir(parents=True, exist_ok=True)
            for index, item in enumerate(to_array(flow)):
                number = f"{self._forwards:07}" + f"({index:03})" * (len(flow) > 1)
                path = self.file or f"{self.folder}/{self._prefix}{number}{self._suffix}.flo"
                header = _TAG + struct.pack("<2i", flow.shape[3], flow.shape[2])
                _write(Path(path), header + item.transpose(1, 2, 0).astype("<f4").tobytes())
        self._forwards += 1
        return super().forward(ctx, flow)


def _write(path: Path, content: bytes) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_TAG)) not in (_TAG, b""):
                raise UsageError(f"{path}: this exists, and is no .flo file; choose another name")
    with replacing(path) as temporary:
        temporary.write_bytes(content)

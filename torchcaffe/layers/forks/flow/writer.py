"""FlowNet's FLOWriter, with which its deploy nets end."""

from collections.abc import Sequence

from torch import Tensor, nn

from ....core.shapes import Shape, show
from ....errors import ShapeError
from ....formats.schema import Message
from ...base import Layer
from ...context import Context
from ...forms import Form
from ...registry import fork_layer
from ..choices import StoredBlobs, fork_clue


@fork_layer("FLOWriter", block="writer_param")
class FLOWriter(Layer):
    """Makes its bottom an output of the net. A Net also writes it as .flo files."""

    keeps_positions = True

    def __init__(self, spec: Message) -> None:
        self.file: str = spec.writer_param.file
        self.folder: str = spec.writer_param.folder

    def caution(self, flow: Shape) -> str | None:
        place = self.file or self.folder
        return f"only a torchcaffe.Net writes to {place!r}" if place else None

    def reshape(self, flow: Shape) -> list[Shape]:
        if len(flow) != 4 or flow[1] != 2:
            raise ShapeError(f"a flow has the shape (N, 2, H, W), but the bottom has {show(flow)}")
        return [flow]

    def forward(self, ctx: Context, flow: Tensor) -> Tensor:
        return flow.clone()

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return nn.Identity()


@fork_clue("FLOWriter")
def _keep_flows(net: Message, stored: StoredBlobs) -> None:
    """The fork's has no top, which would leave the net without an output."""
    for layer in net.layer:
        if layer.type == "FLOWriter" and not layer.top:
            layer.top.extend(layer.bottom)

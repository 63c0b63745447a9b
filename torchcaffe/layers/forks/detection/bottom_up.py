"""The Embed of bottom-up attention."""

from collections.abc import Sequence

from torch import Tensor

from ....core.shapes import Shape
from ....formats.schema import Message
from ...context import Context
from ...forms import Form
from ...registry import fork_layer
from ...stock.inner_product import Embed
from ..choices import StoredBlobs, fork_clue, fork_option


@fork_option("bottom_up_embed", "Embed replaces a last axis of 1, as in bottom-up attention")
def _bottom_up_embed(layer: Message) -> None:
    if layer.type == "Embed":
        layer.embed_param.replaces_last_axis = True


@fork_clue("Embed")
def _joined_to_a_matrix(net: Message, stored: StoredBlobs) -> None:
    """BVLC's Embed can feed such a Concat only from one axis, where the two meanings agree."""
    matrices: set[str] = set()
    embeds: dict[str, Message] = {}
    for layer in net.layer:
        if layer.type == "Concat" and matrices.intersection(layer.bottom):
            for name in embeds.keys() & set(layer.bottom):
                _bottom_up_embed(embeds[name])
        for index, top in enumerate(layer.top):
            if top not in layer.bottom:
                embeds.pop(top, None)
                (matrices.add if _has_two_axes(layer, index) else matrices.discard)(top)
            if layer.type == "Embed":
                embeds[top] = layer


def _has_two_axes(layer: Message, top: int) -> bool:
    if shapes := layer.input_param.shape:
        return len(shapes[min(top, len(shapes) - 1)].dim) == 2
    if layer.type == "Flatten":
        return (layer.flatten_param.axis, layer.flatten_param.end_axis) == (1, -1)
    return bool(layer.type == "InnerProduct" and layer.inner_product_param.axis == 1)


@fork_layer("Embed", lambda spec: spec.embed_param.replaces_last_axis)
class BottomUpEmbed(Embed):
    """Its new axis takes the place of a last axis of 1, unless that is the batch's."""

    unforced_bottoms = (0,)

    def reshape(self, x: Shape) -> list[Shape]:
        return super().reshape(x[:-1] if _ends_in_one(x) else x)

    def forward(
        self, ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return super().forward(ctx, x[..., 0] if _ends_in_one(x.shape) else x, weight, bias)

    def as_torch(self, bottoms: Sequence[Shape], weight: Tensor, *bias: Tensor) -> Form:
        form = super().as_torch(bottoms, weight, *bias)
        parts: list[Form] = list(form) if isinstance(form, Sequence) else [form]
        return [lambda x: x.squeeze(-1), *parts] if _ends_in_one(bottoms[0]) else parts


def _ends_in_one(x: Shape) -> bool:
    return len(x) > 1 and x[-1] == 1

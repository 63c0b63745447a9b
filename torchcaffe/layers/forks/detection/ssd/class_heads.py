"""What else changes with the class count of SSD's output layer or loss."""

from collections.abc import Iterator

from .....errors import UsageError
from .....formats.schema import Message, given
from ....heads import sizing_block

_BLOCKS = ("detection_output_param", "multibox_loss_param")
_LOCATIONS, _SCORES = 0, 1


def counts_classes(layer: Message) -> bool:
    """Whether it reads boxes and their scores, for `num_classes` classes."""
    return len(layer.bottom) > _SCORES and bool(given(layer, *_BLOCKS))


def set_class_count(net: Message, position: int, classes: int) -> dict[int, int]:
    """Gives it to that layer, and to all that share its scores, in any phase.

    Returns the `num_output` that each class head then needs, by its position.
    """
    layers = net.layer
    before, sizes = _settings(layers[position]).num_classes, {}
    feeders = set(_feeders(net, position))
    for at in feeders:
        dims = layers[at].reshape_param.shape.dim
        if before in dims:
            dims[max(axis for axis, size in enumerate(dims) if size == before)] = classes
        if (block := sizing_block(layers[at])) is not None:
            if not before or block.num_output % before:
                raise UsageError(
                    f"its head {layers[at].name!r} has {block.num_output} outputs, which is no "
                    f"multiple of its {before} classes; edit the prototxt"
                )
            sizes[at] = block.num_output // before * classes
    if not sizes:
        raise UsageError("no layer with a num_output makes its scores")

    results: set[str] = set()
    for at, layer in enumerate(layers):
        if counts_classes(layer) and not sizes.keys().isdisjoint(_feeders(net, at)):
            _settings(layer).num_classes = classes
            results.update(layer.top)
            if classes != before and layer.detection_output_param.HasField("save_output_param"):
                layer.detection_output_param.ClearField("save_output_param")  # the old names
        elif given(layer, "detection_evaluate_param") and results.intersection(layer.bottom):
            layer.detection_evaluate_param.num_classes = classes
    return sizes


def _settings(layer: Message) -> Message:
    return getattr(layer, given(layer, *_BLOCKS)[0])


def _feeders(net: Message, position: int) -> Iterator[int]:
    """The layers on the way back from its bottoms that go by class, as far as the heads."""
    reader = net.layer[position]
    wanted = {reader.bottom[_SCORES]}
    if not _settings(reader).share_location:
        wanted.add(reader.bottom[_LOCATIONS])
    for at in reversed(range(position)):
        layer = net.layer[at]
        if wanted.intersection(layer.top):
            yield at
            if sizing_block(layer) is None:
                wanted.update(layer.bottom)

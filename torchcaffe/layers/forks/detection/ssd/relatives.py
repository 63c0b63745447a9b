"""Tells SSD's relatives from the rest of their nets, where they changed code and not fields."""

from collections import defaultdict
from collections.abc import Iterator

from .....core.shapes import Shape, count
from .....errors import CaffeError
from .....formats.schema import Message, given
from ...choices import StoredBlobs, fork_clue, fork_option
from .prior_box import PriorBox

_MOST_HEADS = 64
_NEWER_THAN_TEXTBOXES = (
    *("img_size", "img_h", "img_w", "step", "step_h", "step_w", "offset"),
    *("denser_prior_boxes", "layout"),
)


@fork_option(
    "textboxes_priors",
    "a PriorBox repeats each box half a cell lower, and detections are clipped, as in TextBoxes",
    ["faceboxes_priors"],
)
def _as_in_textboxes(layer: Message) -> None:
    if layer.type == "PriorBox":
        layer.prior_box_param.layout = "TEXTBOXES"
    elif layer.type == "DetectionOutput":
        layer.detection_output_param.clip_results = True


@fork_option("faceboxes_priors", "a PriorBox packs boxes of 32 and 64 densely, as in FaceBoxes")
def _as_in_faceboxes(layer: Message) -> None:
    if layer.type == "PriorBox":
        layer.prior_box_param.layout = "FACEBOXES"


@fork_clue("PriorBox")
def _settle_priors(net: Message, stored: StoredBlobs) -> None:
    """The heads have room for more boxes on each cell than SSD's PriorBox would give."""
    boxes = [layer for layer in net.layer if layer.type == "PriorBox"]
    if any(layer.prior_box_param.HasField("layout") for layer in boxes):
        return
    heads = list(_heads(net))
    if any(_is_dense(*head) for head in heads):
        edit = _as_in_faceboxes
        for layer in net.layer:  # that fork changed its data layer too
            if layer.type == "AnnotatedData":
                layer.annotated_data_param.faceboxes = True
    elif heads and all(_is_doubled(*head) for head in heads):
        edit = _as_in_textboxes
    else:
        return
    for layer in net.layer:
        edit(layer)


@fork_clue("MultiBoxLoss", "DetectionEvaluate")
def _settle_refinedet(net: Message, stored: StoredBlobs) -> None:
    """All its layers of two classes take any object for class 1, also those of its first step."""
    most_bottoms = {"MultiBoxLoss": 4, "DetectionOutput": 4}
    if not any(
        len(layer.bottom) > most_bottoms.get(layer.type, len(layer.bottom)) for layer in net.layer
    ):
        return
    for layer in net.layer:
        if layer.type == "MultiBoxLoss":
            layer.multibox_loss_param.objectness_score = layer.multibox_loss_param.objectness_score
        elif layer.type == "DetectionEvaluate" and layer.detection_evaluate_param.num_classes == 2:
            layer.detection_evaluate_param.merge_objects = True


def _is_dense(box: Message, room: float | None) -> bool:
    return list(box.prior_box_param.min_size) == [32, 64, 128] and (room, _per_cell(box)) == (21, 3)


def _is_doubled(box: Message, room: float | None) -> bool:
    settings = box.prior_box_param
    is_old = len(settings.min_size) == 1 and not given(settings, *_NEWER_THAN_TEXTBOXES)
    return is_old and room == 2 * _per_cell(box)


def _per_cell(box: Message) -> int:
    try:
        return len(PriorBox(box).priors.sizes)
    except CaffeError:  # which is raised again, with its place, when the layer is made
        return 0


def _heads(net: Message) -> Iterator[tuple[Message, float | None]]:
    """Each PriorBox that is read with heads, and for how many boxes a cell both have values."""
    shapes: dict[str, Shape] = {}
    # For each blob, what it is joined from: each a layer and its top.
    parts: dict[str, list[tuple[Message, str]]] = defaultdict(list)

    def per_cell(part: tuple[Message, str], box: Message) -> float:
        head, top = part
        if head.convolution_param.num_output:
            return float(head.convolution_param.num_output)
        if (
            top in shapes
            and box.bottom[:1]
            and (cells := count(shapes.get(box.bottom[0], (0, 0, 0))[2:]))
        ):
            return count(shapes[top][1:]) / cells
        return 0

    for layer in net.layer:
        classes = max(
            layer.detection_output_param.num_classes, layer.multibox_loss_param.num_classes
        )
        if classes and len(layer.bottom) >= 3:
            for loc, conf, (box, _) in zip(
                *(parts[name] for name in layer.bottom[:3]), strict=False
            ):
                room = per_cell(loc, box) / 4
                yield box, room if room and room * classes == per_cell(conf, box) else None
        declared = [tuple(shape.dim) for shape in layer.input_param.shape]
        shapes.update(zip(layer.top, declared * len(layer.top), strict=False))
        joins = layer.type == "Concat" or (
            len(layer.bottom) == 1 and not layer.convolution_param.num_output
        )
        joined = [part for name in layer.bottom for part in parts[name]][:_MOST_HEADS]
        parts.update({top: joined if joins else [(layer, top)] for top in layer.top})

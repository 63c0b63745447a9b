"""DetectionOutput's selection, around ONNX's NonMaxSuppression."""

from typing import Any

import torch
from torch import Tensor

from torchcaffe.errors import ConversionError
from torchcaffe.layers.forks.detection.ssd import DetectionOutput


def select_in_onnx(layer: DetectionOutput, boxes: Tensor, scores: Tensor) -> Tensor:
    """`layer.select`, with fixed shapes until the last step."""
    batch, priors, classes = scores.shape
    labels = [label for label in range(classes) if label != layer.background_label_id]
    stand_ins = layer.no_detections(scores)
    if not labels or 0 in (layer.top_k, layer.keep_top_k):
        return stand_ins[None, None]

    # Each class's best candidates. ONNX's TopK is stable.
    label = torch.tensor(labels, device="cpu")
    scores = scores.transpose(1, 2).index_select(1, label)
    scores = torch.where(scores > layer.confidence_threshold, scores, -torch.inf)
    count = priors if layer.top_k is None else torch.sym_min(priors, layer.top_k)
    scores, prior = scores.topk(count)
    image = torch.arange(batch, device="cpu")[:, None, None]
    index = image * priors + prior
    index = index if layer.share_location else index * classes + label[:, None]
    boxes = boxes.reshape(-1, 4).index_select(0, index.flatten()).reshape(-1, count, 4)
    kept = _survivors(boxes, layer.nms_threshold, layer.keep_top_k)
    scores = torch.where(kept.reshape(scores.shape), scores, -torch.inf)

    heads = [image.float().expand_as(scores), label[:, None].float().expand_as(scores), scores]
    rows = torch.cat([torch.stack(heads, 3).reshape(-1, 3), boxes.reshape(-1, 4)], 1)
    if layer.keep_top_k is not None:
        places = len(labels) * count
        best = scores.flatten(1).topk(torch.sym_min(places, layer.keep_top_k)).indices
        in_order = best.topk(best.shape[1], largest=False).values
        rows = rows.index_select(0, (image[:, 0] * places + in_order).flatten())
    found = (rows[:, 2] > -torch.inf).float()
    chosen = torch.cat([found, (1 - found.amax(0, keepdim=True)).expand(batch)])
    return torch.cat([rows, stand_ins]).index_select(0, chosen.nonzero()[:, 0])[None, None]


def _survivors(boxes: Tensor, threshold: float, limit: int | None) -> Tensor:
    """Marks what NMS keeps of each list of boxes. They come best first."""
    count = boxes.shape[1]
    # In SSD an empty or inverted box meets no other. Runtimes differ, so those bypass them.
    has_area = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    ranks = (count - torch.arange(count, device="cpu")).float() * has_area.float()
    values = limit or 2**31 - 1, min(threshold, 1.0), 0.5
    settings = [torch.tensor([value], device="cpu") for value in values]
    return (_onnx_nms(boxes, ranks[:, None], *settings)[:, 0] > 0) | ~has_area


@torch.library.custom_op("torchcaffe::onnx_nms", mutates_args=())
def _onnx_nms(
    boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor
) -> Tensor:
    """Stands for `write_nms` while a model is traced."""
    raise ConversionError("this operator exists only to be exported to ONNX")


@_onnx_nms.register_fake
def _like_scores(
    boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor
) -> Tensor:
    return scores.new_empty(scores.shape)


def onnx_translations(op: Any) -> dict[Any, Any]:
    """For the exporter, given its opset."""

    def write_nms(boxes: Any, scores: Any, limit: Any, overlap: Any, floor: Any) -> Any:
        """The scores of the kept boxes, and 0 for the others."""
        kept = op.NonMaxSuppression(boxes, scores, limit, overlap, floor)
        return op.ScatterND(op.Sub(scores, scores), kept, op.GatherND(scores, kept))

    return {torch.ops.torchcaffe.onnx_nms.default: write_nms}

"""DetectionOutput's selection, around ONNX's NonMaxSuppression."""

from typing import Any

import torch

from torchcaffe.layers.plain.ssd import DetectionOutput

from ..detections import Detector
from .values import graph, module_rule, op, slot_of


@module_rule(Detector)
def _detect(detector: Detector, *bottoms: Any) -> Any:
    decoded = detector.form.decode(*bottoms)
    graph().probes.update(zip(detector.names, map(slot_of, decoded), strict=True))
    return _rows(detector.form, *decoded)[None, None]


def _rows(layer: DetectionOutput, boxes: Any, scores: Any) -> Any:
    """With fixed shapes until the last step."""
    batch, priors, classes = scores.shape
    labels = [label for label in range(classes) if label != layer.background_label_id]
    image = torch.arange(batch)[:, None, None]
    stand_ins = torch.cat([image[:, 0].float(), scores.new_full([batch, 6], -1)], 1)
    if not labels or 0 in (layer.top_k, layer.keep_top_k):
        return stand_ins

    # Each class's best candidates. ONNX's TopK is stable.
    label, floor = torch.tensor(labels), layer.confidence_threshold
    scores = scores.transpose(1, 2).index_select(1, label)
    scores = torch.where(scores > (-torch.inf if floor is None else floor), scores, -torch.inf)
    count = _at_most(priors, layer.top_k)
    scores, prior = scores.topk(count)
    index = prior + image * priors
    index = index if layer.share_location else index * classes + label[:, None]
    boxes = boxes.reshape(-1, 4).index_select(0, index.flatten()).reshape(-1, count, 4)
    kept = _survivors(boxes, layer.nms_threshold, layer.keep_top_k)
    scores = torch.where(kept.reshape(scores.shape), scores, -torch.inf)

    heads = [image.float().expand_as(scores), label[:, None].float().expand_as(scores), scores]
    boxes = boxes.clamp(0, 1) if layer.clip_results else boxes
    rows = torch.cat([torch.stack(heads, 3).reshape(-1, 3), boxes.reshape(-1, 4)], 1)
    if layer.keep_top_k is not None:
        places = count * len(labels)
        most = _at_most(places, layer.keep_top_k)
        in_order = scores.flatten(1).topk(most).indices.topk(most, largest=False).values
        rows = rows.index_select(0, (in_order + image[:, 0] * places).flatten())
    found = (rows[:, 2] > -torch.inf).float()
    chosen = torch.cat([found, (1 - found.amax(0, keepdim=True)).expand(batch)])
    return torch.cat([rows, stand_ins]).index_select(0, chosen.nonzero()[:, 0])


def _at_most(size: Any, limit: int | None) -> Any:
    if limit is None:
        return size
    return min(size, limit) if isinstance(size, int) else size.clamp(max=limit)


def _survivors(boxes: Any, threshold: float, limit: int | None) -> Any:
    """Marks what NMS keeps of each list of boxes. They come best first."""
    count = boxes.shape[1]
    # In SSD an empty or inverted box meets no other. Runtimes differ, so those bypass them.
    has_area = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    ranks = (has_area.float() * (count - torch.arange(count)).float())[:, None]
    settings = [torch.tensor([x]) for x in (limit or 2**31 - 1, min(float(threshold), 1.0), 0.5)]
    kept = op("NonMaxSuppression", boxes, ranks, *settings, dims=[graph().new_symbol(), 3])
    picked = op("GatherND", ranks, kept, dims=kept.dims[:1])
    return (op("ScatterND", ranks - ranks, kept, picked)[:, 0] > 0) | ~has_area

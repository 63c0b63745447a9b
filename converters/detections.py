"""Gives DetectionOutput a form that exports: ONNX's NonMaxSuppression, or an end before NMS.

Either way the decoded boxes and scores become outputs. Rounding reorders near ties, so the check
compares those first, and then the detections with what the layer makes of the export's own.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.core.names import claim_name
from torchcaffe.errors import ConversionError
from torchcaffe.kernels.modes import is_exporting
from torchcaffe.layers.forks.detection.ssd import DetectionOutput
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.runtime.net_module import program_of, set_program
from torchcaffe.runtime.program import Program

_WAY_OUT = "export the decoded boxes and scores instead, with nms=False or --no-nms"


class Decoder(nn.Module):
    """Gives boxes (N, priors, 4), or (N, priors, classes, 4), and scores (N, priors, classes)."""

    def __init__(self, layer: DetectionOutput) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        if not is_exporting():
            self.layer.reshape(*(tuple(bottom.shape) for bottom in bottoms))
        boxes, scores = self.layer.decode(*bottoms)
        return boxes.squeeze(2) if self.layer.share_location else boxes, scores


class Detector(Decoder):
    """Gives the layer's top, and then what a Decoder gives."""

    def __init__(self, layer: DetectionOutput, names: list[str]) -> None:
        super().__init__(layer)
        self.names = names  # of those last two, as outputs
        self.exported: list[Tensor] = []  # their values in the export's latest run

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        decoded = super().forward(*bottoms)
        if bottoms[0].is_meta:
            return bottoms[0].new_empty(1, 1, 1, 7), *decoded
        boxes, scores = decoded if is_exporting() else self.exported
        boxes = boxes.unsqueeze(2) if self.layer.share_location else boxes
        if is_exporting():
            return _select_in_onnx(self.layer, boxes, scores), *decoded
        return self.layer.select(boxes, scores), *decoded


def open_detections(model: CaffeModule, nms: bool, to_onnx: bool) -> list[str]:
    """Rewire a working copy. Return the names of its last outputs that only the check needs."""
    inner: list[str] = []
    taken = {*model.input_names, *model.output_names}
    program = program_of(model)
    steps, outputs, readers = list(program.steps), list(program.outputs), program.readers()
    numbers = itertools.count(program.value_count())
    for position, step in enumerate(steps):
        module = getattr(model, step.key)
        if not (isinstance(module, LayerModule) and isinstance(module.layer, DetectionOutput)):
            continue
        decoded, (top,) = (next(numbers), next(numbers)), step.tops
        place = outputs.index(top) if top in outputs else None
        stem = module.name if place is None else model.output_names[place]
        names = [claim_name(f"{stem}_{part}", taken) for part in ("boxes", "scores")]
        if nms:
            _refuse_inexact(module.site.label, module.layer, to_onnx)
            inner += names
            stand_in: Decoder = Detector(module.layer, names)
            span = slice(len(outputs), None)
            tops: tuple[int, ...] = (top, *decoded)
        elif place is None or any(readers[top]):
            raise ConversionError(
                f"{module.site.label}: other layers read its detections, so it needs NMS; choose "
                "its top as the output, with outputs= or --blob"
            )
        else:
            stand_in, span, tops = Decoder(module.layer), slice(place, place + 1), decoded
        model.output_names[span], outputs[span] = names, decoded
        steps[position] = replace(step, tops=tops)
        setattr(model, step.key, stand_in)
    set_program(model, Program(tuple(steps), program.inputs, tuple(outputs)))
    return inner


def replay(model: CaffeModule, results: dict[str, Any]) -> None:
    """Have the model's next run select among the boxes that the export gave."""
    for detector in (module for module in model.children() if isinstance(module, Detector)):
        detector.exported = [torch.as_tensor(results[name]) for name in detector.names]


def _refuse_inexact(label: str, layer: DetectionOutput, to_onnx: bool) -> None:
    if not to_onnx:
        raise ConversionError(
            f"{label}: a .pt2 has no operator for NMS; write .onnx, or {_WAY_OUT}"
        )
    if layer.eta < 1 and layer.nms_threshold > 0.5:
        raise ConversionError(f"{label}: ONNX's NMS has no eta; {_WAY_OUT}")
    if not layer.normalized_bbox:
        raise ConversionError(f"{label}: ONNX's NMS has no normalized_bbox: false; {_WAY_OUT}")


def _select_in_onnx(layer: DetectionOutput, boxes: Tensor, scores: Tensor) -> Tensor:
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

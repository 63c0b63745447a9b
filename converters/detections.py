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

from .onnx.nms import select_in_onnx
from .running import computes_as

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
            rows = select_in_onnx(self.layer, boxes, scores)
            return _clipped(rows) if self.layer.clip_results else rows, *decoded
        return self.layer.select(boxes, scores), *decoded


def _clipped(rows: Tensor) -> Tensor:
    """The rows that stand in for no detections keep their -1s."""
    heads, corners = rows[..., :3], rows[..., 3:]
    return torch.cat([heads, corners.where(heads[..., 1:2] < 0, corners.clamp(0, 1))], 3)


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
        if not computes_as(module.layer, DetectionOutput):
            raise ConversionError(
                f"{module.site.label}: an export would leave out its class's own forward; stop "
                "before it, with outputs= or --blob"
            )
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
    if layer.outline_values:
        raise ConversionError(f"{label}: its rows of outlines have no ONNX form; {_WAY_OUT}")
    if not layer.normalized_bbox:
        raise ConversionError(f"{label}: ONNX's NMS has no normalized_bbox: false; {_WAY_OUT}")

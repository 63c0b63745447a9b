"""Gives DetectionOutput a form that exports: ONNX's NonMaxSuppression, or an end before NMS.

Rounding reorders near ties. So the check compares the decoded boxes and scores first, and then the
detections with what the layer makes of the export's own.
"""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.core.names import claim_name
from torchcaffe.errors import ConversionError
from torchcaffe.layers.forks.detection.ssd import DetectionOutput
from torchcaffe.layers.plain import ssd as plain
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.module.stock import StockModule
from torchcaffe.runtime.net_module import program_of, set_program
from torchcaffe.runtime.program import Program

from .running import computes_as, copy_hooks

_WAY_OUT = "export the decoded boxes and scores instead, with nms=False or --no-nms"


class Decoder(nn.Module):
    """Gives boxes (N, priors, 4), or (N, priors, classes, 4), and scores (N, priors, classes)."""

    def __init__(self, form: plain.DetectionOutput) -> None:
        super().__init__()
        self.form = form

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.form.decode(*bottoms)
        return boxes.squeeze(2) if self.form.share_location else boxes, scores


class Detector(nn.Module):
    """Decodes its bottoms, but selects among the boxes of the export's latest run."""

    def __init__(self, form: plain.DetectionOutput, layer: DetectionOutput | None, name: str):
        super().__init__()
        self.form, self.layer = form, layer
        self.names = [f"the decoded {part} of {name}" for part in ("boxes", "scores")]
        self.decoded: dict[str, Tensor] = {}
        self.exported: list[Tensor] = []

    def forward(self, *bottoms: Tensor) -> Tensor:
        self.decoded = dict(zip(self.names, self.form.decode(*bottoms), strict=True))
        return (self.layer or self.form).select(*(self.exported or self.decoded.values()))


def open_detections(model: nn.Module, source: str, nms: bool, to_onnx: bool) -> None:
    """Rewires a working copy."""
    for path, net in list(model.named_modules()):
        if isinstance(net, CaffeModule):
            _open(net, path, nms, to_onnx)
        for key, form in net.named_children() if isinstance(net, StockModule) else ():
            if type(form) is plain.DetectionOutput:
                label = f"{source}: layer {key!r}"
                if not nms:
                    raise ConversionError(f"{label}: nms=False needs a model from torchcaffe.load")
                _refuse_inexact(label, form, to_onnx)
                setattr(net, key, copy_hooks(form, Detector(form, None, f"{path}.{key}")))


def _open(model: CaffeModule, path: str, nms: bool, to_onnx: bool) -> None:
    taken = {*model.input_names, *model.output_names}
    program = program_of(model)
    steps, outputs, readers = list(program.steps), list(program.outputs), program.readers()
    numbers = itertools.count(program.value_count())
    for position, step in enumerate(steps):
        module = step.unit or getattr(model, step.key)
        if not (isinstance(module, LayerModule) and isinstance(module.layer, DetectionOutput)):
            continue
        if not computes_as(module.layer, DetectionOutput):
            raise ConversionError(
                f"{module.site.label}: an export would leave out its class's own forward; stop "
                "before it, with outputs= or --blob"
            )
        form = DetectionOutput.as_torch(module.layer, module.site.bottom_shapes)
        assert isinstance(form, plain.DetectionOutput)
        if nms:
            _refuse_inexact(module.site.label, form, to_onnx)
            detector = Detector(form, module.layer, f"{path}.{step.key}".lstrip("."))
            setattr(model, step.key, copy_hooks(module, detector))
            continue
        if any(readers[step.tops[0]]):
            raise ConversionError(
                f"{module.site.label}: other layers read its detections, so it needs NMS; choose "
                "its top as the output, with outputs= or --blob"
            )
        place, decoded = outputs.index(step.tops[0]), (next(numbers), next(numbers))
        stem = model.output_names[place]
        names = [claim_name(f"{stem}_{part}", taken) for part in ("boxes", "scores")]
        model.output_names[place : place + 1], outputs[place : place + 1] = names, decoded
        steps[position] = replace(step, tops=decoded)
        setattr(model, step.key, Decoder(form))
        set_program(model, Program(tuple(steps), program.inputs, tuple(outputs)))


def replay(model: nn.Module, results: dict[str, Any]) -> list[Detector]:
    """Has the model's next run select among the boxes that the export gave."""
    detectors = [module for module in model.modules() if isinstance(module, Detector)]
    detectors = [each for each in detectors if each.names[0] in results]
    for detector in detectors:
        detector.exported = [torch.as_tensor(results[name]) for name in detector.names]
    return detectors


def _refuse_inexact(label: str, layer: plain.DetectionOutput, to_onnx: bool) -> None:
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

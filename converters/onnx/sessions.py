"""Runs an ONNX model in ONNX Runtime."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchcaffe.core.extras import require


class Session:
    def __init__(self, model: str | bytes) -> None:
        """From a path, or from a file's content."""
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors reach us as exceptions
        self._session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        feed = {entry.name: inputs[entry.name].numpy() for entry in self._session.get_inputs()}
        names = [entry.name for entry in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, feed), strict=True))

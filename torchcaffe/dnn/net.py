"""`cv2.dnn.Net`, for Caffe models."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ..errors import UsageError, did_you_mean, quoted, warn
from ..formats.blobs import Array
from ..shapes import count, show
from . import constants
from .layer import Layer
from .opencv import as_floats, mat_shape, raising_cv2_errors, tick_frequency
from .outline import Outline
from .running import Runner


class Net:
    """What `readNetFromCaffe` returns. Layers go by name, or by id from 1 on."""

    def __init__(self, outline: Outline | None = None) -> None:
        self._declared = outline.declared_shapes if outline else {}
        self._read_blobs = outline.read_blobs if outline else set()
        self._source = outline.source if outline else "the empty net"
        self._layers = outline.layers if outline else [Layer("_input", "")]
        self._ids = dict(outline.written_names) if outline else {}
        self._ids.update({layer.name: index for index, layer in enumerate(self._layers)})
        self._runner = Runner(outline) if outline else None
        self._inputs: dict[str, Array] = {}
        self._device = "cpu"
        for layer in self._layers:
            layer._on_change = partial(self._runner.forget, layer.name) if self._runner else None

    def __repr__(self) -> str:
        return f"<torchcaffe.dnn.Net of {self._source}>"

    def empty(self) -> bool:
        return len(self._layers) == 1

    @raising_cv2_errors()
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = ()) -> None:
        """Set an input, by default the first, to `(blob - mean) * scalefactor`.

        As in OpenCV, `mean` has a value for each channel, and a single one serves channel 0 only.
        """
        names = self._layers[0]._tops
        if (name or next(iter(names), "")) not in names:
            raise UsageError(f"{self._source} has no input {name!r}; it has {quoted(names)}")
        name = name or names[0]
        values = as_floats(blob, f"input {name!r}")
        if not values.size:
            raise UsageError(f"{self._source}: input {name!r} is empty")
        if values.ndim < 2:
            declared = self._declared.get(name, (0,))
            fits = len(declared) == 1 or count(declared) == values.size
            values = values.reshape((*declared[:-1], -1) if fits else mat_shape(values.shape))
        means = as_floats(() if mean is None else mean, "mean").ravel()
        if means.any():
            if len(means) > 4 or values.ndim < 2 or values.shape[1] > 4:
                raise UsageError(
                    f"{self._source}: a mean is for up to 4 channels, but has {len(means)} values "
                    f"for an input of shape {show(values.shape)}"
                )
            for channel, value in zip(range(values.shape[1]), means, strict=False):
                values[:, channel] -= value
        if scalefactor != 1:
            values *= np.float32(scalefactor)
        self._inputs[name] = values

    @raising_cv2_errors()
    def forward(
        self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Any = None
    ) -> Any:
        """The first top of the named layer, by default the last. For a list of names, a tuple."""
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self._run([self._tops(names or "")[0]])[0]
        return tuple(self._run([self._tops(name)[0] for name in list(names) or [""]]))

    @raising_cv2_errors()
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All tops of each named layer."""
        tops = [self._tops(name) for name in outBlobNames]
        results = iter(self._run([top for names in tops for top in names]))
        return tuple(tuple(next(results) for _ in names) for names in tops)

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is no such layer."""
        return self._ids.get(layer, -1)

    @raising_cv2_errors()
    def getLayer(self, layerId: int | str) -> Layer:
        if isinstance(layerId, str) and layerId in self._ids:
            return self._layers[self._ids[layerId]]
        if isinstance(layerId, Integral) and 0 <= int(layerId) < len(self._layers):
            return self._layers[int(layerId)]
        hint = did_you_mean(str(layerId), self._ids)
        for layer in self._layers[1:]:
            if layerId in layer._tops:
                hint = f" (it is a top of layer {layer.name!r})"
        raise UsageError(f"{self._source} has no layer {layerId!r}{hint}; getLayerNames lists them")

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers}))

    def getLayersCount(self, layerType: str) -> int:
        return sum((layer.type or "__NetInputLayer__") == layerType for layer in self._layers)

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the layers none of whose tops is read."""
        ids = [
            index
            for index, layer in enumerate(self._layers)
            if index and layer._tops and self._read_blobs.isdisjoint(layer._tops)
        ]
        return np.array(ids, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[index].name for index in self.getUnconnectedOutLayers())

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        return self._blobs_with(layer, numParam)[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: Any) -> None:
        blobs = self._blobs_with(layer, numParam)
        blobs[numParam] = blob
        self.getLayer(layer).blobs = blobs

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last forward's time, and each layer's, in ticks of `cv2.getTickFrequency()`."""
        seconds = self._runner.seconds if self._runner else {}
        times = np.array([seconds.get(name, 0.0) for name in self.getLayerNames()])
        ticks = np.ceil(times * tick_frequency())
        return int(ticks.sum()), ticks

    @raising_cv2_errors()
    def setPreferableBackend(self, backendId: int) -> None:
        """Any of OpenCV's is accepted. The target alone chooses the device."""
        if backendId not in constants.BACKENDS.values():
            raise UsageError(f"{backendId!r} is none of the DNN_BACKEND_* constants")

    @raising_cv2_errors()
    def setPreferableTarget(self, targetId: int) -> None:
        """The CUDA targets use the GPU, and the others the CPU. All compute in float32."""
        if targetId not in constants.TARGETS.values():
            raise UsageError(f"{targetId!r} is none of the DNN_TARGET_* constants")
        cuda = targetId in (constants.DNN_TARGET_CUDA, constants.DNN_TARGET_CUDA_FP16)
        if cuda and not torch.cuda.is_available():
            warn(f"{self._source}: PyTorch finds no CUDA device, so the net runs on the CPU")
            cuda, targetId = False, constants.DNN_TARGET_CPU
        self._device = "cuda" if cuda else "cpu"
        for layer in self._layers:
            layer.preferableTarget = targetId

    def enableFusion(self, fusion: bool) -> None:
        """Accepted, and without effect."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Accepted, and without effect."""

    def _tops(self, name: str) -> list[str]:
        if not isinstance(name, str):
            raise UsageError(f"forward takes layers' names, not {type(name).__name__}")
        layer = self.getLayer(name) if name else self._layers[-1]
        if not layer._tops:
            raise UsageError(f"{self._source}: layer {layer.name!r} has no result to return")
        return layer._tops

    def _run(self, blobs: Sequence[str]) -> list[Array]:
        return self._runner.run(self._inputs, blobs, self._device) if self._runner and blobs else []

    @raising_cv2_errors()
    def _blobs_with(self, layer: int | str, index: int) -> list[Array]:
        blobs = list(self.getLayer(layer).blobs)
        if not 0 <= index < len(blobs):
            raise UsageError(f"{self._source}: layer {layer!r} has only {len(blobs)} blob(s)")
        return blobs

"""`cv2.dnn.Net`, for Caffe models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.arrays import Array
from ..core.shapes import count, show
from ..errors import UsageError, quoted, warn
from . import constants
from .opencv import as_floats, mat_shape, raising_cv2_errors, refused, tick_frequency
from .outline import Outline
from .structure import Structure


class Net(Structure):
    """What `readNetFromCaffe` returns."""

    def __init__(self, outline: Outline | None = None) -> None:
        super().__init__(outline)
        self._inputs: dict[str, Array] = {}
        self._device = "cpu"

    def __repr__(self) -> str:
        return f"<torchcaffe.dnn.Net of {self._source}>"

    @raising_cv2_errors()
    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Rename the inputs, in order. As in OpenCV, their declared shapes are forgotten."""
        blobs = self._contents.inputs
        if len(inputBlobNames) and not (
            _are_names(inputBlobNames) and len(inputBlobNames) <= len(blobs)
        ):
            raise UsageError(f"{self._source}: give a list of new names for {quoted(blobs)}")
        self._contents.input_names, self._contents.declared = list(inputBlobNames), {}

    @raising_cv2_errors()
    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Declare a shape that the file leaves open. `setInput` still takes any."""
        blob = self._input_blob(inputName)
        if blob in self._contents.declared:
            raise UsageError(f"{self._source}: input {inputName!r} already has a declared shape")
        self._contents.declared[blob] = tuple(map(int, shape))

    @raising_cv2_errors()
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = ()) -> None:
        """Set an input, by default the first, to `(blob - mean) * scalefactor`.

        As in OpenCV, `mean` has a value for each channel, and a single one serves channel 0 only.
        """
        name = self._input_blob(name)
        values = as_floats(blob, f"input {name!r}")
        if not values.size:
            raise UsageError(f"{self._source}: input {name!r} is empty")
        if values.ndim < 2:
            declared = self._contents.declared.get(name, (0,))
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
    def forward(self, *args: Any, **named: Any) -> Any:
        """OpenCV's three forms. A name defaults to the last layer's; `outputBlobs` is not filled.

        `forward(outputName)` gives that layer's first top.
        `forward(outputBlobs, outputName)` gives a tuple of all its tops.
        `forward(outBlobNames, outputBlobs)` gives a tuple of each named layer's first top.
        """
        first = args[0] if args else named.get("outBlobNames", named.get("outputName"))
        if _are_names(first):
            names = _bind(args, named, "outBlobNames", "outputBlobs")["outBlobNames"]
            return tuple(self._run([self._tops(name)[0] for name in names]))
        is_name = first is None or isinstance(first, str)
        if is_name and len(args) + len(named) < 2 and "outputBlobs" not in named:
            return self._run(self._tops(_bind(args, named, "outputName")["outputName"])[:1])[0]
        given = _bind(args, named, "outputBlobs", "outputName")
        blobs = given["outputBlobs"]
        if not (blobs is None or (isinstance(blobs, list | tuple) and all(map(np.ndim, blobs)))):
            raise UsageError("forward takes a layer's name, or a list of names")
        return tuple(self._run(self._tops(given["outputName"])))

    @raising_cv2_errors()
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All tops of each named layer."""
        tops = [self._tops(name) for name in outBlobNames]
        results = iter(self._run([top for names in tops for top in names]))
        return tuple(tuple(next(results) for _ in names) for names in tops)

    def getParam(self, layer: int | str = "", numParam: int = 0, *, layerName: str = "") -> Array:
        """One of a layer's weights."""
        return self._blobs_with(layerName or layer, numParam)[numParam]

    def setParam(
        self, layer: int | str = "", numParam: int = 0, blob: Any = None, *, layerName: str = ""
    ) -> None:
        """Replace one of a layer's weights."""
        layer = layerName or layer
        blobs = self._blobs_with(layer, numParam)
        blobs[numParam] = blob
        self.getLayer(layer).blobs = blobs

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last forward's time, and each layer's, in ticks of `cv2.getTickFrequency()`."""
        seconds = self._runner.seconds() if self._runner else {}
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
        self._contents.target = targetId

    def enableFusion(self, fusion: bool) -> None:
        """Accepted, and without effect."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Accepted, and without effect."""

    def setHalideScheduler(self, scheduler: str) -> None:
        """Accepted, and without effect."""

    forwardAsync = refused("forwardAsync", "call forward in a thread")
    quantize = refused("quantize", "use `torchcaffe convert` for ONNX, and quantize that")
    getInputDetails = refused("getInputDetails", "the net is not quantized")
    getOutputDetails = refused("getOutputDetails", "the net is not quantized")

    def _input_blob(self, name: str) -> str:
        contents = self._contents
        index = contents.input_index(name) if name else 0
        if not 0 <= index < len(contents.inputs):
            names = quoted(contents.input_names)
            raise UsageError(f"{self._source} has no input {name!r}; it has {names}")
        return contents.inputs[index]

    def _tops(self, name: str | None) -> Sequence[str]:
        if not isinstance(name, str | None):
            raise UsageError(f"forward takes layers' names, not {type(name).__name__}")
        layer = self._entry(name) if name else self._layers[-1]
        if not layer.tops:
            raise UsageError(f"{self._source}: layer {layer.name!r} has no result to return")
        return layer.tops

    def _run(self, blobs: Sequence[str]) -> list[Array]:
        return self._runner.run(self._inputs, blobs, self._device) if self._runner and blobs else []

    @raising_cv2_errors()
    def _blobs_with(self, layer: int | str, index: int) -> list[Array]:
        blobs = list(self.getLayer(layer).blobs)
        if not 0 <= index < len(blobs):
            raise UsageError(f"{self._source}: layer {layer!r} has only {len(blobs)} blob(s)")
        return blobs


def _are_names(names: Any) -> bool:
    is_list = isinstance(names, list | tuple | np.ndarray) and len(names) > 0
    return is_list and all(isinstance(name, str) for name in names)


def _bind(args: Sequence[Any], named: dict[str, Any], *parameters: str) -> dict[str, Any]:
    if len(args) > len(parameters) or not set(named) <= set(parameters[len(args) :]):
        raise UsageError(f"this form of forward takes only {quoted(parameters)}")
    return dict.fromkeys(parameters) | dict(zip(parameters, args, strict=False)) | named

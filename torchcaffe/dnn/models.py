"""OpenCV's high-level `Model` classes, which prepare an image and interpret a net's outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from typing_extensions import Self

from ..core.arrays import Array
from ..core.shapes import show
from ..errors import UsageError
from .contents import Holder
from .net import Net
from .opencv import native, raising_cv2_errors
from .reading import caffe_sources, readNet

_IMAGE_INFO = "im_info"  # Faster R-CNN's second input
_IMAGE_SCALE = 1.6  # what OpenCV always puts in it


def is_for_caffe(*args: Any, **named: Any) -> bool:
    """Whether those arguments of a Model's constructor name a Caffe model."""
    first = args[0] if args else named.get("network")
    return isinstance(first, Net) or caffe_sources(*args, **named) is not None


class Model(Holder):
    """Made from a Net or from `readNet`'s two paths. For other formats this gives OpenCV's own."""

    def __new__(cls, *args: Any, **named: Any) -> Any:
        if is_for_caffe(*args, **named):
            return super().__new__(cls)
        ours = next(base for base in cls.__mro__ if base in MODELS)
        return native(ours.__name__)(*args, **named)

    def __init__(
        self,
        model: Any = "",
        config: Any = "",
        *,
        network: Net | None = None,
        allow_python: bool = False,
        fork_options: Iterable[str] = (),
    ) -> None:
        net = network or model
        if not isinstance(net, Net):
            net = readNet(model, config, allow_python=allow_python, fork_options=fork_options)
        self._net: Net = net
        self._outputs: Sequence[str] = net.getUnconnectedOutLayersNames()
        self._share_contents(net)
        contents = self._contents
        self._has_image_info = _IMAGE_INFO in contents.input_names
        shape = contents.declared.get(contents.inputs[0], ()) if contents.inputs else ()
        self.setInputParams(size=shape[:1:-1] if len(shape) == 4 else ())

    def setInputParams(
        self,
        scale: Any = 1.0,
        size: Sequence[int] = (),
        mean: Any = (0, 0, 0),
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """Set all five. As in OpenCV, those left out go back to their defaults."""
        self._scale, self._size, self._mean = scale, tuple(size), mean
        self._swap, self._crop = swapRB, crop

    def setInputSize(self, size: Any = None, height: int = 0, *, width: int = 0) -> Self:
        """The width and the height that pictures get."""
        self._size = (width or size, height) if height else tuple(size)
        return self

    def setInputMean(self, mean: Any) -> Self:
        """The mean to subtract."""
        self._mean = mean
        return self

    def setInputScale(self, scale: Any) -> Self:
        """The factor to apply after the mean."""
        self._scale = scale
        return self

    def setInputCrop(self, crop: bool) -> Self:
        """Keep a picture's proportions, and crop its centre."""
        self._crop = crop
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        """Swap the first channel and the third."""
        self._swap = swapRB
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        """The layers whose tops `predict` gives."""
        self._outputs = list(outNames)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        """As in Net."""
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        """As in Net."""
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        """Accepted, without effect."""
        return self

    @raising_cv2_errors()
    def predict(self, frame: Array, outs: Any = None) -> tuple[Array, ...]:
        """Prepare a picture as set, and give the outputs."""
        if not (self._size and all(self._size)):
            raise UsageError(
                f"{self._contents.source}: the input's size is open; call setInputSize"
            )
        scale = np.ravel(self._scale).tolist()
        settings = native("Image2BlobParams")()
        settings.scalefactor = scale if any(scale[1:]) else scale[:1] * 4
        settings.size, settings.mean, settings.swapRB = self._size, self._mean, self._swap
        settings.paddingmode = native("DNN_PMODE_CROP_CENTER" if self._crop else "DNN_PMODE_NULL")
        self._net.setInput(native("blobFromImageWithParams")(frame, settings))
        if self._has_image_info:
            self._net.setInput([[*self._size[::-1], _IMAGE_SCALE]], _IMAGE_INFO)
        return self._net.forward(self._outputs)

    @raising_cv2_errors()
    def _one_output(self, frame: Array) -> Array:
        outputs = self.predict(frame)
        if len(outputs) != 1:
            raise UsageError(f"{self._contents.source}: choose one output with setOutputNames")
        return outputs[0]


class ClassificationModel(Model):
    """A Model that gives the best class of a picture."""

    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        """Have `classify` apply a softmax to the scores."""
        self._softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        """Whether `classify` applies a softmax."""
        return self._softmax

    def classify(self, frame: Array) -> tuple[int, float]:
        """The best class and its score."""
        scores = self._one_output(frame).ravel()
        best = scores.max()
        return int(scores.argmax()), float(
            1 / np.exp(scores - best).sum() if self._softmax else best
        )


class DetectionModel(Model):
    """A Model that gives classes, scores and boxes."""

    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        """Let boxes of different classes suppress each other."""
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        """Whether boxes of different classes suppress each other."""
        return self._across_classes

    @raising_cv2_errors()
    def detect(
        self, frame: Array, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """Classes, scores and (left, top, width, height) in pixels.

        As in OpenCV, the NMS settings do nothing: the net's DetectionOutput has its own.
        """
        if self._contents.layers[-1].type != "DetectionOutput":
            raise UsageError(
                f"{self._contents.source}: detect needs a net that ends in DetectionOutput"
            )
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        if not len(rows):
            return (), (), ()
        size = np.array(self._size if self._has_image_info else frame.shape[1::-1], np.int32)
        # OpenCV takes a box for fractions if, as pixels, it would be at most 2 wide or high.
        corners = rows[:, 3:].reshape(-1, 2, 2)
        fractions = (np.diff(np.trunc(corners), axis=1) < 2).any(2, keepdims=True)
        pixels = np.where(fractions, corners * size.astype(np.float32), corners).astype(np.int32)
        start = pixels[:, 0].clip(0, size - 1)
        extent = (pixels[:, 1] - pixels[:, 0] + 1).clip(1, size - start)
        return rows[:, 1].astype(np.int32), rows[:, 2].copy(), np.hstack([start, extent])


class SegmentationModel(Model):
    """A Model that gives a class for each pixel."""

    def segment(self, frame: Array, mask: Any = None) -> Array:
        """The best class at each position of the first output."""
        return self.predict(frame)[0][0].argmax(0).astype(np.uint8)


class KeypointsModel(Model):
    """A Model that gives points."""

    @raising_cv2_errors()
    def estimate(self, frame: Array, thresh: float = 0.5) -> Array:
        """Each heat map's peak in the frame, or (-1, -1). The last map is the background's."""
        output = self._one_output(frame)
        if output.ndim == 3:
            return output[0, :, :2]
        if output.ndim != 4:
            shape = show(output.shape)
            raise UsageError(f"{self._contents.source}: {shape} is no shape of keypoints")
        maps = output[0, :-1].reshape(-1, output[0, 0].size)
        peaks = np.stack(np.unravel_index(maps.argmax(1), output.shape[2:])[::-1], 1)
        points = peaks * np.divide(frame.shape[1::-1], output.shape[:1:-1])
        return np.where(maps.max(1, keepdims=True) > thresh, points, -1).astype(np.float32)


MODELS = (Model, ClassificationModel, DetectionModel, SegmentationModel, KeypointsModel)

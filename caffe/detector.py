"""Detection by classifying windows of an image, as R-CNN does."""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from torchcaffe.core.arrays import Array
from torchcaffe.formats.files import FilePath

from . import io
from ._net import FileName
from ._preprocessing_net import PreprocessingNet

__all__ = ["Detector"]

Window = Sequence[float] | Array  # ymin, xmin, ymax, xmax

_SELECTIVE_SEARCH = "selective_search_ijcv_with_python"


class Detector(PreprocessingNet):
    """Warps windows to the net's input, and classifies them.

    With `context_pad`, a border of that many pixels of the input shows the window's surroundings.
    The other options are those of `io.Transformer`.
    """

    def __init__(
        self,
        model_file: FileName,
        pretrained_file: FileName | None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
        *,
        gpu: bool | None = None,
        fork_options: Iterable[str] = (),
    ) -> None:
        steps = mean, input_scale, raw_scale, channel_swap
        super().__init__(model_file, pretrained_file, *steps, gpu, fork_options)
        self.configure_crop(context_pad)

    def detect_windows(
        self, images_windows: Iterable[tuple[FilePath, Iterable[Window]]]
    ) -> list[dict[str, Any]]:
        """Take pairs of a file and its windows; give `filename`, `window` and `prediction` each."""
        detections: list[dict[str, Any]] = []
        crops = []
        for filename, windows in images_windows:
            image = io.load_image(filename)
            for window in windows:
                detections.append({"window": window, "prediction": None, "filename": filename})
                crops.append(self.crop(image, window))
        for detection, prediction in zip(detections, self._score(crops), strict=True):
            detection["prediction"] = prediction
        return detections

    def detect_selective_search(self, image_fnames: Iterable[FilePath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of R-CNN's Selective Search, which runs in MATLAB."""
        try:
            search = import_module(_SELECTIVE_SEARCH)
        except ImportError as error:
            raise type(error)(
                f"Selective Search needs the module {_SELECTIVE_SEARCH} and MATLAB ({error}); "
                "or give detect_windows proposals from elsewhere"
            ) from None
        paths = [os.path.abspath(name) for name in image_fnames]  # noqa: PTH100 (keeps links)
        proposals = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, proposals, strict=True))

    def crop(self, im: Array, window: Window) -> Array:
        """The window as it is, or with context: warped to `crop_dims`, on the mean."""
        top, left, bottom, right = window
        if not self.context_pad:
            return im[int(top) : int(bottom), int(left) : int(right)]
        side = self._input_shape[3]  # Caffe takes the input to be square
        rows = _with_context(float(top), float(bottom), im.shape[0], side, self.context_pad)
        columns = _with_context(float(left), float(right), im.shape[1], side, self.context_pad)
        canvas = np.ones(self.crop_dims, np.float32) * self.crop_mean
        canvas[rows.target, columns.target] = io.resize_image(
            im[rows.source, columns.source], (rows.length, columns.length)
        )
        return canvas

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the context. Where it leaves the image it is `crop_mean`, which preprocesses to 0."""
        name, transformer = self.inputs[0], self.transformer
        if context_pad and 2 * context_pad >= self._input_shape[3]:
            raise ValueError(
                f"context_pad {context_pad} leaves nothing of an input {self._input_shape[3]} wide"
            )
        image_axes = np.argsort(transformer.transpose[name])
        self.context_pad = context_pad
        self.crop_dims = np.take(self._input_shape[1:], image_axes)
        mean = transformer.mean.get(name)
        if mean is None:
            self.crop_mean = np.zeros(self.crop_dims, np.float32)
            return
        mean = np.array(mean, ndmin=3)
        if name in transformer.channel_swap and len(mean) > 1:
            mean = mean[np.argsort(transformer.channel_swap[name])]
        self.crop_mean = mean.transpose(image_axes) / transformer.raw_scale.get(name, 1)


class _Span(NamedTuple):
    """Along one axis: a part of the image, and where it lands in the net's input."""

    source: slice
    offset: int
    length: int

    @property
    def target(self) -> slice:
        return slice(self.offset, self.offset + self.length)


def _with_context(first: float, last: float, extent: int, side: int, pad: int) -> _Span:
    """Widen first..last about its centre, so that it fills `side` less `pad` at either end.

    Caffe measures these spans with their last pixel, but cuts them without it.
    """
    radius = (last - first + 1) / 2
    centre, reach = first + radius, side / (side - 2 * pad) * radius
    low, high = round(centre - reach), round(centre + reach)
    zoom = side / (high - low + 1)
    start, stop = (min(max(edge, 0), extent) for edge in (low, high))
    offset = round(max(-low, 0) * zoom)
    return _Span(slice(start, stop), offset, min(round((stop - start + 1) * zoom), side - offset))

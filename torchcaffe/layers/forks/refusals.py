"""Fork layer types that we know of and do not run, each with the way out."""

_DEPLOY = "run the model's deploy prototxt, which lacks this layer"
_DETECTOR = f"detectors can be run, but not trained or scored; {_DEPLOY}"
_TRAINING = f"it is for training only; {_DEPLOY}"

REFUSALS = {
    "AnnotatedData": _DETECTOR,
    "DenseImageData": _TRAINING,
    "DetectionEvaluate": _DETECTOR,
    "ImageSegData": _TRAINING,
    "MarginInnerProduct": _TRAINING,
    "MultiBoxLoss": _DETECTOR,
    "RegionLoss": _DETECTOR,
    "Yolov3": _DETECTOR,
}

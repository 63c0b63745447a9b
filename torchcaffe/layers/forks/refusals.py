"""Fork layer types that we know of and do not run, each with the way out."""

_DEPLOY = "run the model's deploy prototxt, which lacks this layer"
_YOLO = f"YOLO detectors can be run, but not trained; {_DEPLOY}"
_TRAINING = f"it is for training only; {_DEPLOY}"

REFUSALS = {
    "CustomData": "FlowNet's databases are not read; give its tops as input_shapes, and feed them",
    "DenseImageData": _TRAINING,
    "MarginInnerProduct": _TRAINING,
    "RegionLoss": _YOLO,
    "Yolov3": _YOLO,
}

"""Fork layer types that we know of and do not run, each with the way out."""

_DEPLOY = "run the model's deploy prototxt, which lacks this layer"
_YOLO = f"YOLO detectors can be run, but not trained; {_DEPLOY}"
_TRAINING = f"it is for training only; {_DEPLOY}"
_OPENPOSE = "OpenPose's databases and its drawing of maps are not here"

REFUSALS = {
    "CustomData": "FlowNet's databases are not read",
    "DenseCRF": "remove it to get the net's own scores, and run a dense CRF on those",
    "DenseImageData": _TRAINING,
    "CPMData": _OPENPOSE,
    "OPData": _OPENPOSE,
    "RegionLoss": _YOLO,
    "Yolov3": _YOLO,
}

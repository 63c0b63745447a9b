"""Uses of `cv2.dnn` that run on OpenCV 4 and on torchcaffe.dnn alike. No torchcaffe is imported."""

import pickle
import sys
from pathlib import Path

import numpy as np


def read(dnn, source):
    """`source` is a prototxt's text, or a pair of paths."""
    if isinstance(source, str):
        return dnn.readNetFromCaffe(np.frombuffer(source.encode(), np.uint8))
    return dnn.readNetFromCaffe(*map(str, source))


def forward(dnn, source, given, *names):
    net = read(dnn, source)
    for name, values in given.items():
        net.setInput(values, name)
    return net.forward(*names)


def describe(dnn, source):
    net = read(dnn, source)
    names = net.getLayerNames()
    return {
        "names": names,
        "ids": [net.getLayerId(name) for name in (*names, "_input", "absent")],
        "layers": [(net.getLayer(i).name, net.getLayer(i).type) for i in range(len(names) + 1)],
        "ends": (net.getUnconnectedOutLayers(), net.getUnconnectedOutLayersNames()),
        "types": (net.getLayerTypes(), net.getLayersCount("ReLU"), net.empty()),
        "blobs": [net.getLayer(name).blobs for name in names],
    }


def sizes(dnn, source, shapes):
    net = read(dnn, source)
    ids = range(len(net.getLayerNames()) + 1)
    return {
        "shapes": net.getLayersShapes(shapes),
        "flops": [net.getFLOPS(shapes), *(net.getFLOPS(i, shapes) for i in ids)],
        "memory": [net.getMemoryConsumption(i, shapes) for i in ids],
    }


def sizes_and_result(dnn, source, given):
    return sizes(dnn, source, [x.shape for x in given.values()]), forward(dnn, source, given)


def call_forms(dnn, source, x):
    """Overloads and keywords, on the net with the layers "a", "halves" and "sum"."""
    net = read(dnn, source)
    net.enableFusion(False)
    net.setHalideScheduler("")
    net.setInput(blob=x)
    net.setParam(layerName="a", numParam=1, blob=net.getParam(layer=1, numParam=1) + 1)
    results = [
        net.getLayer(layerName="sum").name,
        net.getLayer(layerId=2).name,
        net.getParam(layerName="a"),
        net.getFLOPS(x.shape),
        net.getFLOPS(netInputShape=x.shape),
        net.getFLOPS(layerId=1, netInputShapes=[x.shape]),
        net.getMemoryConsumption(x.shape),
        net.getMemoryConsumption(1, netInputShape=x.shape),
        net.getLayersShapes(netInputShape=x.shape),
        net.forward(None),
        net.forward(outputName="halves"),
        net.forward(None, "halves"),
        net.forward([], "halves"),
        net.forward([x], outputName="halves"),
        net.forward(outputBlobs=None),
        net.forward(("halves", "sum"), None),
        net.forward(outBlobNames=["sum"], outputBlobs=None),
        [net.getLayer(i).outputNameToIndex(name) for i in (0, 1) for name in ("x", "other")],
    ]
    net.setInputsNames(["other"])
    net.setInputShape("other", x.shape)
    net.setInput(-x, "other")
    results += [net.getLayer(0).outputNameToIndex(name) for name in ("x", "other")]
    results += [net.registerOutput("second", net.getLayerId("halves"), 1), net.getLayerNames()]
    return [*results, net.getUnconnectedOutLayersNames(), net.forward("second"), net.forward()]


def ids(dnn, source):
    net = read(dnn, source)
    return net.getLayerNames(), net.getUnconnectedOutLayers()


def every_layer(dnn, source, x):
    """Each layer's result: asked for alone, then all at once, then the default."""
    net = read(dnn, source)
    net.enableFusion(False)  # with which OpenCV gives a BatchNorm the result of the Scale after it
    net.setInput(x)
    names = net.getLayerNames()
    requests = [*[(name,) for name in names], (list(names),), ([],), ("",), ()]
    return [net.forward(*request) for request in requests]


def several_sizes(dnn, source, pictures):
    """OpenCV's PriorBox keeps the step of its first size, so that judge reads the net anew."""
    net, results = read(dnn, source), []
    for picture in pictures:
        net = read(dnn, source) if dnn.__name__ == "cv2.dnn" else net
        net.setInput(picture)
        results.append(net.forward())
    return results


def scaled(dnn, source, x, options):
    net = read(dnn, source)
    x = x.copy()
    net.setInput(x, **options)
    x += 1
    first = net.forward()
    net.setInput(x)
    return first, net.forward()


def from_buffers(dnn, prototxt, weights, x):
    text, binary = (np.fromfile(path, np.uint8) for path in (prototxt, weights))
    nets = [
        dnn.readNetFromCaffe(text, binary),
        dnn.readNetFromCaffe(bufferProto=text, bufferModel=binary),
        dnn.readNetFromCaffe(prototxt=str(prototxt), caffeModel=str(weights)),
        dnn.readNet("caffe", binary, text),
        dnn.readNet(str(prototxt), str(weights)),
        dnn.readNet(str(weights), str(prototxt)),
        dnn.readNet(model=str(weights), config=str(prototxt), framework="Caffe"),
    ]
    for net in nets:
        net.setInput(x)
    return [net.forward() for net in nets]


def colorize(dnn, source, x, centres):
    net = read(dnn, source)
    net.getLayer(net.getLayerId("ab")).blobs = [centres.T.reshape(2, -1, 1, 1).astype("float32")]
    net.getLayer(net.getLayerId("rh")).blobs = [np.full([1, len(centres)], 2.606, "float32")]
    net.setInput(x)
    return net.forward(), net.forward("ab"), net.getParam("rh", 0)


class CentreCrop:
    def __init__(self, params, blobs):
        self.window = None

    def getMemoryShapes(self, inputs):
        shape, target = inputs
        starts = [(shape[axis] - target[axis]) // 2 for axis in (2, 3)]
        self.window = (..., *(slice(s, s + n) for s, n in zip(starts, target[2:], strict=True)))
        return [[*shape[:2], *target[2:]]]

    def forward(self, inputs):
        return [inputs[0][self.window]]


def find_edges(dnn, source, pictures):
    """As HED's scripts do, this registers its Crop only after reading the net."""
    net, results = read(dnn, source), []
    dnn.registerLayer("Crop", CentreCrop)
    try:
        for picture, name in zip(pictures, ["", "crop", "", "crop_1"], strict=True):
            net.setInput(picture)
            results.append(net.forward(name))
    finally:
        dnn.unregisterLayer("Crop")
    return results


def custom_type(dnn, source, x, keys):
    seen = []

    class Gain:
        def __init__(self, params, blobs):
            seen.extend([[params[key] for key in keys], blobs])
            self.gain = float(params["gain"]) * blobs[0].sum()

        def getMemoryShapes(self, inputs):
            return [inputs[0], [1, 1]]

        def forward(self, inputs):
            return [inputs[0] * self.gain, inputs[0].sum().reshape(1, 1)]

    dnn.registerLayer("Gain", Gain)
    try:
        net = read(dnn, source)
        net.setInput(x)
        return net.forwardAndRetrieve(["gain"]), seen
    finally:
        dnn.unregisterLayer("Gain")


def use_model(dnn, kind, source, frame, settings, method, *arguments):
    model = getattr(dnn, kind)(*map(str, source))
    for name, values in settings.items():
        getattr(model, name)(*values)
    return getattr(model, method)(frame, *arguments)


def nms_across_classes(dnn, source, frame):
    model = dnn.DetectionModel(*map(str, source))
    before = model.getNmsAcrossClasses()
    model.setInputScale(1 / 128).setInputMean((128, 128, 128))
    model.setNmsAcrossClasses(True)
    return before, model.getNmsAcrossClasses(), model.detect(frame, 0.4, nmsThreshold=0.1)


if __name__ == "__main__":
    import cv2

    assert cv2.__version__.startswith("4.")
    cv2.dnn.registerLayer, cv2.dnn.unregisterLayer = cv2.dnn_registerLayer, cv2.dnn_unregisterLayer
    file = Path(sys.argv[1])
    calls = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps([globals()[name](cv2.dnn, *rest) for name, *rest in calls]))

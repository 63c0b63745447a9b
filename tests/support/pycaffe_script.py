"""A pycaffe script that prints what it sees. It runs under real Caffe and under ours."""

import json
import sys

import numpy as np

import caffe

prototxt, weights, saved = sys.argv[1:]


def error_of(call):
    try:
        call()
    except Exception as error:
        kinds = (AttributeError, RuntimeError, TypeError, ValueError, Exception)
        return next(kind.__name__ for kind in kinds if isinstance(error, kind))


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


caffe.set_mode_cpu()
net = caffe.Net(prototxt, weights, caffe.TEST)
other = caffe.Net(prototxt, caffe.TRAIN, level=1, stages=["s"], weights=weights)
x = net.blobs["x"]
facts = {
    "phases": [int(caffe.TRAIN), int(caffe.TEST)],
    "blobs": [[name, list(blob.shape), blob.count] for name, blob in net.blobs.items()],
    "params": [[name, [list(b.data.shape) for b in blobs]] for name, blobs in net.params.items()],
    "ends": [net.inputs, net.outputs],
    "layers": [[layer.type, len(layer.blobs)] for layer in net.layers],
    "names": [list(net._layer_names), list(other.layer_dict), list(net._blob_names)],
    "wires": [list(net.top_names.items()), list(net.bottom_names.items())],
    "weights": list(net.blob_loss_weights.items()),
    "legacy": [x.num, x.channels, x.height, x.width, str(x.data.dtype), x.data.flags.c_contiguous],
    "errors": [
        error_of(lambda: caffe.Net("absent", caffe.TEST)),
        error_of(lambda: caffe.Net(prototxt, "absent", caffe.TEST)),
        error_of(lambda: setattr(x, "data", 0)),
        error_of(lambda: x.reshape((1, 2))),
        error_of(lambda: net.forward(z=np.zeros((2, 3)))),
        error_of(lambda: net.forward(x=np.zeros((5, 3)))),
        error_of(lambda: net.forward(start="absent")),
        error_of(lambda: net.backward(y=np.zeros((2, 2)))),
    ],
}

numbers = {}
out = net.forward(x=np.array([[1.0], [2.0]]), blobs=["h"])  # broadcast
numbers["forward"] = listed(out)
x.data.ravel()[1] = -3
net.params["h"][1].data[...] += 1
numbers["loss"] = {"value": net._forward(0, len(net.layers) - 1)}
numbers["live"] = listed(out)
numbers["backward"] = listed(net.backward(diffs=["h"]))
numbers["part"] = listed(net.forward(start="h", end="relu"))
net.blobs["y"].diff[...] = 1
numbers["part back"] = listed(net.backward(start="y", end="y"))
numbers["param diffs"] = {name: blobs[0].diff.tolist() for name, blobs in net.params.items()}
x.reshape(1, 3)
net.reshape()
numbers["smaller"] = listed(net.forward())
net.save(saved)
other.copy_from(saved)
numbers["copied"] = {"bias": other.layer_dict["h"].blobs[1].data.tolist()}
print(json.dumps({"facts": facts, "numbers": numbers}))

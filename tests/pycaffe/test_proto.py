import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from caffe.proto import caffe_pb2


def test_every_message_pickles_and_copies():
    for name in caffe_pb2.DESCRIPTOR.message_types_by_name:
        kind = getattr(caffe_pb2, name)
        assert pickle.loads(pickle.dumps(kind)) is kind
    net = caffe_pb2.NetParameter()
    net.layer.add(name="a").convolution_param.weight_filler.std = 0.5
    for message in (net, net.layer[0], net.layer[0].convolution_param.weight_filler):
        assert pickle.loads(pickle.dumps(message)) == message == copy.deepcopy(message)


def test_repeated_fields_take_numpy_values():
    blob = caffe_pb2.BlobProto()
    for values in (np.float32([1, 2]), np.float64([[3], [4]]).flat, [np.float32(5)]):
        blob.data.extend(values)
    blob.shape.dim.extend(np.array([5, 1]))
    assert (list(blob.data), list(blob.shape.dim)) == ([1, 2, 3, 4, 5], [5, 1])


@pytest.mark.slow
def test_a_new_process_needs_no_extra_and_may_have_another_caffe_pb2():
    script = """
import pickle, sys
sys.modules.update(dict.fromkeys(["skimage", "scipy", "PIL", "pydot"]))
from google.protobuf import descriptor_pb2, descriptor_pool
other = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
other.message_type.add(name="Datum")
descriptor_pool.Default().AddSerializedFile(other.SerializeToString())

datum = pickle.load(sys.stdin.buffer)
import caffe, numpy
assert isinstance(datum, caffe.proto.caffe_pb2.Datum) and datum.label == 3
import caffe.coord_map, caffe.draw
transformer = caffe.io.Transformer({"x": [1, 3, 2, 2]})
transformer.preprocess("x", numpy.ones((2, 2, 3)))
for call in (
    lambda: transformer.preprocess("x", numpy.ones((4, 4, 3))),
    lambda: caffe.io.load_image("a.png"),
    lambda: caffe.draw.draw_net(caffe.proto.caffe_pb2.NetParameter(), "LR"),
):
    try:
        call()
    except Exception as error:
        print(error)
"""
    message = pickle.dumps(caffe_pb2.Datum(label=3))
    printed = subprocess.check_output([sys.executable, "-c", script], input=message)
    assert printed.count(b"[pycaffe] extra") == 3

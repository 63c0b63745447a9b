"""Uses of pycaffe, by topic. Real Caffe runs this as a script; the tests import it, and run ours.

Each topic takes the folder that tests/pycaffe/test_against_caffe.py fills, and yields pairs of a
label and what it saw.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
from google.protobuf import json_format, text_format

import caffe
from caffe import coord_map, net_spec
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2

REAL_CAFFE = __name__ == "__main__"
TOPICS = {}
if REAL_CAFFE:  # this argument is master's only change to resizing
    caffe.io.resize = partial(caffe.io.resize, mode="constant")


def topic(function):
    TOPICS[function.__name__] = lambda folder: dict(function(Path(folder)))
    return function


def random(*shape):
    return np.random.RandomState(sum(shape)).rand(*shape).astype(np.float32)


def error_of(call, *arguments, **options):
    """The nearest built-in type of what the call raises."""
    try:
        call(*arguments, **options)
    except Exception as error:
        kinds = (AssertionError, KeyError, AttributeError, IndexError, RuntimeError, TypeError)
        kinds += (ValueError, OSError, Exception)
        return next(kind.__name__ for kind in kinds if isinstance(error, kind))
    raise AssertionError("nothing was raised")


def schema():
    """Every field and enum value, by full name."""
    messages = caffe_pb2.DESCRIPTOR.message_types_by_name
    found = {name: getattr(caffe_pb2, name) for name in ("TRAIN", "TEST")}
    found["Phase"] = caffe_pb2.Phase.items()
    for name, descriptor in messages.items():
        message = getattr(caffe_pb2, name)()
        for field in descriptor.fields:
            value = getattr(message, field.name)
            default = "repeated" if hasattr(value, "extend") else str(value)
            if field.type == field.TYPE_FLOAT and default != "repeated":
                default = str(np.float32(value))
            found[field.full_name] = (field.number, field.type, default)
        for value in descriptor.enum_values_by_name:
            found[name + "." + value] = getattr(type(message), value)
    return found


@topic
def messages(folder):
    io = caffe.io
    net = text_format.Parse((folder / "images.prototxt").read_text(), caffe_pb2.NetParameter())
    yield "text", net.SerializeToString()
    yield "json", json_format.Parse(json_format.MessageToJson(net), type(net)()).SerializeToString()
    for shape in [(), (0, 2), (5,), (2, 3, 4, 5)]:
        values = np.array(np.random.RandomState(0).normal(size=shape))
        blob = io.array_to_blobproto(values, diff=np.array(-values))
        yield f"blob {shape}", blob.SerializeToString()
        yield f"data {shape}", io.blobproto_to_array(blob)
        yield f"diff {shape}", io.blobproto_to_array(blob, return_diff=True)
    legacy = io.caffe_pb2.BlobProto(num=1, channels=2, height=3, width=1)
    legacy.shape.dim.append(6)
    legacy.data.extend(random(6).tolist())
    yield "legacy", io.blobproto_to_array(legacy)
    yield "no diff", error_of(io.blobproto_to_array, legacy, True)
    vector = io.arraylist_to_blobprotovector_str([random(2, 3).T, np.arange(4)])
    yield "vector", [vector, *io.blobprotovector_str_to_arraylist(vector)]
    for dtype, label in [("uint8", 0), ("int32", None), ("float32", np.int64(7))]:
        datum = io.array_to_datum((random(4, 3, 2) * 255).astype(dtype).T, label)
        values = io.datum_to_array(datum)
        yield dtype, [datum.SerializeToString(), values, values.flags.writeable]
    yield "flat datum", error_of(io.array_to_datum, random(2, 2))
    yield "encoded", error_of(io.datum_to_array, caffe_pb2.Datum(data=b"png", encoded=True))


@topic
def images(folder):
    for path in sorted(folder.glob("image-*")):
        yield path.name, [caffe.io.load_image(str(path), color) for color in (True, False)]
    with (folder / "image-RGB.png").open("rb") as file:
        yield "open file", caffe.io.load_image(file)
    yield "missing", error_of(caffe.io.load_image, str(folder / "absent.png"))
    for channels in (1, 2, 3, 4):
        image = random(13, 17, channels) * 9 - 4
        for size in [(13, 17), (5, 7), (29, 21), (7, 31), (1, 1)]:
            # For 1 or 3 channels, the other orders vary with scikit-image's version.
            orders = [1] if channels in (1, 3) else range(6)
            resized = [caffe.io.resize_image(image, size, order) for order in orders]
            yield f"resize {channels} {size}", resized
    yield "bytes", caffe.io.resize_image((random(6, 7, 3) * 255).astype(np.uint8), [9, 4])
    yield "constant", caffe.io.resize_image(np.full((4, 4, 3), 7.0), np.array([6, 3]))
    yield "no channel axis", error_of(caffe.io.resize_image, random(6, 7), (3, 3))
    for size in [(4, 4), (3, 5), (7, 8)]:
        yield f"oversample {size}", caffe.io.oversample(list(random(2, 7, 8, 3)), size)
    yield "large crop", error_of(caffe.io.oversample, [random(4, 4, 3)], (6, 6))


@topic
def transformer(folder):
    settings = [
        ("transpose", (2, 0, 1)),
        ("raw_scale", 255),
        ("mean", np.array([104.0, 117, 123])),
        ("input_scale", 0.017),
        ("mean", random(4, 5, 3).transpose(2, 0, 1)),
        ("channel_swap", [1, 2, 0]),
    ]
    # Caffe 1.0 takes a mean image only if the shape is a tuple.
    for shape, steps in [((2, 3, 4, 5), settings), ([2, 3, 4, 5], settings[:4])]:
        subject = caffe.io.Transformer({"x": shape})
        for step, (name, value) in enumerate(steps):
            getattr(subject, "set_" + name)("x", value)
            for image in (random(4, 5, 3), random(4, 5, 3).astype(float), random(9, 7, 3)):
                result = subject.preprocess("x", image)
                back = subject.deprocess("x", result[np.newaxis])
                yield f"{shape} {step} {image.shape} {image.dtype}", [result, back, image]
    grey = caffe.io.Transformer({"x": (1, 1, 4, 5)})
    grey.set_mean("x", random(4, 5))
    yield "grey back", grey.deprocess("x", random(1, 1, 4, 5))
    grey.set_transpose("x", (2, 0, 1))
    yield "grey", [grey.preprocess("x", random(4, 5, 1)), grey.mean["x"]]
    yield "unknown input", error_of(subject.set_raw_scale, "y", 1)
    yield "short transpose", error_of(subject.set_transpose, "x", (1, 0))
    yield "short swap", error_of(subject.set_channel_swap, "x", (1, 0))
    for shape in [(2,), (1, 3, 4, 5), (4, 5, 3)]:
        yield f"mean {shape}", error_of(subject.set_mean, "x", random(*shape))


def image_net(kind, folder, **options):
    files = [str(folder / name) for name in ("images.prototxt", "images.caffemodel")]
    options = {"raw_scale": 255, "channel_swap": (1, 2, 0), "input_scale": 0.01, **options}
    return kind(*files, **options)


@topic
def classifier(folder):
    pictures = [random(20, 15, 3), random(8, 8, 3), random(5, 6, 3)]
    for size in (None, (11, 13)):
        net = image_net(caffe.Classifier, folder, image_dims=size, mean=np.array([90, 110, 130]))
        yield f"dims {size}", [net.crop_dims, list(net.image_dims), net.transformer.inputs]
        yield f"centre {size}", net.predict(pictures, oversample=False)
    if not REAL_CAFFE:
        yield "ten crops", net.predict(pictures)
        return
    # Caffe 1.0's `predict` cannot average on Python 3, so its steps are taken here.
    crops = caffe.io.oversample([caffe.io.resize_image(p, size) for p in pictures], net.crop_dims)
    items = np.array([net.transformer.preprocess("x", crop) for crop in crops])
    yield "ten crops", net.forward_all(x=items)["prob"].reshape(3, 10, -1).mean(1)


class FloatIndexed(np.ndarray):
    """Caffe cuts context with slices of floats, which NumPy allowed at the time."""

    def __getitem__(self, spans):
        return np.asarray(self)[tuple(slice(int(span.start), int(span.stop)) for span in spans)]


@topic
def detector(folder):
    windows = np.array([[2, 3, 9, 10], [0, 0, 5, 14], [6, 8, 12, 15], [0, 0, 12, 15]])
    files = [str(folder / name) for name in ("image-RGB.png", "image-L.png")]
    net = image_net(caffe.Detector, folder, mean=np.array([90.0, 110, 130]))
    found = net.detect_windows([(files[0], windows), (files[1], windows[:1])])
    yield "detections", [found, net.crop_dims]
    image = random(12, 15, 3).view(FloatIndexed)
    for label, mean in [("none", None), ("values", random(3) * 99), ("image", random(3, 8, 8))]:
        net = image_net(caffe.Detector, folder, mean=mean, context_pad=1)
        for pad in (1, 2):
            net.configure_crop(pad)
            yield f"{label} {pad}", [net.crop_mean, *(net.crop(image, box) for box in windows)]


@topic
def netspec(folder):
    n = caffe.NetSpec()
    n.data, n["a/label"] = L.Data(
        ntop=2,
        source="db",
        backend=P.Data.LMDB,
        include={"phase": caffe.TRAIN},
        transform_param={"scale": 1 / 255, "mean_value": [1, 2.5], "mirror": 1},
    )
    rates = [{"lr_mult": 1}, {}, {"lr_mult": 2, "name": "b"}]
    hidden = L.Convolution(n.data, kernel_size=np.int64(3), pad=[1, 2], group=True, param=rates)
    left = L.ReLU(L.ReLU(hidden, in_place=True), negative_slope=0.1, engine=P.ReLU.CAFFE)
    first, second = L.Slice(hidden, ntop=2, slice_point=1, name="cut")
    right = L.Deconvolution(second, convolution_param={"num_output": 2, "weight_filler": {}})
    n.sum = L.Eltwise(right, left, first, operation=P.Eltwise.SUM, coeff=[1, -1, 2])
    n.alias = n.sum
    n.norm = L.BatchNorm(n.sum, in_place=True, use_global_stats=False)
    n.mine = L.Python(n.norm, module="m", layer="L", param_str="{}", loss_weight=1)
    n.quiet = L.Silence(n["a/label"], ntop=0)
    n.renamed = L.Permute(n.mine, top="more")
    yield "named", [n.to_proto().SerializeToString(), list(n.tops)]
    yield "unnamed", caffe.to_proto(n.mine, left, n.data).SerializeToString()
    yield "one top", right.to_proto().SerializeToString()
    yield "text", str(L.Pooling(L.Input(shape={"dim": [1, 2]}), pool=P.Pooling.AVE).to_proto())
    yield "function", [first.fn.params, first.fn.ntop, second.n, first.fn.type_name]
    blocks = net_spec.param_name_dict()
    yield "blocks", [blocks[key] for key in ("InnerProduct", "HDF5Data", "PReLU", "Transformation")]
    yield "no top", error_of(lambda: n.absent)
    yield "no enum", error_of(lambda: P.Absent.CORNER)
    yield "not a top", error_of(L.ReLU, "data")
    mistakes = [
        L.Absent(n.data, order=[0, 2, 3, 1]),
        L.Absent(n.data, absent_param={"min_size": 30}),
        L.Convolution(n.data, weight_filler={"typo": 1}),
        L.Convolution(n.data, num_output="1"),
        L.Convolution(n.data, num_output=-1),
        L.Convolution(n.data, num_output=[1]),
        L.Convolution(n.data, num_output={"a": 1}),
        L.Convolution(n.data, kernel_size=(3, 3)),
    ]
    yield "mistakes", [error_of(top.to_proto) for top in mistakes]
    n.pair = L.Slice(n.data, ntop=2)
    yield "tuple", error_of(n.to_proto)


@topic
def coordinates(folder):
    def upsample(bottom, stride, **more):
        return L.Deconvolution(bottom, convolution_param=dict(stride=stride, **more))

    data = L.Input()
    conv = L.ReLU(L.Convolution(data, kernel_size=[3, 5], pad=[20, 30], dilation=2))
    fine = L.Pooling(conv, kernel_size=2, stride=2)
    coarse = L.Pooling(L.Convolution(fine, kernel_size=7), kernel_size=2, stride=2)
    doubled = upsample(coarse, 2, kernel_size=4)
    skip = coord_map.crop(fine, doubled)
    full = upsample(L.Eltwise(doubled, skip), 2, kernel_size=4, pad=1)
    yield "net", coord_map.crop(full, data).to_proto().SerializeToString()
    tops = [conv, fine, coarse, doubled, skip, full]
    yield "layers", [coord_map.coord_map(top.fn) for top in tops]
    yield "maps", [coord_map.coord_map_from_to(a, b) for a in tops for b in tops]
    yield "params", [coord_map.conv_params(doubled.fn), coord_map.crop_params(skip.fn)]
    refused = [
        coarse,
        L.Convolution(data, kernel_size=3),
        L.Convolution(data, kernel_size=2, pad=3),
        L.Convolution(data, kernel_size=3, pad_h=1, pad_w=1),
        L.Pooling(data, global_pooling=True),
        L.InnerProduct(data),
        L.Convolution(conv, kernel_size=1, axis=2),
    ]
    yield "refused", [error_of(coord_map.crop, top, data) for top in refused]


def batch_net(folder):
    return caffe.Net(str(folder / "batches.prototxt"), str(folder / "batches.h5"), caffe.TEST)


@topic
def batches(folder):
    net = batch_net(folder)
    for count in (0, 1, 4, 5):
        x, z, seed = random(count, 3), random(count, 4), random(count, 2)
        yield f"batches {count}", list(net._batch({"x": x}))
        yield f"forward {count}", net.forward_all(blobs=["h"], x=x, z=z)
        yield f"both {count}", net.forward_backward_all(blobs=["h"], x=x, z=z, y=seed)
        yield f"no seed {count}", net.forward_backward_all(["h", "sum"], ["h"], x=x, z=z)
        yield f"no input {count}", net.forward_backward_all(["h"], y=seed)
    yield "one input", error_of(net.forward_all, x=x)
    scalar = caffe.Net(str(folder / "scalar.prototxt"), caffe.TEST)
    yield "scalar", error_of(scalar.forward_all, x=x)


@topic
def net_members(folder):
    path = str(folder / "batches.prototxt")
    for net in (batch_net(folder), caffe.Net(str(folder / "scalar.prototxt"), caffe.TEST)):
        label, indices = str(len(net.layers)), range(len(net.layers))
        lists = [net._blob_names, net._inputs, net._outputs, net._blob_loss_weights]
        yield "lists " + label, [list(values) for values in lists]
        yield "shapes " + label, [list(blob.shape) for blob in net._blobs]
        yield "ids " + label, [[list(net._top_ids(i)), list(net._bottom_ids(i))] for i in indices]

    net, calls = batch_net(folder), []
    for hook in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, hook)(lambda index, hook=hook: calls.append((hook, index)))
    net.forward(start="h")
    net.backward(end="sum")
    yield "callbacks", calls

    sharer, loader = caffe.Net(path, caffe.TRAIN), caffe.Net(network_file=path, phase=caffe.TEST)
    sharer.share_with(net)
    net.params["h"][0].data[0] = 5
    yield "shared", sharer.params["h"][0].data.copy()
    saved = folder / ("theirs" if REAL_CAFFE else "ours")
    sharer.save_hdf5(str(saved))
    loader.load_hdf5(str(saved))
    yield "hdf5", [saved.read_bytes()[:4], loader.params["h"][0].data.copy()]
    weights = str(folder / "batches.h5")
    calls = [(path, "TEST"), (None, caffe.TEST), (path, 1.0)]
    yield "constructors", [error_of(caffe.Net, *arguments) for arguments in calls]
    yield "share with a file", error_of(net.share_with, weights)


if __name__ == "__main__":
    seen = {name: run(sys.argv[1]) for name, run in TOPICS.items()}
    Path(sys.argv[1], "seen.pickle").write_bytes(pickle.dumps({"schema": schema(), **seen}))
